"""The builds of ONNX Runtime. They all install one folder, so an environment can hold only one."""

import glob
import sys

import onnxruntime as ort

CPU, GPU = "onnxruntime", "onnxruntime-gpu"
# The provider that each build other than the CPU's is for.
_PROVIDERS = {
    GPU: "CUDAExecutionProvider",
    "onnxruntime-directml": "DmlExecutionProvider",
    "onnxruntime-openvino": "OpenVINOExecutionProvider",
}


def _is_installed(build: str) -> bool:
    """Whether it is installed. Importing importlib.metadata for this would slow every start."""
    return any(glob.glob(f"{build.replace('-', '_')}-*.dist-info", root_dir=folder) for folder in sys.path)  # noqa: PTH207


def _swap_for(build: str) -> str:
    """How to swap the installed build for this one: two commands, as Windows' PowerShell has no `&&`."""
    present = [each for each in (CPU, *_PROVIDERS) if _is_installed(each)] or [CPU]
    wanted = f'"{GPU}[cuda,cudnn]"' if build == GPU else build
    return f"run: pip uninstall -y {' '.join(present)}, and then: pip install {wanted}"


def clash(build: str) -> str | None:
    """What to tell a user who installed this build, if another has been written over it."""
    if _PROVIDERS[build] in ort.get_available_providers() or not _is_installed(build):
        return None
    return f"{build} is installed, but another build of ONNX Runtime has overwritten it; {_swap_for(build)}"


def how_to_get(build: str) -> str:
    return clash(build) or f"it comes with {build}, a build of its own; {_swap_for(build)}"
