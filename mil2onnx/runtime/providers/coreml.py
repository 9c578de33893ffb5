"""Apple's Core ML, which comes with ONNX Runtime on macOS."""

import sys

from mil2onnx.interface import Interface
from mil2onnx.options import ProviderOptions
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers.provider import OldFault, Provider

_EXTERNAL_WEIGHTS = OldFault(
    (1, 26),
    "may fail on weights that are in a file of their own",
    lambda graph: any(tensor.external_data for tensor in graph.initializer),
    is_silent=False,
)


class CoreML(Provider):
    name = "coreml"
    ort_name = "CoreMLExecutionProvider"
    target = "coreml"
    own_settings = ("compute_units",)
    cache_option = "ModelCacheDirectory"
    has_forecast = True
    old_faults = (_EXTERNAL_WEIGHTS,)
    needs_fixed_shapes = True
    compiles_partitions = True
    # Each partition is compiled by itself, and has its tensors copied in and out on every call.
    most_partitions = 8

    def cure(self) -> str:
        if sys.platform != "darwin":
            return "Core ML exists only on macOS; leave `ep` out to use what is here"
        if not self.is_present():
            return f"this build of ONNX Runtime lacks it; {super().cure()}"
        return 'convert with `target="coreml"` and `shapes`, or try `compute_units="CPUAndGPU"`'

    def prepare(self, file: OnnxFile, settings: ProviderOptions) -> dict[str, str]:
        return {"ModelFormat": "MLProgram", "MLComputeUnits": settings.compute_units or "ALL"}

    def advice(self, interface: Interface) -> list[str]:
        if interface.target is None:
            return []
        warnings = [] if interface.target == self.target else [self.wrong_target(interface)]
        if interface.is_flexible:
            warnings.append(
                "flexible shapes split the graph on coreml: convert with `shapes`, or run the Core ML source"
            )
        return warnings


PROVIDER = CoreML()
