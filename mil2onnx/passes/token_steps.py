"""Finds the nodes whose results are needed for some tokens only, and computes them for just those."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.nodes import Graph, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.passes.hidden_keys import masks_of
from mil2onnx.passes.layout import stretched
from mil2onnx.passes.token_axes import Axes, operand_axes, weighing


class Tokens(NamedTuple):
    """Where a tensor has its tokens, and how many there are."""

    axes: Axes
    length: Dim


@dataclass(frozen=True)
class Step:
    """A node that computes each token from that token alone, or from those that a mask leaves visible."""

    node: Node
    tokens: Tokens
    operand_axes: dict[int, Axes]
    masked: Node | None  # The attention or softmax whose hidden keys it leaves out.


def places_of(graph: Graph) -> dict[Node, int]:
    """Each node's index. Only the main graph's nodes have one, so that no layer moves into a loop."""
    return {node: place for place, node in enumerate(graph.nodes)}


class Walk:
    """Goes from readers to what they read. A node is a step if all its readers want the same tokens."""

    def __init__(self, users: Callable[[Tensor], Sequence[Node | None]], leaves_out_keys: bool) -> None:
        self._users, self._leaves_out_keys = users, leaves_out_keys
        self._wanted: dict[Tensor, dict[Node | None, Tokens | None]] = defaultdict(dict)
        self._steps: list[Step] = []

    @property
    def steps(self) -> list[Step]:
        """The steps found so far, in the graph's order."""
        return self._steps[::-1]

    def note(self, reader: Node, x: Tensor, tokens: Tokens | None) -> None:
        """Records which tokens of `x` a reader wants. None means all of `x`."""
        if self._wanted[x].setdefault(reader, tokens) != tokens:
            self._wanted[x][reader] = None

    def visit(self, node: Node, tokens: Tokens | None = None) -> bool:
        """Whether the node is a step. All its readers must have been visited, unless `tokens` is given."""
        wanted = {self._wanted[y].get(user) for y in node.outputs for user in self._users(y)}
        tokens = tokens or (wanted.pop() if len(wanted) == 1 else None)
        if tokens is None or (step := self._step(node, tokens)) is None:
            return False
        self._steps.append(step)
        for index, x in enumerate(node.inputs):
            # A mask is needed whole, to find the tokens that it hides.
            axes = None if (node.op, index) == ("Attention", 3) else step.operand_axes.get(index)
            if x is not None:
                self.note(node, x, Tokens(axes, tokens.length) if axes else None)
        return True

    def run_from(self, node: Node, tokens: Tokens | None, places: Mapping[Node, int]) -> list[Step]:
        waiting = {node}
        while waiting := {each for each in waiting if each in places}:
            last = max(waiting, key=places.__getitem__)  # Its readers come later, so all have been visited.
            waiting.remove(last)
            if self.visit(last, tokens if last is node else None):
                waiting.update(maker for index in self._steps[-1].operand_axes if (maker := last[index].node))
        return self.steps

    def _step(self, node: Node, tokens: Tokens) -> Step | None:
        sizes = {y.shape[axis] for y in node.outputs for axis in tokens.axes}
        if node.output.is_constant or sizes != {tokens.length}:
            return None
        if any(dims.low(size) < 1 for x in (*node.operands, *node.outputs) for size in x.shape):
            return None
        # Where a flexible length first arises, the whole result is needed to know that length.
        if not any(tokens.length in x.shape for x in node.operands):
            return None
        masked = weighing(node) if self._leaves_out_keys and _has_keys(node, tokens) else None
        if masked and not masks_of(masked):
            masked = None
        axes = operand_axes(node, tokens.axes, with_keys=masked is not None)
        return None if axes is None else Step(node, tokens, axes, masked)


def _has_keys(node: Node, tokens: Tokens) -> bool:
    """Whether the keys that the node would weigh are as many as the tokens."""
    if node.op == "Softmax":
        return tokens.axes[-1] == -1
    if node.op == "Attention":
        return all(x.shape[-2] == tokens.length for x in node.operands[:3])
    return node.op == "MatMul" and tokens.axes == (-2,) and node[0].shape[-1] == tokens.length


def given_operands(steps: list[Step]) -> Iterator[tuple[Tensor, Axes]]:
    """The operands with tokens that the steps do not make themselves."""
    made = {y for step in steps for y in step.node.outputs}
    for step in steps:
        for index, axes in step.operand_axes.items():
            if step.node[index] not in made:
                yield step.node[index], axes


def with_shapes(b: Rewriter, node: Node, inputs: list[Tensor | None], shapes: list[Shape]) -> list[Tensor]:
    """Adds the node once more, on operands for which its results have these shapes."""
    if node.op in RESHAPES and inputs[0]:
        return [b.reshape(inputs[0], shapes[0])]
    sizes = [list(shapes[0])] if node.op == "Expand" else inputs[1:]
    types = [(y.dtype, shape) for y, shape in zip(node.outputs, shapes)]
    return b.emit(node.op, [inputs[0], *sizes], node.attributes, types)


def on_chosen_tokens(
    b: Rewriter, steps: list[Step], chosen: Tensor, ready: Callable[[Tensor], Tensor] = lambda x: x
) -> dict[Tensor, Tensor]:
    """The steps' results for the tokens at these indices. `ready` gives what stands for an operand."""
    results: dict[Tensor, Tensor] = {}
    axes_of: dict[Tensor, Axes] = {}

    def operand(x: Tensor, axes: Axes, length: Dim) -> Tensor:
        if axes_of.get(x) == axes:
            return results[x]
        x = ready(x)
        for axis in axes:
            x = b.Gather(stretched(b, x, axis, length), chosen, axis=x.rank + axis)
        return x

    origin = b.origin
    for step in steps:
        node, (axes, length) = step.node, step.tokens
        b.origin = node.origin
        shapes = [
            tuple(chosen.size if axis - y.rank in axes else size for axis, size in enumerate(y.shape))
            for y in node.outputs
        ]
        inputs = [x and operand(x, step.operand_axes.get(i, ()), length) for i, x in enumerate(node.inputs)]
        results.update(zip(node.outputs, with_shapes(b, node, inputs, shapes)))
        axes_of.update(dict.fromkeys(node.outputs, axes))
    b.origin = origin
    return results
