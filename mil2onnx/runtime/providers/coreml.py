"""Apple's Core ML, which comes with ONNX Runtime on macOS."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnxruntime as ort

from mil2onnx.cache.locations import cache_dir
from mil2onnx.interface import Interface
from mil2onnx.runtime import eviction, leases
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers.provider import OldFault, Provider, RunSettings

_CACHE_OPTION, _COMPILED = "ModelCacheDirectory", "compiled"
_MOST_COMPILED = 32


def _has_external_weights(graph: onnx.GraphProto) -> bool:
    return any(tensor.external_data for tensor in graph.initializer)


def _folder_in_cache(options: Mapping[str, str]) -> Path | None:
    """None if the user has chosen a folder of their own."""
    folder = Path(options.get(_CACHE_OPTION, ""))
    return folder if cache_dir() in folder.parents else None


class CoreML(Provider):
    name = "coreml"
    ort_name = "CoreMLExecutionProvider"
    target = "coreml"
    own_settings = ("compute_units",)
    has_forecast = True
    old_faults = (
        OldFault(
            (1, 26),
            "may fail on weights that are in a file of their own",
            _has_external_weights,
            is_silent=False,
        ),
    )
    needs_fixed_shapes = True
    compiles_partitions = True
    # Each partition is compiled by itself, and has its tensors copied in and out on every call.
    most_partitions = 8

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
            if not (folder / _COMPILED).exists():  # It would reuse what a killed compilation left.
                leases.remove_unless_leased(folder)
                if folder.exists():  # Another run is compiling there.
                    return options
            leases.make_leasable(folder)
            eviction.mark_used(folder)
            eviction.keep_latest(folder.parent, _MOST_COMPILED)  # Nor does it ever remove anything.
            options[_CACHE_OPTION] = str(folder)
        return options

    def lease(self, options: Mapping[str, str]) -> leases.Lease | None:
        with contextlib.suppress(OSError):
            if folder := _folder_in_cache(options):
                leases.make_leasable(folder)
                return leases.Lease(folder)
        return None

    def loaded(self, options: Mapping[str, str]) -> None:
        if folder := _folder_in_cache(options):
            with contextlib.suppress(OSError):
                (folder / _COMPILED).touch()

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
