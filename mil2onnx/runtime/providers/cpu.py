"""ONNX Runtime's own kernels, which every build has."""

import re

import onnxruntime as ort

from mil2onnx.interface import Interface
from mil2onnx.runtime.providers.provider import Provider


class Cpu(Provider):
    name = "cpu"
    ort_name = "CPUExecutionProvider"
    target = "cpu"

    def updates_caches_in_place(self) -> bool:
        """Older releases have only causal GroupQueryAttention, which a run-time mask may contradict."""
        return tuple(map(int, re.findall("[0-9]+", ort.__version__)[:2])) >= (1, 32)

    def advice(self, interface: Interface) -> list[str]:
        return []  # It runs the files of every target.


PROVIDER = Cpu()
