"""What a bug report needs to know about this machine. It holds no name of a user, a host or a folder."""

import importlib.metadata
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from mil2onnx.version import __version__

_PACKAGES = re.compile(r"numpy|onnx|onnxruntime(-.*)?|nvidia-(cudnn|cuda-runtime)(-.*)?")


@dataclass(frozen=True, kw_only=True)
class Machine:
    system: str
    processor: str
    accelerators: list[str]
    versions: Mapping[str, str]  # Of mil2onnx, Python and the packages that compute.


def this_machine() -> Machine:
    installed = {
        (each.name or "").lower().replace("_", "-"): each.version
        for each in importlib.metadata.distributions()
    }
    packages = {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)}
    return Machine(
        system=platform.platform(),
        processor=_processor(),
        accelerators=_nvidia_gpus() or _accelerators(),
        versions={"mil2onnx": __version__, "python": platform.python_version(), **packages},
    )


def _output_of(*command: str) -> list[str]:
    """The lines that a command prints, or none if this machine lacks it or it fails."""
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, input=b"", capture_output=True, timeout=30, check=True)
        return done.stdout.decode(errors="replace").splitlines()
    return []


def _processor() -> str:
    names = []
    if sys.platform == "darwin":
        names = _output_of("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string")
    elif sys.platform == "linux":
        with suppress(OSError):
            names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"))
    return names[0] if names else platform.processor() or platform.machine()


def _nvidia_gpus() -> list[str]:
    """Each NVIDIA GPU with its driver's version, which only nvidia-smi knows."""
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        return []
    lines = _output_of("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    return [line.replace(", ", ", driver ") for line in lines]


def _accelerators() -> list[str]:
    """The GPUs and other devices that ONNX Runtime has a provider for, with their PCI ids."""
    devices = [each.device for each in ort.get_ep_devices() if each.device.type.name != "CPU"]
    names = [
        f"{each.metadata.get('Description') or each.vendor} {each.type.name} "
        f"({each.vendor_id:04x}:{each.device_id:04x})".lstrip()
        for each in devices
    ]
    return list(dict.fromkeys(names))
