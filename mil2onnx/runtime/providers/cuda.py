"""NVIDIA GPUs, through the GPU build of ONNX Runtime."""

import contextlib
import sys

import onnxruntime as ort

from mil2onnx.onnx_format.messages import GraphProto, TensorProto, all_nodes
from mil2onnx.options import ProviderOptions
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers import builds
from mil2onnx.runtime.providers.provider import OldFault, Provider
from mil2onnx.runtime.state_buffers import Device


def _has_half_residual_norm(graph: GraphProto) -> bool:
    values = (*graph.value_info, *graph.output)
    halves = {x.name for x in values if x.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return any(node.op_type.startswith("Skip") and node.output[0] in halves for node in all_nodes(graph))


def _has_uneven_average(graph: GraphProto) -> bool:
    pools = (node for node in all_nodes(graph) if node.op_type == "AveragePool")
    pads = (list(each.ints) for node in pools for each in node.attribute if each.name == "pads")
    return any(each[: len(each) // 2] != each[len(each) // 2 :] for each in pads)


class Cuda(Provider):
    name = "cuda"
    ort_name = "CUDAExecutionProvider"
    target = "cuda"
    own_settings = ("device",)
    setup_words = ("driver", "cuda-capable", "invalid device", "not_initialized", "library", "kernel image")
    has_forecast = True
    old_faults = (
        OldFault(
            (1, 27), "can overflow in a fused fp16 norm, and then gives zeros or NaN", _has_half_residual_norm
        ),
        OldFault((1, 29), "gives wrong numbers for an average pool with uneven padding", _has_uneven_average),
    )

    def cure(self) -> str:
        if sys.platform == "darwin":
            return "macOS has no CUDA; leave `ep` out to use what is here"
        if self.is_present():
            return (
                "it needs an NVIDIA GPU, a driver for its CUDA (see nvidia-smi; onnxruntime-gpu 1.32 has "
                "CUDA 13), a valid `device`, and the CUDA and "
                'cuDNN libraries, which pip install "onnxruntime-gpu[cuda,cudnn]" brings'
            )
        return builds.how_to_get(builds.GPU)

    def prepare(self, file: OnnxFile, settings: ProviderOptions) -> dict[str, str]:
        with contextlib.redirect_stdout(sys.stderr):  # It prints what it cannot find.
            ort.preload_dlls()
        # ONNX Runtime prints a needless warning about plugins whenever it is given a device.
        device = {"device_id": str(settings.device)} if settings.device else {}
        return device | {
            # The exhaustive search benchmarks again for every new shape.
            "cudnn_conv_algo_search": "HEURISTIC" if file.interface.is_flexible else "EXHAUSTIVE",
            # TF32 keeps 10 bits of mantissa, no more than fp16. What a file computes in fp32 needs them all.
            "use_tf32": "0",
        }

    def device(self, settings: ProviderOptions) -> Device:
        return "cuda", settings.device or 0


PROVIDER = Cuda()
