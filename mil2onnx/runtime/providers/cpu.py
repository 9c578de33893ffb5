"""ONNX Runtime's own kernels, which every build has."""

from mil2onnx.interface import Interface
from mil2onnx.runtime.providers.provider import Provider


class Cpu(Provider):
    name = "cpu"
    ort_name = "CPUExecutionProvider"
    target = "cpu"

    def advice(self, interface: Interface) -> list[str]:
        return []  # It runs the files of every target.


PROVIDER = Cpu()
