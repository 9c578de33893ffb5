"""Tensors, nodes and graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.schemas import attribute_defaults
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array

ElementType: TypeAlias = np.dtype[Any]

BOOL: ElementType = np.dtype(np.bool_)
F16: ElementType = np.dtype(np.float16)
F32: ElementType = np.dtype(np.float32)
F64: ElementType = np.dtype(np.float64)
I8: ElementType = np.dtype(np.int8)
U8: ElementType = np.dtype(np.uint8)
I32: ElementType = np.dtype(np.int32)
I64: ElementType = np.dtype(np.int64)

CONTROL_FLOW = ("If", "Loop")


class Tensor:
    """A graph input, a stored constant (it has `load`) or a node's result (it has `node`)."""

    __slots__ = ("dtype", "is_constant", "items", "load", "name", "node", "shape")

    def __init__(
        self, dtype: ElementType, shape: Shape, name: str = "", load: Callable[[], Array] | None = None
    ) -> None:
        self.dtype, self.shape, self.name, self.load = dtype, shape, name, load
        self.node: Node | None = None
        self.is_constant = load is not None  # Also true of what is computed from constants alone.
        self.items: tuple[Dim, ...] | None = None  # The elements of a short integer tensor.

    def __repr__(self) -> str:
        return f"{'string' if self.dtype == object else self.dtype}{shape_text(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def has_at_most(self, elements: int) -> bool:
        return dims.static(self.shape) is not None and dims.high(self.size) <= elements

    def made_by(self, *ops: str) -> Node | None:
        return self.node if self.node is not None and self.node.op in ops else None

    def scalar(self) -> float | None:
        """The value of a stored constant that is one number."""
        return float(self.load().item()) if self.load and self.size == 1 and self.dtype != object else None


@dataclass(frozen=True, slots=True)
class Origin:
    """The MIL op that a node comes from."""

    name: str = ""
    kind: str = ""
    place: str = ""
    # Its indices come from the program, and may be out of range. Those that a lowering computes are not.
    has_given_indices: bool = field(default=False, compare=False)


class Attributes(dict[str, Any]):
    """The attributes that a node states. Indexing by one that it leaves out gives the op's default."""

    __slots__ = ("_op",)

    def __init__(self, op: str, stated: Mapping[str, Any]) -> None:
        super().__init__(stated)
        self._op = op

    def __missing__(self, name: str) -> Any:
        return attribute_defaults(self._op)[name]


@dataclass(slots=True, eq=False)
class Node:
    """An ONNX node, or one of the composites that a pass later expands into ONNX nodes."""

    op: str  # With its domain, if it has one: "com.microsoft.MatMulNBits".
    inputs: list[Tensor | None]
    attributes: dict[str, Any]
    origin: Origin
    outputs: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.attributes = Attributes(self.op, self.attributes)

    def __getitem__(self, index: int) -> Tensor:
        tensor = self.inputs[index]
        assert tensor is not None, f"{self.op} lacks input {index}"
        return tensor

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def subgraphs(self) -> list[Graph]:
        if self.op not in CONTROL_FLOW:
            return []
        return [value for value in self.attributes.values() if isinstance(value, Graph)]


@dataclass(slots=True, eq=False)
class Graph:
    inputs: list[Tensor]
    nodes: list[Node]
    outputs: list[Tensor]
    state_count: int = 0  # The last N inputs are states, and the last N outputs their new values.

    @property
    def returned(self) -> list[Tensor]:
        """The outputs that a caller gets, without the states' new values."""
        return self.outputs[: len(self.outputs) - self.state_count]

    @property
    def states(self) -> dict[Tensor, Tensor]:
        """What each state holds after a call, by what it holds before."""
        first_input, first_output = len(self.inputs) - self.state_count, len(self.outputs) - self.state_count
        return dict(zip(self.inputs[first_input:], self.outputs[first_output:]))

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            if node.op in CONTROL_FLOW:
                for subgraph in node.subgraphs:
                    yield from subgraph.walk()
            yield node

    def copy(self, copies: dict[Tensor, Tensor] | None = None) -> Graph:
        """New nodes and tensors over the same stored data. `copies` has those of the graphs around it."""
        known = {} if copies is None else copies

        def copied(tensor: Tensor) -> Tensor:
            if tensor not in known:
                known[tensor] = twin = Tensor(tensor.dtype, tensor.shape, tensor.name, tensor.load)
                twin.is_constant, twin.items = tensor.is_constant, tensor.items
            return known[tensor]

        nodes = []
        for node in self.nodes:
            attributes = dict(node.attributes)
            if node.op in CONTROL_FLOW:
                attributes.update({k: v.copy(known) for k, v in attributes.items() if isinstance(v, Graph)})
            inputs = [None if tensor is None else copied(tensor) for tensor in node.inputs]
            nodes.append(Node(node.op, inputs, attributes, node.origin, list(map(copied, node.outputs))))
            for tensor in nodes[-1].outputs:
                tensor.node = nodes[-1]
        return Graph(list(map(copied, self.inputs)), nodes, list(map(copied, self.outputs)), self.state_count)

    def prune(self, live: set[Tensor] | None = None) -> None:
        """Drop the nodes that no output needs."""
        live = set() if live is None else live
        live.update(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                kept.append(node)
                live.update(node.operands)
                for subgraph in node.subgraphs:
                    subgraph.prune(live)
        self.nodes = kept[::-1]
