"""Undoes the Neural Engine's layout of a transformer, so that the rules for the usual one apply to it.

That layout is [batch, channels, 1, tokens], with 1x1 convolutions for linear layers and norms over axis 1.
Each node is computed on [batch, tokens, channels] instead, and the transposes between such nodes cancel.
"""

from collections import defaultdict

from mil2onnx.graph import dims
from mil2onnx.graph.inference import BROADCASTING, REDUCTIONS, UNARY, axis_index, reduced_axes, slice_operands
from mil2onnx.graph.nodes import F32, Graph, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.passes.cache_writes import known_ranges
from mil2onnx.passes.convolution import is_pointwise
from mil2onnx.passes.flow import reached
from mil2onnx.passes.matching import squared, uniform_value
from mil2onnx.passes.rearranging import REARRANGEMENTS, rearrangements_before, shortest

_ELEMENTWISE = (*UNARY, *BROADCASTING, "Clip")
_SPATIAL = ("AveragePool", "Conv", "ConvTranspose", "InstanceNormalization", "MaxPool", "Pad", "Resize")
_OF_TRANSFORMERS = ("Attention", "MatMul", "Transpose")


def _is_sequence(x: Tensor) -> bool:
    """Whether it is [batch, channels, tokens], perhaps with one more axis of size 1."""
    has_layout = x.rank == 3 or (x.rank == 4 and 1 in x.shape[2:])
    return has_layout and not x.is_constant and all(dims.low(size) >= 1 for size in x.shape)


def _channel_norm(transpose: Node) -> Node | None:
    """The layer norm before a transpose that moves the normalised axis back to the channels' place."""
    norm, last = transpose[0].made_by("LayerNormalization"), transpose[0].rank - 1
    if norm is None or len(norm.outputs) > 1 or norm.attributes["axis"] not in (-1, last):
        return None
    is_back = tuple(transpose.attributes["perm"]) == (0, last, *range(1, last))
    return norm if is_back and all(x.rank <= 1 for x in norm.operands[1:]) else None


def _sequences_read(node: Node) -> list[Tensor] | None:
    """The operands that have the node's own layout. None if it cannot be computed with channels last."""
    if not _is_sequence(node.output):
        return None
    if node.op in _ELEMENTWISE:
        return [x for x in node.operands if _is_sequence(x) and x.shape[2:] == node.output.shape[2:]]
    if node.op == "Transpose":
        if (norm := _channel_norm(node)) is None:
            return None
        there = norm[0].made_by("Transpose")
        return [there[0]] if there and there[0].shape == node.output.shape else []
    if not node.inputs or not _is_sequence(node[0]):
        return None
    if node.op in ("Concat", "Split"):
        is_on_channels = axis_index(node.attributes["axis"], node[0].rank) == 1
        return list(filter(_is_sequence, node.operands)) if is_on_channels else None
    if node.op == "Slice":
        ranges = known_ranges(node)
        fits = ranges and all(axis < 2 or node[0].shape[axis] != 1 for axis in ranges)
    elif node.op in REDUCTIONS:
        fits = node.output.rank == node[0].rank and reduced_axes(node) == [1]
    elif node.op in ("BatchNormalization", "Conv") and all(x.is_constant for x in node.operands[1:]):
        fits = node.op != "Conv" or is_pointwise(node)
    else:
        fits = False
    return [node[0]] if fits else None


def _is_norm(node: Node) -> bool:
    return node.op == "Transpose" or node.op in REDUCTIONS


