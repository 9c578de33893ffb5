"""Computes one row for all the padding, where a model gives every token and its padded rows are alike.

They are so if the padding shares one position, as in RoBERTa. Each call compares what goes into the layers.
"""

from functools import reduce

import numpy as np

from mil2onnx.graph import dims, folding
from mil2onnx.graph.nodes import I32, Graph, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule, users_in
from mil2onnx.passes.hidden_keys import visible_keys
from mil2onnx.passes.layout import stretched
from mil2onnx.passes.padding import chosen_indices, for_each_token, masked_in, places_among_kept
from mil2onnx.passes.poolings import LEAST_TOKENS, anywhere
from mil2onnx.passes.token_axes import ALONG_LAST_AXIS
from mil2onnx.passes.token_steps import Step, Tokens, Walk, given_operands, on_chosen_tokens, places_of


def _from_inputs(graph: Graph) -> set[Tensor]:
    """The values that depend on more of the inputs than their shapes."""
    found = set(graph.inputs)
    for node in graph.nodes:
        if node.op != "Shape" and not found.isdisjoint(node.operands):
            found.update(node.outputs)
    return found


def _is_same_throughout(x: Tensor, axis: int) -> bool:
    values = folding.evaluate(x) if x.is_constant else None
    return values is not None and bool((values == np.take(values, [0], axis)).all())


def _encoders(graph: Graph) -> dict[Node, list[Step]]:
    """The steps of each encoder whose padded rows can be alike, by the last of them."""
    found, visited = dict[Node, list[Step]](), set[Node]()
    if not any(node.op in ("Attention", "Softmax") for node in graph.nodes):
        return found
    users, places, varying = users_in(graph), places_of(graph), _from_inputs(graph)
    for node in reversed(graph.nodes):
        if node.op not in ALONG_LAST_AXIS or node.output.rank < 2 or node in visited:
            continue
        length = node.output.shape[-2]
        # Where values decide the length, the padding has been left out already.
        if dims.high(length) < LEAST_TOKENS or any(atom.kind == "size" for atom in dims.atoms(length)):
            continue
        steps = Walk(users.__getitem__, leaves_out_keys=True).run_from(node, Tokens((-2,), length), places)
        visited.update(step.node for step in steps)
        # Any other operand tells the places apart, as BERT's table of positions does.
        if masked_in(steps) and all(
            x in varying or _is_same_throughout(x, axes[0]) for x, axes in given_operands(steps)
        ):
            found[node] = steps
    return found


@rule(*ALONG_LAST_AXIS)
def alike_padding_once(b: Rewriter, node: Node) -> Tensor | None:
    """Computes one row for all the hidden tokens that enter an encoder's layers with the same values."""
    if (steps := b.analysis(_encoders).get(node)) is None:
        return None
    length = node.output.shape[-2]
    visible = dict.fromkeys(anywhere(b, visible_keys(b, each), -1) for each in masked_in(steps))
    is_visible = for_each_token(b, reduce(b.Or, visible), length)
    first_hidden = b.ArgMin(b.cast(is_visible, I32), axis=0)
    is_kept = b.Or(is_visible, b.Equal(b.arange(length), first_hidden))
    for x, axis in dict.fromkeys((x, axes[0]) for x, axes in given_operands(steps) if not x.is_constant):
        rows = stretched(b, x, axis, length)
        differs = b.Not(b.Equal(rows, b.Gather(rows, first_hidden, axis=x.rank + axis)))
        is_kept = b.Or(is_kept, anywhere(b, differs, axis))
    result = on_chosen_tokens(b, steps, chosen_indices(b, is_kept))[node.output]
    places = places_among_kept(b, is_kept)
    return b.Gather(result, b.Where(is_kept, places, b.Gather(places, first_hidden)), axis=result.rank - 2)
