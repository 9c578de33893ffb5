"""Apple's Core ML, which comes with ONNX Runtime on macOS."""

import contextlib
import sys

import onnxruntime as ort

from mil2onnx.interface import Interface
from mil2onnx.runtime.locations import cache_dir
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers.provider import Provider, RunSettings


class CoreML(Provider):
    name = "coreml"
    ort_name = "CoreMLExecutionProvider"
    target = "coreml"
    own_settings = ("compute_units",)
    has_forecast = True
    needs_fixed_shapes = True
    compiles_partitions = True

    def cure(self) -> str:
        if sys.platform != "darwin":
            return "Core ML exists only on macOS; leave --ep out to use what is here"
        if not self.is_present():
            return f"this build of ONNX Runtime lacks it; {super().cure()}"
        return "convert with --target coreml and --shape, or try --compute-units CPUAndGPU"

    def prepare(self, file: OnnxFile, settings: RunSettings) -> dict[str, str]:
        options = {"ModelFormat": "MLProgram", "MLComputeUnits": settings.compute_units or "ALL"}
        # The provider never notices new weights or a new version of itself, so both go in the path.
        folder = cache_dir() / self.name / ort.__version__ / file.content_key()
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            options["ModelCacheDirectory"] = str(folder)
        return options

    def advice(self, interface: Interface) -> list[str]:
        if interface.target is None:
            return []
        warnings = [] if interface.target == self.target else [self.wrong_target(interface)]
        if interface.is_flexible:
            warnings.append(
                "flexible shapes split the graph on coreml: convert with --shape, or run the Core ML source"
            )
        return warnings


PROVIDER = CoreML()
