"""Adds nodes to a graph: infers each, folds it if it can, and reuses an equal one."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims, folding, schemas
from mil2onnx.graph.dims import Atom, Dim, Shape
from mil2onnx.graph.inference import TensorInfo, infer
from mil2onnx.graph.nodes import CONTROL_FLOW, ElementType, Graph, Node, Origin, Tensor
from mil2onnx.mil.types import Array

# Larger constants keep their stored form, and the runtime expands them as it loads the model.
FOLDED_ELEMENTS = 128
_FOLDED_OPERAND_ELEMENTS = 1 << 16
RANDOM = ("Random", "Multinomial", "Bernoulli")
_GENERATORS = ("ConstantOfShape", "Expand", "OneHot", "Pad", "Range", "Tile", "Random")


class Emitter:
    def __init__(self) -> None:
        self.origin = Origin()
        self._nodes: list[Node] = []
        self._constant_nodes: list[Node] = []  # They go first in the main graph, so no loop repeats them.
        self._generated_bytes = 0.0
        self._stored: dict[Hashable, Tensor] = {}
        self._computed: dict[Hashable, Node] = {}  # The nodes that the graph being built can reuse.
        # Where each symbolic size can be read at run time: a tensor, an index, and whether that is
        # an index into the tensor's shape or into its elements.
        self._sources: ChainMap[Dim, tuple[Tensor, int, bool]] = ChainMap()
        self._input_sizes: list[Atom] = []
        self._inner: set[Tensor] | None = None  # What the subgraph being built defines; None outside any.

    def input(self, dtype: ElementType, shape: Shape, name: str = "") -> Tensor:
        """An input of the graph or subgraph being built."""
        tensor = Tensor(dtype, shape, name)
        if folding.tracks_items(tensor):
            tensor.items = tuple(folding.unknown_item(tensor) for _ in range(int(dims.high(tensor.size))))
        self._input_sizes += [atom for size in shape for atom in dims.atoms(size) if atom.kind == "input"]
        self._note_new(tensor)
        return tensor

    def constant(self, value: Any, dtype: ElementType | None = None) -> Tensor:
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(value, dtype)
        except (OverflowError, ValueError):
            raise Mil2OnnxError(f"the constant {value} does not fit an operand of {dtype}") from None
        if array.dtype == object and not all(isinstance(element, str) for element in array.flat):
            raise Mil2OnnxError("strings and numbers cannot be mixed")
        if array.dtype.kind == "U":
            array = array.astype(object)
        if array.size > FOLDED_ELEMENTS or array.dtype == object:
            return self.stored(array.dtype, array.shape, lambda: array)
        return self.shared_constant(array)

    def shared_constant(self, array: Array) -> Tensor:
        """A constant that the file holds once, however often it is asked for."""
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._stored:
            self._stored[key] = self.stored(array.dtype, array.shape, lambda: array)
        return self._stored[key]

    def stored(self, dtype: ElementType, shape: Shape, load: Callable[[], Array]) -> Tensor:
        """A constant that stays unread until it is needed."""
        tensor = Tensor(dtype, shape, load=load)
        if folding.tracks_items(tensor):
            tensor.items = tuple(map(int, load().ravel().tolist()))
        return tensor

    def add_node(
        self,
        op: str,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, Any],
        results: int | Sequence[TensorInfo] = 1,
    ) -> list[Tensor]:
        """Adds a node. `results` is their number, or their types where inference cannot know them."""
        node = Node(op, list(inputs), schemas.checked_attributes(op, attributes), self.origin)
        while node.inputs and node.inputs[-1] is None:
            node.inputs.pop()
        for index in schemas.required_inputs(op, len(node.inputs)):
            if node.optional(index) is None:
                raise Mil2OnnxError(f"{op} needs its input {index}")
        if result := self.completed(node):
            return [result]
        if isinstance(results, int):
            results = max(results, schemas.fewest_results(op))
        key = _key(node, results if isinstance(results, int) else len(results))
        if twin := self._computed.get(key):
            return twin.outputs
        _check_operand_types(node)
        infos = infer(node, results) if isinstance(results, int) else results
        node.outputs = [Tensor(dtype, tuple(map(schemas.plain, shape))) for dtype, shape in infos]
        is_constant = key is not None and all(tensor.is_constant for tensor in node.operands)
        for tensor in node.outputs:
            size = _checked_size(node, tensor)
            if is_constant and op.startswith(_GENERATORS):
                self._generated_bytes += size
            tensor.node, tensor.is_constant = node, is_constant
            if folding.tracks_items(tensor):
                tensor.items = folding.result_items(node, tensor)
        if (total := self._generated_bytes) > limits.GENERATED_TOTAL_BYTES:
            self._generated_bytes = 0
            raise Mil2OnnxError(
                f"the generated constants take {limits.excess(total, limits.GENERATED_TOTAL_BYTES)}"
            )
        if len(node.outputs) == 1 and (simpler := self._folded(node) or self.simplified(node)):
            return [simpler]
        return self._append(node, key)

    def keep(self, node: Node) -> list[Tensor]:
        """Append a finished node, unless an equal one is there."""
        key = _key(node, len(node.outputs))
        return twin.outputs if (twin := self._computed.get(key)) else self._append(node, key)

    def _append(self, node: Node, key: Hashable | None) -> list[Tensor]:
        if key is not None:
            self._computed.setdefault(key, node)
        (self._constant_nodes if node.output.is_constant else self._nodes).append(node)
        for tensor in node.outputs:
            self._note_new(tensor)
        return node.outputs

    def _note_new(self, tensor: Tensor) -> None:
        self.note_sizes(tensor)
        if self._inner is not None and not tensor.is_constant:
            self._inner.add(tensor)

    def is_outer(self, tensor: Tensor) -> bool:
        """Whether a subgraph is being built, and the tensor exists outside it too."""
        return self._inner is not None and tensor not in self._inner

    def completed(self, node: Node) -> Tensor | None:
        """A hook for subclasses: fills in what a new node leaves out, or gives its result another way."""
        return None

    def simplified(self, node: Node) -> Tensor | None:
        """A hook for subclasses: gives a simpler result for a node whose type is known."""
        return None

    def _folded(self, node: Node) -> Tensor | None:
        result = node.output
        if result.items is not None and (known := dims.static(result.items)) is not None:
            return self.constant(np.reshape(known, dims.static(result.shape) or ()), result.dtype)
        if not result.is_constant or not result.has_at_most(FOLDED_ELEMENTS):
            return None
        loads = [t.load for t in node.operands if t.load and t.has_at_most(_FOLDED_OPERAND_ELEMENTS)]
        if len(loads) < len(node.inputs):
            return None
        value = folding.compute(node, [load() for load in loads])
        # A NaN is left to be computed, as a rule may read `0 * -inf` in a mask as 0.
        if value is None or (result.is_float and np.isnan(value).any()):
            return None
        return self.constant(value)

    def note_sizes(self, tensor: Tensor, like: Tensor | None = None) -> None:
        """Remember that `tensor`'s sizes can be read from it at run time.

        `like` is a tensor that it replaces, whose formulas for those sizes are remembered instead.
        """
        like = like or tensor
        if not like.items and dims.static(like.shape) is not None:
            return
        # A constant lies in the main graph, so its sizes stay within reach after a subgraph ends.
        innermost, outermost = self._sources.maps[0], self._sources.maps[-1]
        sources = outermost if tensor.is_constant and like is tensor else innermost
        for in_shape, sizes in ((True, like.shape), (False, like.items or ())):
            for index, size in enumerate(sizes):
                if not isinstance(size, int) and size not in self._sources:
                    sources[size] = tensor, index, in_shape

    @contextmanager
    def subgraph(self) -> Iterator[Graph]:
        """Collects the nodes added inside. The caller sets the graph's inputs and outputs.

        A run may never enter it, so what it requires of the inputs' sizes is forgotten afterwards.
        """
        outer, known = (self._nodes, self._sources, self._inner), len(self._computed)
        required = {atom: atom.required for atom in self._input_sizes}
        graph = Graph([], [], [])
        self._nodes, self._sources, self._inner = graph.nodes, self._sources.new_child(), set()
        try:
            yield graph
        finally:
            self._nodes, self._sources, self._inner = outer
            for atom, size in required.items():
                atom.required = size
            added = [self._computed.popitem() for _ in range(len(self._computed) - known)]
            self._computed.update((key, node) for key, node in added if node.output.is_constant)

    def finish(self, inputs: list[Tensor], outputs: list[Tensor], state_count: int = 0) -> Graph:
        graph = Graph(inputs, self._constant_nodes + self._nodes, outputs, state_count)
        graph.prune()
        return graph


def _key(node: Node, count: int) -> Hashable | None:
    """A key that nodes with equal results share, or None for a node that must never be reused."""
    if node.op.startswith(RANDOM) or node.op in CONTROL_FLOW:
        return None
    if not node.attributes:
        return node.op, count, *node.inputs
    attributes = sorted(
        (name, (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value)
        for name, value in node.attributes.items()
    )
    return node.op, count, *node.inputs, *attributes


def _check_operand_types(node: Node) -> None:
    seen: dict[str, ElementType] = {}
    for parameter, tensor in zip(schemas.input_type_parameters(node.op, len(node.inputs)), node.inputs):
        if tensor is None:
            continue
        if seen.setdefault(parameter, tensor.dtype) != tensor.dtype:
            raise Mil2OnnxError(f"operands must have one type, and not {seen[parameter]} and {tensor.dtype}")
        if not schemas.accepts(node.op, parameter, tensor.dtype):
            raise Mil2OnnxError(f"it needs {node.op}, which cannot take an operand of {tensor}")


def _checked_size(node: Node, tensor: Tensor) -> float:
    """The fewest bytes that the tensor can take."""
    if tensor.rank > 2 * limits.RANK:
        raise Mil2OnnxError(f"rank {tensor.rank} is over the limit of {limits.RANK}")
    limit = limits.GENERATED_TENSOR_BYTES if node.op.startswith(_GENERATORS) else limits.TENSOR_BYTES
    size: float = tensor.dtype.itemsize
    for dim in tensor.shape:
        size *= dim if isinstance(dim, int) else max(dim.low, 1)
    if size > limit:
        raise Mil2OnnxError(f"the result, {tensor}, would take {limits.excess(size, limit)}")
    return size
