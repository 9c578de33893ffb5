"""ONNX Runtime's own kernels, which every build has."""

from mil2onnx.interface import Interface
from mil2onnx.runtime.providers.provider import Provider, is_older_than


class Cpu(Provider):
    name = "cpu"
    ort_name = "CPUExecutionProvider"
    target = "cpu"

    def updates_caches_in_place(self) -> bool:
        """Older releases have only causal GroupQueryAttention, which a run-time mask may contradict."""
        return not is_older_than(1, 32)

    def advice(self, interface: Interface) -> list[str]:
        return []  # It runs the files of every target.


PROVIDER = Cpu()
