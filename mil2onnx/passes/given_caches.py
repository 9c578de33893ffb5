"""Reads only the used rows of a cache that comes in as an input, as `unused_rows.py` does for a state."""

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import Graph, Node, Tensor
from mil2onnx.graph.rewrite import Replacement, Rewriter, rule
from mil2onnx.passes.hidden_keys import visible_keys
from mil2onnx.passes.poolings import count_to_last
from mil2onnx.passes.prefixes import Needs, Plan, narrow_keys
from mil2onnx.passes.token_axes import ALONG_LAST_AXIS, aligned_axes

_LEAST_ROWS, _LEAST_ROWS_FOR_A_QUERY = 128, 4
_MOST_STEPS = 40  # Between the inputs and their attention.


def _is_given(keys: Tensor) -> bool:
    """Whether the rows come from inputs, and through no layer."""
    waiting = [(keys, -2)]
    for _ in range(_MOST_STEPS):
        x, axis = waiting.pop()
        if (node := x.node) and not x.is_constant:
            aligned = None if node.op in (*ALONG_LAST_AXIS, "MatMul") else aligned_axes(node, axis)
            if aligned is None:
                return False
            waiting += [(node[index], own_axis) for index, own_axis in aligned.items()]
        if not waiting:
            return not keys.is_constant
    return False


def _reads_given_cache(node: Node) -> bool:
    rows, mask = node[1].shape[-2], node.optional(3)
    if mask is None or mask.is_constant or not isinstance(rows, int):
        return False
    is_long = rows >= max(_LEAST_ROWS, _LEAST_ROWS_FOR_A_QUERY * dims.high(node[0].shape[-2]))
    return is_long and all(map(_is_given, node.operands[1:3]))


class _UsedRows(Plan):
    """Shortens the attentions that share the last one's mask, as another could depend on their results."""

    def __init__(self, graph: Graph) -> None:
        found = [node for node in graph.nodes if node.op == "Attention" and _reads_given_cache(node)]
        self._layers = {node for node in found if node[3] is found[-1][3]}
        self.narrowed: list[Node] = []
        super().__init__(graph, found[-1] if found else None)

    def narrow(self, node: Node, reads: list[Needs]) -> None:
        if node in self._layers and narrow_keys(node, reads, int(dims.high(node[3].shape[-1]))):
            self.narrowed.append(node)


@rule("Attention", concerns=_reads_given_cache)
def used_rows_of_given_cache(b: Rewriter, node: Node) -> Replacement:
    """Attends over a cache that is an input only up to the last key that the mask leaves visible."""
    plan = b.analysis(_UsedRows)
    if node is not plan.last or node not in plan.narrowed:
        return None
    flags = [(visible_keys(b, each), -1) for each in plan.narrowed]
    return plan.carried_out(b, count_to_last(b, flags, int(dims.high(node[3].shape[-1]))))
