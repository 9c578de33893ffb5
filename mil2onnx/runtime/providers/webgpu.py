"""Any GPU, through ONNX Runtime's WebGPU plugin."""

import importlib.util
import sys

import onnxruntime as ort

from mil2onnx.onnx_format.messages import all_nodes
from mil2onnx.options import ProviderOptions
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers.provider import Provider
from mil2onnx.runtime.state_buffers import Device

# PCI vendor ids. The display adapter of a server or a virtual machine also counts as a GPU, but a software
# driver computes for it, far more slowly than the CPU provider.
_GPU_VENDORS = {
    0x1002: "AMD",
    0x106B: "Apple",
    0x13B5: "Arm",
    0x8086: "Intel",
    0x10DE: "NVIDIA",
    0x5143: "Qualcomm",
    0x4D4F4351: "Qualcomm, as Windows has it",
}


class WebGpu(Provider):
    name = "webgpu"
    ort_name = "WebGpuExecutionProvider"
    plugin = "onnxruntime_ep_webgpu"
    target = "webgpu"
    setup_words = ("adapter", "device is lost", "device lost")

    def is_automatic(self) -> bool:
        hardware = [each.device for each in self.devices()]
        return any(d.type == ort.OrtHardwareDeviceType.GPU and d.vendor_id in _GPU_VENDORS for d in hardware)

    def cure(self) -> str:
        if importlib.util.find_spec(self.plugin) is None:
            return "it comes as a plugin; run: pip install onnxruntime-ep-webgpu"
        driver = "its Vulkan driver, libvulkan.so.1" if sys.platform == "linux" else "its driver"
        return f"it needs a GPU, {driver} and onnxruntime 1.24.4 or later"

    def prepare(self, file: OnnxFile, settings: ProviderOptions) -> dict[str, str]:
        if file.interface.target == self.target:
            return {}
        # Files for other targets meet its faults: some convolutions in its default layout, and If.
        branches = [node.name for node in all_nodes(file.read().graph) if node.op_type == "If"]
        return {"preferredLayout": "NCHW"} | ({"forceCpuNodeNames": "\n".join(branches)} if branches else {})

    def device(self, settings: ProviderOptions) -> Device:
        return "webgpu", 0


PROVIDER = WebGpu()
