"""Standard ops only, for any runtime."""

from mil2onnx.passes import attention, convolution, other_runtimes, webgpu_branches, webgpu_convolutions
from mil2onnx.targets.sweeps import FOR_ANY_LENGTH
from mil2onnx.targets.target import Purpose, Sweep, Target

TARGET = Target(
    before_fp16=[*FOR_ANY_LENGTH, Sweep(Purpose.SPEED, [attention.grouped_queries])],
    forms=[
        Sweep(Purpose.SAFETY, [other_runtimes.coordinates_from_the_start, other_runtimes.backward_slice]),
        Sweep(Purpose.SAFETY, [other_runtimes.logarithm_of_zero]),
        Sweep(Purpose.SAFETY, [webgpu_branches.branch_ends_on_the_gpu]),
        Sweep(Purpose.SAFETY, [webgpu_branches.unshared_constants]),
    ],
    fusions=[
        Sweep(Purpose.STORAGE, [convolution.large_convolution_as_matmul], when=lambda t: t.is_large),
        *(Sweep(Purpose.SAFETY, rules) for rules in webgpu_convolutions.SWEEPS),
    ],
)
