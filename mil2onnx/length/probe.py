"""Computes a model's masks for a padded text, without running its layers."""

from collections.abc import Mapping

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims, folding
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.mil.types import Array
from mil2onnx.passes.hidden_keys import masked_score, masks_of

MEANT_TO_HIDE = 1000  # A mask that lowers a score this far is no bias.
_MOST_STEPS = 200


def _computed(node: Node, x: Array, *others: Array) -> Array | None:
    if node.op == "Clip" and len(others) == 2:
        return np.clip(x, *others)
    if node.op == "Trilu":
        return (np.triu if node.attributes["upper"] else np.tril)(x, int(others[0]) if others else 0)
    try:
        return folding.compute(node, [x, *others])
    except Mil2OnnxError:  # A value that is only being tried may be no index of a table.
        return None


class Probe:
    """A text of `count` tokens, given as the values of the inputs that masks are made from."""

    def __init__(self, count: int, feeds: Mapping[Tensor, Array]) -> None:
        self.count, self._values = count, dict[Tensor, Array | None](feeds)

    def value(self, x: Tensor, steps: int = _MOST_STEPS) -> Array | None:
        """The value of `x`, or None if it depends on another input, or on an op that only a runtime has."""
        if x not in self._values:
            self._values[x] = x.load() if x.load else self._result(x, steps)
        return self._values[x]

    def _result(self, x: Tensor, steps: int) -> Array | None:
        node = x.node
        if node is None or not steps or len(node.outputs) > 1 or dims.static(x.shape) is None:
            return None
        values = {}
        # Weights come last, so that none is loaded for a node that cannot be computed.
        for operand in sorted(node.operands, key=lambda each: each.is_constant):
            if (value := self.value(operand, steps - 1)) is None:
                return None
            values[operand] = value
        return _computed(node, *map(values.__getitem__, node.operands)) if values else None

    def hides_padding(self, node: Node) -> bool:
        """Whether an attention or a softmax hides the padding from each of the text's tokens."""
        if not masks_of(node):
            return False
        mask = node[3] if node.op == "Attention" else masked_score(GraphBuilder(), node, 0, lambda x: x)
        if (values := self.value(mask)) is None or values.shape[-1] <= self.count:
            return False
        rows = np.atleast_2d(values)[..., : self.count, :].astype(np.float64)
        best, padding = rows[..., : self.count].max(-1), rows[..., self.count :].max(-1)
        return bool((padding + MEANT_TO_HIDE < best).all())
