"""Choosing an execution provider, setting it up, and saying what to do when it is not there."""

import contextlib
import hashlib
import importlib.metadata
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime as ort

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface
from mil2onnx.locations import cache_dir
from mil2onnx.options import COMPUTE_UNITS, PROVIDERS, require_choice

ORT_NAMES = {
    "cuda": "CUDAExecutionProvider",
    "coreml": "CoreMLExecutionProvider",
    "cpu": "CPUExecutionProvider",
}
_REINSTALL = 'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu[cuda,cudnn]"'


class ProviderError(Mil2OnnxError):
    """The provider is absent or has failed, where another might work."""


@dataclass(frozen=True)
class RunSettings:
    ep: str = "auto"
    ep_options: Mapping[str, str] = field(default_factory=dict)
    threads: int | None = None
    device: int | None = None
    compute_units: str | None = None
    allow_fallback: bool = False
    profile_prefix: Path | None = None
    optimizes: bool = True

    def __post_init__(self) -> None:
        require_choice("provider", self.ep, ("auto", *PROVIDERS))
        require_choice("compute units", self.compute_units or "ALL", COMPUTE_UNITS)
        if (self.threads or 0) < 0 or (self.device or 0) < 0:
            raise Mil2OnnxError("threads and device cannot be negative")
        if self.device is not None and self.ep not in ("auto", "cuda"):
            raise Mil2OnnxError("--device is for the cuda provider")
        if self.compute_units is not None and self.ep not in ("auto", "coreml"):
            raise Mil2OnnxError("--compute-units is for the coreml provider")

    def candidates(self) -> list[str]:
        """The providers to try, best first."""
        # An option that only one provider has asks for that provider.
        ep = "cuda" if self.device is not None else "coreml" if self.compute_units else self.ep
        if ep == "auto":
            return present()
        return [ep, "cpu"] if self.allow_fallback and ep != "cpu" else [ep]


def present() -> list[str]:
    available = ort.get_available_providers()
    return [ep for ep, name in ORT_NAMES.items() if name in available]


def require_present(ep: str) -> None:
    if ep not in present():
        raise ProviderError(f"the {ep} provider ({ORT_NAMES[ep]}) is not available: {cure(ep)}")


def _is_installed(distribution: str) -> bool:
    try:
        importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True


def cure(ep: str) -> str:
    if ep == "coreml":
        if sys.platform != "darwin":
            return "Core ML exists only on macOS; use --ep cpu or --ep cuda here"
        if ep not in present():
            return "this build of ONNX Runtime lacks it; pip install --force-reinstall onnxruntime"
        return "convert with --target coreml and --shape, or try --compute-units CPUAndGPU"
    if sys.platform == "darwin":
        return "macOS has no CUDA; use --ep coreml or --ep cpu"
    if ep in present():
        return (
            "it needs an NVIDIA GPU with its driver (see nvidia-smi), a valid --device, and the CUDA and "
            'cuDNN libraries, which pip install "onnxruntime-gpu[cuda,cudnn]" brings'
        )
    if _is_installed("onnxruntime") and _is_installed("onnxruntime-gpu"):
        return f"both onnxruntime and onnxruntime-gpu are installed, and they clash; run: {_REINSTALL}"
    return f"it comes with the GPU build of ONNX Runtime; run: {_REINSTALL}"


def prepare(ep: str, path: Path, interface: Interface, settings: RunSettings) -> dict[str, str]:
    """Do what must come before loading, and return the provider's options."""
    options: dict[str, str] = {}
    if ep == "cuda":
        with contextlib.redirect_stdout(sys.stderr):  # It prints what it cannot find.
            ort.preload_dlls()
        options = {
            "device_id": str(settings.device or 0),
            # The exhaustive search benchmarks again for every new shape.
            "cudnn_conv_algo_search": "HEURISTIC" if interface.is_flexible else "EXHAUSTIVE",
            # TF32 keeps 10 bits of mantissa, no more than fp16.
            "use_tf32": "0" if interface.precision == "fp32" else "1",
        }
    elif ep == "coreml":
        options = {"ModelFormat": "MLProgram", "MLComputeUnits": settings.compute_units or "ALL"}
        # The provider never notices new weights or a new version of itself, so both go in the path.
        folder = cache_dir() / "coreml" / ort.__version__ / _content_key(path)
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            options["ModelCacheDirectory"] = str(folder)
    is_meant = ep == settings.candidates()[0]  # Options for one provider are errors to the next.
    return options | ({key: str(value) for key, value in settings.ep_options.items()} if is_meant else {})


def _content_key(path: Path) -> str:
    digest = hashlib.sha256()
    # A data file that functions share has a digest in its name, which the model holds.
    for file in (path, path.with_name(f"{path.name}.data")):
        if file.exists():
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:32]