class _Transformers:
    """Finds the nodes to move. Those of a convolutional network stay, as its layout suits them."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: set[Node] = set()
        nodes = list(graph.walk())
        if not any(node.op == "Conv" and _sequences_read(node) for node in nodes):
            return
        self._reads = {node: read for node in nodes if (read := _sequences_read(node)) is not None}
        self._touching: dict[Tensor, list[Node]] = defaultdict(list)
        links: dict[Tensor, list[Tensor]] = defaultdict(list)
        for node in nodes:
            for x in (*node.operands, *node.outputs):
                self._touching[x].append(node)
            for x in [*self._reads[node], *node.outputs[1:]] if node in self._reads else ():
                links[x].append(node.output)
                links[node.output].append(x)
        is_chosen: dict[Tensor, bool] = {}
        for node, read in self._reads.items():
            if node.output not in is_chosen:
                region = reached([node.output], links)
                is_chosen |= dict.fromkeys(region, self._is_transformer(region))
            starts = node.op == "Conv" or _is_norm(node) or squared(node.output) is not None
            if is_chosen[node.output] and (starts or any(x.node in self.nodes for x in read)):
                self.nodes.add(node)

    def _is_transformer(self, region: set[Tensor]) -> bool:
        """Whether it has layers, and either norms between them or only a transformer's ops around them."""
        inner = {x.node for x in region if x.node and x.node in self._reads}
        if not any(node.op == "Conv" for node in inner):
            return False
        if any(_is_norm(node) and self._reads[node] for node in inner):
            return True
        around = {node for x in region for node in self._touching[x]} - inner
        reshaped = [x for node in around if node.op in RESHAPES for x in (node[0], node.output)]
        ops = {node.op for node in around.union(*(self._touching[x] for x in reshaped)) - inner}
        return ops.isdisjoint(_SPATIAL) and not ops.isdisjoint(_OF_TRANSFORMERS)


def _by_token(b: Rewriter, x: Tensor, rank: int) -> Tensor:
    """An operand of a node of this rank, as [batch, tokens, channels]."""
    if x.rank == 0:
        return x
    batch, channels, *tokens = (1,) * (rank - x.rank) + x.shape
    if x.is_constant and dims.product([batch, *tokens]) == 1:
        return b.reshape(x, [channels])
    return shortest(b, b.transpose(b.reshape(x, [batch, channels, dims.product(tokens)]), [0, 2, 1]))


def _computed_by_token(b: Rewriter, node: Node) -> list[Tensor]:
    rank = node.output.rank
    if node.op in _ELEMENTWISE:
        return b.emit(node.op, [x and _by_token(b, x, rank) for x in node.inputs], node.attributes)
    if node.op == "Concat":
        return [b.Concat(*(_by_token(b, x, rank) for x in node.operands), axis=2)]
    if node.op == "Transpose" and (norm := node[0].node):
        x = _by_token(b, b.Transpose(norm[0], **node.attributes), rank)
        return b.emit(norm.op, [x, *norm.inputs[1:]], norm.attributes | {"axis": -1})
    x = _by_token(b, node[0], rank)
    if node.op == "Conv":
        return [b.Linear(x, b.reshape(node[1], node[1].shape[:2]), node.optional(2))]
    if node.op == "BatchNormalization":
        deviation = b.Sqrt(b.Add(b.cast(node[4], F32), node.attributes["epsilon"]))
        scale = b.cast(b.Div(b.cast(node[1], F32), deviation), x.dtype)
        centred = x if uniform_value(node[3]) == 0 else b.Sub(x, node[3])
        return [b.Add(b.Mul(centred, scale), node[2])]
    if node.op == "Split":
        return b.split(x, [part.shape[1] for part in node.outputs], 2)
    if node.op == "Slice":
        ranges = {(0, 2, 1, 1)[axis]: bounds for axis, bounds in (known_ranges(node) or {}).items()}
        return [b.Slice(x, *slice_operands(ranges))]
    return b.emit(node.op, [x, [2]], node.attributes)


@rule(*_ELEMENTWISE, *REARRANGEMENTS, *REDUCTIONS, "BatchNormalization", "Concat", "Conv", "Slice", "Split")
def channels_last(b: Rewriter, node: Node) -> list[Tensor] | None:
    """Turns a transformer in the Neural Engine's layout into linear layers over [batch, tokens, channels]."""
    if node in b.analysis(_Transformers).nodes and (node.op != "Transpose" or _channel_norm(node)):
        results = _computed_by_token(b, node)
        b.marked.update(results)
        return [b.reshape(b.transpose(y, [0, 2, 1]), old.shape) for y, old in zip(results, node.outputs)]
    if node.op in REARRANGEMENTS and rearrangements_before(node[0])[0] in b.marked:
        return [shortest(b, b.keep(node)[0])]
    return None
