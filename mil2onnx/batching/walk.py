"""Goes through a graph, and decides for each node: once for all samples, batched, or in a loop."""

from mil2onnx.batching import control_flow
from mil2onnx.batching.builder import BatchBuilder
from mil2onnx.batching.rules import RULES
from mil2onnx.batching.stretch import Stretch, copy_node, reads
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.emitter import RANDOM
from mil2onnx.graph.nodes import CONTROL_FLOW, Graph, Node, Origin, Tensor

# A block is walked again each time that one more of its values turns out to vary, and so is all within it.
_MOST_NESTED_BLOCKS = 3
_SIZED_BY_VALUES = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_RAGGED_RESULT = "the size of its result depends on the values"


class Walk:
    """Defines in the builder every value of one graph, whose inputs are defined already."""

    def __init__(self, b: BatchBuilder, graph: Graph, depth: int = 0) -> None:
        self._b, self._graph, self._depth = b, graph, depth
        self._stretch = Stretch(b)
        self._last_reads = {x: index for index, node in enumerate(graph.nodes) for x in reads(node)}
        self._position = 0
        self._ragged_until = -1  # The last node that reads a ragged value, which no loop can hand on.
        self.causes: dict[Origin, str] = {}  # The ops that force a loop, and why.
        self.padded: set[Tensor] = set()  # The ragged outputs.

    def run(self) -> None:
        for node in self._graph.nodes:
            self._visit(node)
            self._position += 1
        self._close_stretch()

    def _visit(self, node: Node) -> None:
        b, read = self._b, reads(node)
        b.origin = node.origin
        if not any(map(self._varies, read)) and not (b.size != 1 and _is_random(node)):
            copies: dict[Tensor, Tensor] = {}
            copy_node(b, node, copies)
            for y in node.outputs:
                b.define(y, copies[y], varies=False)
        elif common := self._common_sizes(node):
            b.define(node.output, common, varies=False)
        elif self._position <= self._ragged_until and self._reads_stretch(read):
            self._add_to_stretch(node)
        elif reason := self._objection(node) or self._try_batch(node, read):
            self.causes.setdefault(node.origin, reason)
            self._add_to_stretch(node)

    def _varies(self, x: Tensor | None) -> bool:
        return x in self._stretch.results or self._b.varies(x)

    def _reads_stretch(self, read: list[Tensor]) -> bool:
        return any(x in self._stretch.results for x in read)

    def _common_sizes(self, node: Node) -> Tensor | None:
        """The node's result, if it holds only sizes that all samples share, as most shapes do."""
        b, y = self._b, node.output
        if len(node.outputs) > 1 or y.items is None or not b.is_common(y.items):
            return None
        return b.cast(b.reshape(b.ints(y.items), y.shape), y.dtype)

    def _objection(self, node: Node) -> str | None:
        """Why the node cannot be batched, as far as that shows without trying."""
        if node.op in CONTROL_FLOW:
            if any(map(self._varies, node.inputs[:2])):
                return control_flow.VARYING_CONDITION
            return "it is nested too deeply" if self._depth >= _MOST_NESTED_BLOCKS else None
        if node.op in _SIZED_BY_VALUES:
            return _RAGGED_RESULT
        if node.op not in RULES:
            is_size = node.op in ("ConstantOfShape", "Range")
            return "its size differs between samples" if is_size else f"{node.op} has no batched form"
        if any(self._varies(x) and i not in RULES[node.op].varying for i, x in enumerate(node.inputs)):
            return "its sizes, bounds or weights differ between samples"
        return None

    def _try_batch(self, node: Node, read: list[Tensor]) -> str | None:
        """Batches a node, or returns the reason why that failed."""
        b = self._b
        if self._reads_stretch(read):
            self._close_stretch()
            b.origin = node.origin
        causes: dict[Graph, dict[Origin, str]] = {}

        def walk_block(block: Graph) -> None:
            inner = Walk(b, block, self._depth + 1)
            inner.run()
            b.origin, causes[block] = node.origin, inner.causes
            if inner.padded:
                raise Mil2OnnxError(_RAGGED_RESULT)

        try:
            if node.op in CONTROL_FLOW:
                control_flow.carry_batch(b, node, walk_block)
            else:
                for y, result in zip(node.outputs, RULES[node.op].apply(b, node), strict=True):
                    b.define(y, result, varies=True)
        except Mil2OnnxError as error:
            return str(error)
        for inner_causes in causes.values():
            self.causes |= inner_causes
        return None

    def _add_to_stretch(self, node: Node) -> None:
        self._stretch.add(node)
        for y in self._stretch.ragged.intersection(node.outputs):
            self._ragged_until = max(self._ragged_until, self._last_reads.get(y, -1))

    def _close_stretch(self) -> None:
        stretch, self._stretch = self._stretch, Stretch(self._b)
        outputs = set(self._graph.outputs)
        wanted = [y for y in stretch.results if y in outputs or self._last_reads.get(y, -1) >= self._position]
        if wanted:
            stretch.close(wanted)
        self.padded |= stretch.ragged & outputs


def _is_random(node: Node) -> bool:
    """Whether a node draws random numbers. Each sample needs its own, even from shared operands."""
    return any(each.op.startswith(RANDOM) for each in Graph([], [node], []).walk())
