"""Leaves out the padding that fills a text up to an encoder's length.

A token is padding if no pooling after the layers reads it, and the masks hide it from all that are read.
Which tokens those are is worked out on each call. The layers then run on the others alone.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.emitter import RANDOM
from mil2onnx.graph.inference import reduced_axes
from mil2onnx.graph.nodes import BOOL, CONTROL_FLOW, F32, I64, Graph, Node, Tensor
from mil2onnx.graph.rewrite import Replacement, Rewriter, rule, users_in
from mil2onnx.passes.flow import reached
from mil2onnx.passes.hidden_keys import masks_of, may_hide, visible_keys
from mil2onnx.passes.matching import either_way
from mil2onnx.passes.poolings import POOLING_OPS, Pooling, anywhere, long_pooling
from mil2onnx.passes.token_steps import Step, Walk, on_chosen_tokens, places_of


def chosen_indices(b: Rewriter, flags: Tensor) -> Tensor:
    """The indices where a vector is true. It must be true somewhere."""
    count = dims.unknown(1, dims.high(flags.size))
    return b.Squeeze(b.emit("NonZero", [flags], {}, [(I64, (1, count))])[0], [0])


def places_among_kept(b: Rewriter, is_kept: Tensor) -> Tensor:
    """For each token, its index among the kept ones. One that is not kept has a neighbour's."""
    return b.Max(b.Sub(b.CumSum(b.cast(is_kept, I64), b.tensor(0)), 1), 0)


def for_each_token(b: Rewriter, flags: Tensor, length: Dim) -> Tensor:
    """A flag for each token. A mask longer than the text fails the run, as its attention would have."""
    return b.split(b.Expand(flags, [length]), [length], 0)[0]


def masked_in(steps: list[Step]) -> list[Node]:
    """The attentions and softmaxes among the steps, if any of them has a mask that can hide a key."""
    masked = list(dict.fromkeys(step.masked for step in steps if step.masked))
    return masked if any(may_hide(mask) for node in masked for mask in masks_of(node)) else []


@dataclass
class _Encoder:
    """Steps that hand their results only to each other and to the poolings."""

    steps: list[Step] = field(default_factory=list)
    poolings: list[Pooling] = field(default_factory=list)

    def needs(self) -> set[Tensor]:
        """What must be at hand before it can be computed."""
        read = {x for step in self.steps for x in step.node.operands}
        read.update(x for pooling in self.poolings for x in pooling.choosers)
        return read.difference(*(step.node.outputs for step in self.steps))


class _Encoders:
    """A graph's encoders, each by its first pooling, where all of it is rewritten."""

    def __init__(self, graph: Graph) -> None:
        self.places, self.by_first_pooling = places_of(graph), dict[Node, _Encoder]()
        self.poolings: dict[Node, Pooling] = {}
        self.kept: dict[Tensor, Tensor] = {}  # The indices of the computed tokens, by what spreads them out.
        if not any(node.op in ("Attention", "Softmax") for node in graph.nodes):
            return
        walk = Walk(users_in(graph).__getitem__, leaves_out_keys=True)
        for node in reversed(graph.nodes):
            if not walk.visit(node) and (pooling := long_pooling(node)):
                self.poolings[node] = pooling
                for index, x in enumerate(node.inputs):
                    if x is not None:
                        walk.note(node, x, pooling.tokens if index == pooling.index else None)
        unmovable = _unmovable(graph)
        for encoder in self._connected(walk.steps):
            if encoder.poolings and masked_in(encoder.steps):
                first = encoder.poolings[0].node
                late = (x.node for x in encoder.needs() & unmovable if x.node)
                if all(self.places[node] < self.places[first] for node in late):
                    self.by_first_pooling[first] = encoder

    def _connected(self, steps: list[Step]) -> list[_Encoder]:
        nodes, links = {step.node for step in steps}, defaultdict[Tensor, list[Tensor]](list)
        for step in steps:
            for maker in (x.node for x in step.node.operands if x.node and x.node in nodes):
                links[maker.output].append(step.node.output)
                links[step.node.output].append(maker.output)
        encoders, owners = list[_Encoder](), dict[Tensor, _Encoder]()
        for step in steps:
            if step.node.output not in owners:
                encoders.append(_Encoder())
                owners |= dict.fromkeys(reached([step.node.output], links), encoders[-1])
            owners[step.node.output].steps.append(step)
        for pooling in reversed(self.poolings.values()):
            if (last := pooling.node[pooling.index].node) and last in nodes:
                owners[last.output].poolings.append(pooling)
        return encoders


def _unmovable(graph: Graph) -> set[Tensor]:
    """The values that are too costly to compute twice, or that would then differ."""
    found: set[Tensor] = set()
    for node in graph.nodes:
        is_start = node.op in ("Attention", "Softmax", *CONTROL_FLOW) or node.op.startswith(RANDOM)
        if is_start or not found.isdisjoint(node.operands):
            found.update(node.outputs)
    return found


