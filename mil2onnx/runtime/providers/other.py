"""Any provider that has no file here. It runs the portable target, with its own default options."""

import re

import onnxruntime as ort

from mil2onnx.runtime.providers.provider import Provider

_SUFFIX = "ExecutionProvider"
_SPELLINGS = {"dml": "directml"}


def _build(package: str) -> str:
    return f"it comes in a build of its own; run: pip uninstall -y onnxruntime && pip install {package}"


# How to get those that are often asked for.
CURES = {
    "directml": f"on Windows, {_build('onnxruntime-directml')}",
    "openvino": f"with an Intel processor or GPU, {_build('onnxruntime-openvino')}",
    "tensorrt": f"with NVIDIA's TensorRT installed, {_build('onnxruntime-gpu')}",
}


def short_name(name: str) -> str:
    """As users write it, from that or from ONNX Runtime's spelling."""
    name = name.lower().removesuffix(_SUFFIX.lower())
    return _SPELLINGS.get(name, name)


def registered_names() -> list[str]:
    """In ONNX Runtime's spelling: those in this build, and the plugins that are registered with it."""
    names = [*ort.get_available_providers(), *(device.ep_name for device in ort.get_ep_devices())]
    # That one only calls web services, and takes no nodes.
    return [name for name in dict.fromkeys(names) if name != f"Azure{_SUFFIX}"]


class Other(Provider):
    compiles_partitions = True
    may_lower_precision = True

    def __init__(self, name: str) -> None:
        self.name = short_name(name)
        self.plugin = f"onnxruntime_ep_{self.name}" if re.fullmatch(r"\w+", self.name) else None
        self.register()
        names = [*registered_names(), *ort.get_all_providers()]
        self.ort_name = next((each for each in names if short_name(each) == self.name), "")

    def cure(self) -> str:
        if self.is_present():
            return "check that its own libraries and drivers are installed"
        return CURES.get(self.name, "install a build of ONNX Runtime that has it, or register its plugin")
