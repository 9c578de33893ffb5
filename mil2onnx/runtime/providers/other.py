"""Any provider that has no file here. It runs the portable target, with its own default options."""

import re

import onnxruntime as ort

from mil2onnx.runtime.providers import builds
from mil2onnx.runtime.providers.provider import Provider

_SUFFIX = "ExecutionProvider"
_SPELLINGS = {"dml": "directml"}

# Providers that are often asked for: what each needs, and the build that has it.
KNOWN = {
    "directml": ("on Windows", "onnxruntime-directml"),
    "openvino": ("with an Intel processor or GPU", "onnxruntime-openvino"),
    "tensorrt": ("with NVIDIA's TensorRT installed", builds.GPU),
}


def short_name(name: str) -> str:
    """A provider's name as users write it, from that or from ONNX Runtime's spelling."""
    name = name.lower().removesuffix(_SUFFIX.lower())
    return _SPELLINGS.get(name, name)


def registered_names() -> list[str]:
    """ONNX Runtime's names for the providers in this build, and for the plugins registered with it."""
    names = [*ort.get_available_providers(), *(device.ep_name for device in ort.get_ep_devices())]
    # Azure's provider only calls web services, and takes no nodes.
    return [name for name in dict.fromkeys(names) if name != f"Azure{_SUFFIX}"]


class Other(Provider):
    setup_words = ("libraries", "library", "driver")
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
        if self.name not in KNOWN:
            return "install a build of ONNX Runtime that has it, or register its plugin"
        condition, build = KNOWN[self.name]
        return f"{condition}, {builds.how_to_get(build)}"