def _computed_early(b: Rewriter, wanted: set[Tensor], now: Node) -> Callable[[Tensor], Tensor]:
    """Computes those of the values that the sweep has not reached, and says what stands for each."""
    places, early = b.analysis(places_of), dict[Tensor, Tensor]()
    nodes, waiting = set[Node](), list(wanted)
    while waiting:
        node = b.current(waiting.pop()).node
        if node and node not in nodes and places.get(node, -1) > places[now]:
            nodes.add(node)
            waiting += node.operands

    def ready(x: Tensor) -> Tensor:
        return early.get(x) or b.current(x)

    for node in sorted(nodes, key=places.__getitem__):
        inputs, types = [x and ready(x) for x in node.inputs], [(y.dtype, y.shape) for y in node.outputs]
        early.update(zip(node.outputs, b.emit(node.op, inputs, node.attributes, types)))
    return ready


def _with_what_they_see(b: Rewriter, is_read: Tensor, visible: list[Tensor], length: Dim) -> Tensor:
    """For each token, whether a token that is read depends on it. `visible` has each mask's flags."""
    by_query = [flags for flags in visible if flags.shape[-2:-1] not in ((), (1,))]
    alike = [anywhere(b, flags, -1) for flags in visible if flags not in by_query]
    is_kept = for_each_token(b, reduce(b.Or, alike, is_read), length)
    if not by_query:
        return is_kept
    pairs = reduce(b.Or, (anywhere(b, flags, -2, -1) for flags in by_query))
    sees = b.cast(b.Expand(pairs, [length, length]), F32)

    def widened(flags: Tensor) -> Tensor:
        seen = b.MatMul(b.Unsqueeze(b.cast(flags, F32), [0]), sees)
        return b.Or(flags, b.cast(b.Squeeze(seen, [0]), BOOL))

    # Under a causal mask or one of padding, the tokens that are seen see no others. Else any may be needed.
    once = widened(b.Or(is_kept, b.Not(anywhere(b, is_kept))))
    sees_more = anywhere(b, b.Xor(once, widened(once)))
    return for_each_token(b, b.Or(once, b.And(sees_more, anywhere(b, pairs, -1))), length)


def _unpadded(b: Rewriter, encoder: _Encoder) -> dict[Tensor, Tensor]:
    """What stands for each tensor that is pooled. The tokens that nothing reads have a neighbour's values."""
    ready = _computed_early(b, encoder.needs(), encoder.poolings[0].node)
    length = encoder.poolings[0].tokens.length
    # A single token may have been broadcast over more weights.
    read = (b.slice(each.is_read(b, [*map(ready, each.choosers)]), 0, 0, length) for each in encoder.poolings)
    visible = list(dict.fromkeys(visible_keys(b, node, ready) for node in masked_in(encoder.steps)))
    is_kept = _with_what_they_see(b, reduce(b.Or, read), visible, length)
    kept, places = chosen_indices(b, is_kept), places_among_kept(b, is_kept)
    results = on_chosen_tokens(b, encoder.steps, kept, ready)
    pooled = {each.node[each.index]: each.axis for each in encoder.poolings}
    spread = {x: b.Gather(results[x], places, axis=x.rank + axis) for x, axis in pooled.items()}
    b.analysis(_Encoders).kept |= dict.fromkeys(spread.values(), kept)
    return spread


def _sum_of_kept(b: Rewriter, total: Node) -> Tensor | None:
    """A weighted sum of tokens, without those that were not computed, as they have no weight."""
    product, kept = total[0].made_by("Mul"), b.analysis(_Encoders).kept
    if product is None or total[0].rank - 2 not in reduced_axes(total):
        return None
    for x, weights in either_way(product):
        spread = x.node if x in kept else None
        if spread and spread.attributes["axis"] == x.rank - 2 and weights.shape[-2:-1] == x.shape[-2:-1]:
            weighted = b.Mul(spread[0], b.Gather(weights, kept[x], axis=weights.rank - 2))
            return b.ReduceSum(weighted, *total.inputs[1:], **total.attributes)
    return None


@rule(*POOLING_OPS, "ReduceSum")
def unpadded_tokens(b: Rewriter, node: Node) -> Replacement:
    """Runs an encoder only on the tokens that its pooling reads, and those that its masks let them see."""
    encoders = b.analysis(_Encoders)
    if (pooling := encoders.poolings.get(node)) is None:
        return _sum_of_kept(b, node) if node.op == "ReduceSum" else None
    spread = _unpadded(b, encoders.by_first_pooling[node]) if node in encoders.by_first_pooling else {}
    inputs = [x and spread.get(x, x) for x in node.inputs]
    x = inputs[pooling.index]
    if x not in encoders.kept or (gather := x.node) is None:
        return None
    if node.op in ("Gather", "Slice"):
        result = pooling.result_from(b, gather[0], pooling.picked(b, gather[1], pooling.choosers))
    else:
        (result,) = b.emit(node.op, inputs, node.attributes, [(node.output.dtype, node.output.shape)])
    return spread | {node.output: result}
