"""A run of nodes that is computed for one sample at a time, in a Loop."""

from collections.abc import Sequence

from mil2onnx.batching.builder import BatchBuilder
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.nodes import BOOL, I64, Graph, Node, Origin, Tensor


def reads(node: Node) -> list[Tensor]:
    """The operands, and what the node's subgraphs read from outside it."""
    found = list(node.operands)
    for subgraph in node.subgraphs:
        own = {*subgraph.inputs, *(y for inner in subgraph.nodes for y in inner.outputs)}
        read = [*(x for inner in subgraph.nodes for x in reads(inner)), *subgraph.outputs]
        found += [x for x in read if x not in own]
    return list(dict.fromkeys(found))


def copy_node(b: BatchBuilder, node: Node, known: dict[Tensor, Tensor]) -> None:
    """Adds `node` as it is, and its results to `known`. What is not known must be shared."""
    known |= {x: b.shared(x) for x in reads(node) if x not in known}
    (copy,) = Graph([], [node], []).copy(known).nodes
    known.update(zip(node.outputs, b.keep(copy)))


class Stretch:
    def __init__(self, b: BatchBuilder) -> None:
        self._b = b
        self.nodes: list[Node] = []
        self.results: dict[Tensor, None] = {}
        self.ragged: set[Tensor] = set()  # The results whose shape may differ between samples.

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        self.results |= dict.fromkeys(node.outputs)
        self.ragged.update(y for y in node.outputs if not self._b.is_common(y.shape))

    def close(self, wanted: Sequence[Tensor]) -> None:
        """Adds the Loop, and defines the wanted results. Ragged ones are padded with zeros to the longest."""
        b = self._b
        origin = b.origin = Origin(f"{self.nodes[0].origin.name}/each_sample", self.nodes[0].origin.kind)
        even = [y for y in wanted if y not in self.ragged]
        ragged = [y for y in wanted if y in self.ragged]
        if any(y.dtype == object for y in ragged):
            raise Mil2OnnxError("`batch` cannot pad an output of strings whose size differs between samples")
        read = dict.fromkeys(x for node in self.nodes for x in reads(node) if x not in self.results)
        stacks = {x: b.view(x, stacked=True) for x in read if b.varies(x)}
        # For each ragged result, the sizes that all samples have, and None for the others.
        patterns = [[size if b.is_common([size]) else None for size in y.shape] for y in ragged]
        empty = [
            b.full([0, *(0 if size is None else size for size in pattern)], 0, y.dtype)
            for y, pattern in zip(ragged, patterns)
        ]
        with b.subgraph() as body:
            index, goes_on = b.input(I64, ()), b.input(BOOL, ())
            so_far = [b.input(y.dtype, (dims.unknown(), *_filled(p))) for y, p in zip(ragged, patterns)]
            known = {x: b.standing_for(x, b.Gather(stack, index)) for x, stack in stacks.items()}
            for node in self.nodes:
                copy_node(b, node, known)
            grown = [_appended(b, stack, known[y]) for y, stack in zip(ragged, so_far)]
            body.inputs = [index, goes_on, *so_far]
            body.outputs = [goes_on, *grown, *(known[y] for y in even)]
        types = [(y.dtype, (b.size, *_filled(pattern))) for y, pattern in zip(ragged, patterns)]
        types += [(y.dtype, (b.size, *y.shape)) for y in even]
        b.origin = origin
        results = b.emit("Loop", [b.size, True, *empty], {"body": body}, types)
        for y, result in zip(ragged + even, results):
            b.define(y, result, varies=True)


def _filled(pattern: Sequence[Dim | None]) -> Shape:
    return tuple(dims.unknown() if size is None else size for size in pattern)


def _appended(b: BatchBuilder, stack: Tensor, sample: Tensor) -> Tensor:
    """`stack` with one more sample. Whichever is shorter on an axis is padded at its end."""
    longest = b.Max(b.Shape(stack, start=1), b.Shape(sample))

    def padded(part: Tensor) -> Tensor:
        nothing = [0] * (part.rank + 1)  # Before every axis, and after the first.
        return b.Pad(part, b.Concat(nothing, b.Sub(longest, b.Shape(part, start=1)), axis=0))

    return b.Concat(padded(stack), padded(b.Unsqueeze(sample, [0])), axis=0)
