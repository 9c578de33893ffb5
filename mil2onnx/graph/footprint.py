"""What a graph's constants take, on disk and in ONNX Runtime's memory."""

from dataclasses import dataclass

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import Graph, Tensor


@dataclass(frozen=True, kw_only=True)
class Footprint:
    file_bytes: int
    load_bytes: int  # An estimate. The runtime keeps what is stored, and every step that it folds.

    @property
    def expansion_bytes(self) -> int:
        return self.load_bytes - self.file_bytes


def byte_size(tensor: Tensor) -> int:
    return int(dims.high(tensor.size)) * tensor.dtype.itemsize


def stored_tensors(graph: Graph) -> list[Tensor]:
    """The constants that the file must hold, in the order of their first use."""
    used = [tensor for node in graph.walk() for tensor in node.operands]
    used += [tensor for node in graph.walk() for inner in node.subgraphs for tensor in inner.outputs]
    return [tensor for tensor in dict.fromkeys(used + graph.outputs) if tensor.load]


def footprint(graph: Graph) -> Footprint:
    stored = sum(map(byte_size, stored_tensors(graph)))
    steps = [tensor for node in graph.walk() for tensor in node.outputs if tensor.is_constant]
    folded = sum(byte_size(step) for step in steps if dims.static(step.shape) is not None)
    return Footprint(file_bytes=stored, load_bytes=stored + folded)
