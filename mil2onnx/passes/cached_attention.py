"""Runs a layer's write to its cache and its attention as ONNX Runtime's GroupQueryAttention.

The op does both in place, if each layer's cache is an input of its own. So the rule leaves two kinds of
placeholder, which `with_layered_caches` turns into inputs and outputs.
"""

from dataclasses import replace

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, I32, Graph, Node, Tensor
from mil2onnx.graph.rewrite import Replacement, Rewriter, rule
from mil2onnx.interface import CacheLayer, Interface
from mil2onnx.passes.cache_layers import Access, Decoder
from mil2onnx.passes.layout import joined_heads, parted_heads
from mil2onnx.passes.unused_rows import visible_count

GROUP_QUERY_ATTENTION = "com.microsoft.GroupQueryAttention"
_LAYER, _JOINED = "mil2onnx.CacheLayer", "mil2onnx.JoinedCache"


@rule("Attention")
def group_query_attention(b: Rewriter, node: Node) -> Replacement:
    """Runs a decoder layer's cache write and its attention as one node, which works in place."""
    decoder = b.analysis(Decoder)
    if node not in decoder.layers:
        return None
    keys, values = decoder.layers[node]
    (_, heads, _, width), key_heads = node[0].shape, keys.shape[1]
    checked: set[tuple[Dim, Dim]] = b.memo.setdefault("checked lengths", set())
    new_layers: dict[Tensor, dict[int, Tensor]] = b.memo.setdefault(_JOINED, {})  # By state and index.

    def by_position(x: Tensor, head_count: Dim, count: Dim) -> Tensor:
        length = x.shape[-2]
        x = joined_heads(b, b.reshape(x, [1, head_count, length, width]))
        if (length, count) in checked:
            return x
        # This fails the run unless there is one position for each row that is written, as the program would.
        checked.add((length, count))
        return b.split(x, [count], 1)[0]

    def cached(access: Access) -> Tensor:
        state = decoder.state_of[access.write]
        attributes = {"index": access.index, "rows": (access.start, access.end)}
        return b.emit(_LAYER, [state], attributes, [(F32, access.shape)])[0]

    new = [by_position(b.current(access.write[5]), key_heads, access.count) for access in (keys, values)]
    lengths = [b.tensor([keys.end - 1], I32), b.tensor(keys.end, I32)]
    mask = node.optional(3)
    bias = b.slice(mask, -1, 0, keys.end) if mask and keys.reads_all else mask
    bias = bias and b.Expand(bias, [1, 1, keys.end - keys.start, 1 if keys.reads_all else keys.end])
    query = by_position(node[0], heads, keys.count)
    mixed, *updated = b.emit(
        GROUP_QUERY_ATTENTION,
        [query, *new, cached(keys), cached(values), *lengths, None, None, None, bias],
        # The mask alone says what is visible, as it comes at run time and need not be causal.
        {
            "num_heads": heads,
            "kv_num_heads": key_heads,
            "scale": float(node.attributes["scale"]),
            "causal": 0,
        },
        [(F32, (1, node.output.shape[2], heads * width)), (F32, keys.shape), (F32, values.shape)],
    )
    if keys.reads_all:
        mixed = _over_all_rows_if_needed(b, node, query, mixed, updated, keys.end)
    replaced = {node.output: parted_heads(b, mixed, heads)}
    for access, layer in zip((keys, values), updated):
        new_layers.setdefault(decoder.state_of[access.write], {})[access.index] = layer
    if node is next(reversed(decoder.layers)):
        for state, layers in new_layers.items():
            (joined,) = b.emit(
                _JOINED, list(layers.values()), {"indices": list(layers)}, [(F32, state.shape)]
            )
            replaced[b.states[state]] = joined
    return replaced


def _over_all_rows_if_needed(
    b: Rewriter, attention: Node, query: Tensor, up_to_end: Tensor, caches: list[Tensor], end: Dim
) -> Tensor:
    """The op's result, unless the mask of a call leaves a row after the new ones visible."""
    mask, (_, heads, _, width), (_, groups, rows, _) = attention[3], attention[0].shape, caches[0].shape
    hides_the_rest = b.LessOrEqual(b.tensor(visible_count(b, mask, int(dims.high(rows)))), b.tensor(end))
    with b.subgraph() as fused:
        fused.outputs = [up_to_end]
    with b.subgraph() as general:
        copies = (b.Expand(b.Unsqueeze(x, [2]), [heads // groups, 1, 1]) for x in caches)
        keys, values = (b.reshape(x, [1, heads, rows, width]) for x in copies)
        mixed = b.Attention(parted_heads(b, query, heads), keys, values, mask, **attention.attributes)
        general.outputs = [joined_heads(b, mixed)]
    branches = {"then_branch": fused, "else_branch": general}
    return b.emit("If", [hides_the_rest], branches, [(F32, up_to_end.shape)])[0]


def written_rows(attention: Node) -> tuple[Dim, Dim]:
    """Where in its caches a GroupQueryAttention's new rows start and end."""
    layer = attention[3].made_by(_LAYER)
    assert layer is not None
    start, end = layer.attributes["rows"]
    return start, end


def with_layered_caches(graph: Graph, interface: Interface) -> tuple[Graph, Interface]:
    """Each layer of a cache that `group_query_attention` took apart, as an input and an output."""
    placeholders = {
        (node[0], node.attributes["index"]): node.output for node in graph.nodes if node.op == _LAYER
    }
    whole, layered, layers = {}, {}, []
    for port, (state, last) in zip(interface.states, graph.states.items()):
        if (joined := last.made_by(_JOINED)) is None:
            whole[state] = last
            continue
        for index, updated in zip(joined.attributes["indices"], joined.operands):
            given = placeholders[state, index]
            given.node, layered[given] = None, updated
            layers.append(CacheLayer(port.name, index, dims.static(given.shape) or ()))
    states = whole | layered
    inputs = [*graph.inputs[: len(interface.inputs)], *states]
    outputs = [*graph.outputs[: len(interface.outputs)], *states.values()]
    nodes = [node for node in graph.nodes if node.op not in (_LAYER, _JOINED)]
    return Graph(inputs, nodes, outputs, len(states)), replace(interface, cache_layers=tuple(layers))
