"""Computes only the first frames of a window, where a model's results are cut to those that were heard.

Each call finds the last frame that is cut out or passes a gate, so the results hold for any masks.
"""

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import Graph, Node
from mil2onnx.graph.rewrite import Replacement, Rewriter, rule
from mil2onnx.passes.cache_writes import known_ranges
from mil2onnx.passes.gates import Gate, from_counts, gate_of
from mil2onnx.passes.hidden_keys import visible_keys
from mil2onnx.passes.poolings import LEAST_TOKENS, count_to_last
from mil2onnx.passes.prefixes import COUNTED, Needs, Plan, narrow_keys
from mil2onnx.passes.token_steps import places_of


def _cut(node: Node) -> tuple[int, Dim] | None:
    """The axis and the count, if the node takes a varying number of a long axis's first places."""
    ranges = known_ranges(node) if node.op == "Slice" and not node[0].is_constant else None
    if ranges is None or len(ranges) != 1:
        return None
    ((axis, (start, end, step)),) = ranges.items()
    size = node[0].shape[axis]
    is_long = isinstance(size, int) and size >= LEAST_TOKENS
    is_count = not isinstance(end, int) and dims.low(end) >= 1 and dims.high(end) <= dims.low(size)
    return (axis - node[0].rank, end) if (start, step) == (0, 1) and is_long and is_count else None


class _HeardFrames(Plan):
    def __init__(self, graph: Graph) -> None:
        self._cuts = {node: cut for node in graph.nodes if (cut := _cut(node))}
        last, (axis, self.cut_count) = next(reversed(self._cuts.items()))
        self.frames, self._masks = int(dims.high(last[0].shape[axis])), from_counts(graph)
        self.openings: list[tuple[Gate | Node, int]] = []  # Each gate or attention that is relied on.
        super().__init__(graph, last)

    def narrow(self, node: Node, reads: list[Needs]) -> Gate | None:
        if node in self._cuts:
            axis, count = self._cuts[node]
            if count == self.cut_count and node[0].shape[axis] == self.frames:
                reads[0][axis] = COUNTED
        elif node.op == "MatMul" and min(x.rank for x in node.operands) >= 2:
            for x, axis in zip(node.operands, (-1, -2)):
                gate = gate_of(x.node, self._masks) if x.node else None
                if gate and gate.gives_zeros and gate.is_along(axis, self.frames):
                    reads[0][-1] = reads[1][-2] = COUNTED
                    self.openings.append((gate, axis))
                    break
        elif node.op == "Attention" and node.optional(3) in self._masks:
            self.openings += [(node, -1)] if narrow_keys(node, reads, self.frames) else []
        elif gate := gate_of(node, self._masks):
            for axis in range(-node.output.rank, 0):
                if gate.is_along(axis, self.frames) and reads[gate.index].get(axis) != COUNTED:
                    reads[gate.index][axis] = COUNTED
                    self.openings.append((gate, axis))
            return gate
        return None


@rule("Slice", concerns=lambda node: _cut(node) is not None)
def heard_frames_only(b: Rewriter, node: Node) -> Replacement:
    """Runs a speech encoder on the frames that were heard, where `length` has cut its results to those."""
    plan = b.analysis(_HeardFrames) if node in b.analysis(places_of) else None
    if plan is None or node is not plan.last or not plan.openings:
        return None
    flags = [
        (opening.is_open(b) if isinstance(opening, Gate) else visible_keys(b, opening), axis)
        for opening, axis in plan.openings
    ]
    flags.append((b.Less(b.arange(plan.frames), plan.cut_count), -1))
    return plan.carried_out(b, count_to_last(b, flags, plan.frames))
