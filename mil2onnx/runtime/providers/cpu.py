"""ONNX Runtime's own kernels, which every build has."""

import platform

from mil2onnx.interface import Interface
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers.provider import Provider, is_older_than
from mil2onnx.runtime.widening import with_wide_kernels


class Cpu(Provider):
    name = "cpu"
    ort_name = "CPUExecutionProvider"
    target = "cpu"

    def adapted(self, file: OnnxFile) -> OnnxFile:
        """On Arm, widens to fp32 the sums that a file leaves in fp16 for a GPU, as x86 does by itself."""
        is_arm = platform.machine().lower() in ("aarch64", "arm64")
        return with_wide_kernels(file) if is_arm and file.interface.precision == "source" else file

    def updates_caches_in_place(self) -> bool:
        # Older releases have only causal GroupQueryAttention, which a run-time mask may contradict.
        return not is_older_than(1, 32)

    def advice(self, interface: Interface) -> list[str]:
        return []  # It runs the files of every target.


PROVIDER = Cpu()
