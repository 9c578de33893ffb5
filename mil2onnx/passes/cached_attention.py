"""Attention over a cache in Apple's layout, as ONNX Runtime's GroupQueryAttention.

In that layout each layer writes its new keys and values to `cache[layer, ..., start:end, :]`, and attends
over `cache[layer, ..., :end, :]`. The op does both in place, if each layer's cache is an input of its own.
So the rule leaves two kinds of placeholder, which `with_layered_caches` turns into inputs and outputs.
"""

from dataclasses import dataclass, replace

import numpy as np

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, I32, Graph, Node, Tensor
from mil2onnx.graph.rewrite import Replacement, Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.interface import CacheLayer, Interface
from mil2onnx.passes.attention import shared_heads
from mil2onnx.passes.cache_writes import fixed_ranges, known_ranges, past_other_writes
from mil2onnx.passes.layout import joined_heads, parted_heads

GROUP_QUERY_ATTENTION = "com.microsoft.GroupQueryAttention"
_LAYER, _JOINED = "mil2onnx.CacheLayer", "mil2onnx.JoinedCache"
_HEAD_WIDTH_STEP = 8  # The op takes only multiples of this.


@dataclass(frozen=True, kw_only=True)
class _Access:
    """One layer's write to its keys or its values, and its read of them."""

    write: Node
    index: int
    shape: tuple[int, ...]  # The layer's cache: [1, heads, rows, width].
    start: Dim
    end: Dim
    path: list[Node]  # From the read to the attention.


def _is_sum_of_input_sizes(size: Dim) -> bool:
    terms = () if isinstance(size, int) else size.terms
    return all(len(monomial) <= 1 for monomial, _ in terms) and all(
        a.kind == "input" for a in dims.atoms(size)
    )


def _layer_index(node: Node) -> int | None:
    """Which layer a slice takes, if it takes all the heads and the whole width of exactly one."""
    x, ranges = node[0], known_ranges(node) or {}
    layers, fixed = dims.static(x.shape[:-3]) or (), fixed_ranges(x, ranges)
    chosen = [fixed.get(axis, range(size)) for axis, size in enumerate(layers)]
    moving = ranges.keys() - {axis for axis in fixed if axis < len(layers)}
    if moving != {x.rank - 2} or any(len(indices) != 1 for indices in chosen):
        return None
    return int(np.ravel_multi_index([indices[0] for indices in chosen], layers)) if layers else 0


def _access(operand: Tensor) -> _Access | None:
    x = operand
    path: list[Node] = []
    heads = shared_heads(operand) or operand
    while (step := x.node) and x is not heads:
        x, path = step[0], [step, *path]
    while (step := x.made_by(*RESHAPES)) and step[0].shape[-2:] == x.shape[-2:]:
        x, path = step[0], [step, *path]
    read = x.made_by("Slice")
    sizes = dims.static(read[0].shape) if read else None
    if read is None or sizes is None or len(sizes) < 3 or (index := _layer_index(read)) is None:
        return None
    axis, ranges = len(sizes) - 2, known_ranges(read) or {}
    layer = {each: indices for each, indices in fixed_ranges(read[0], ranges).items() if each != axis}
    write = past_other_writes(read[0], layer).made_by("SliceUpdate")
    if write is None or _layer_index(write) != index or heads.shape[:2] != (1, sizes[-3]):
        return None
    start, end, step_size = (known_ranges(write) or {})[axis]
    if step_size != 1 or ranges[axis] != (0, end, 1) or dims.low(end) < 0 or dims.high(start) < 0:
        return None
    if isinstance(end, int) or not (_is_sum_of_input_sizes(start) and _is_sum_of_input_sizes(end)):
        return None
    return _Access(write=write, index=index, shape=(1, *sizes[-3:]), start=start, end=end, path=[read, *path])


def _layer(node: Node) -> tuple[_Access, _Access] | None:
    """The accesses to the keys and the values, if the op can stand for this attention."""
    query = node[0]
    if any(x.rank != 4 for x in (*node.operands[:3], node.output)) or query.dtype != F32:
        return None
    keys, values = _access(node[1]), _access(node[2])
    if not (keys and values and node.attributes["scale"]):
        return None
    if (keys.shape, keys.start, keys.end) != (values.shape, values.start, values.end):
        return None
    heads, width = query.shape[1], keys.shape[3]
    if not isinstance(heads, int) or any(
        x.shape[:2] != (1, heads) for x in (*node.operands[:3], node.output)
    ):
        return None
    # The number of queries may have been broadcast against the mask's rows, but must follow the keys'.
    queries, new_keys = query.shape[2:3], keys.write[5].shape[-2:-1]
    are_flexible = dims.static(queries) is None and dims.static(new_keys) is None
    has_query_for_each_key = (
        dims.broadcast(queries, new_keys) == queries if are_flexible else queries == new_keys
    )
    return (keys, values) if has_query_for_each_key and width % _HEAD_WIDTH_STEP == 0 else None


class _Decoder:
    """The layers of a graph, provided that nothing else reads or writes their caches."""

    def __init__(self, graph: Graph) -> None:
        found = {node: layer for node in graph.nodes if node.op == "Attention" and (layer := _layer(node))}
        accesses = [access for layer in found.values() for access in layer]
        by_write = {access.write: access for access in accesses}
        self.state_of: dict[Node, Tensor] = {}  # By write.
        self.new_layers: dict[Tensor, dict[int, Tensor]] = {}  # By state and index, as the sweep makes them.
        self.checked_lengths: set[Dim] = set()
        is_sound = len(by_write) == len(accesses)
        for state, last in graph.states.items():
            writes = []
            while write := last.made_by("SliceUpdate"):
                writes.append(write)
                last = write[0]
            if last is state and not by_write.keys().isdisjoint(writes):
                indices = {by_write[write].index for write in writes if write in by_write}
                is_sound = is_sound and len(indices) == len(writes)
                self.state_of |= dict.fromkeys(writes, state)
        is_sound = is_sound and by_write.keys() == self.state_of.keys()
        self.layers = found if is_sound and self._has_no_other_readers(graph, found) else {}

    def _has_no_other_readers(self, graph: Graph, layers: dict[Node, tuple[_Access, _Access]]) -> bool:
        """Whether only the layers read the caches, so that no whole cache is left once they are replaced."""
        steps = {
            step for layer in layers.values() for access in layer for step in (access.write, *access.path)
        }
        cached = {step.output for step in steps} | set(self.state_of.values())
        returned = graph.outputs[: len(graph.outputs) - graph.state_count]
        returned += [x for node in graph.walk() for inner in node.subgraphs for x in inner.outputs]
        returned += [last for state, last in graph.states.items() if state not in cached]
        read = [x for node in graph.walk() if node not in steps and node not in layers for x in node.operands]
        read += [x for node in layers for x in (node[0], *node.operands[3:])]
        read += [write[5] for write in self.state_of]
        return cached.isdisjoint(returned + read)


@rule("Attention")
def group_query_attention(b: Rewriter, node: Node) -> Replacement:
    """Runs a decoder layer's cache write and its attention as one node, which works in place."""
    decoder = b.analysis(_Decoder)
    if node not in decoder.layers:
        return None
    keys, values = decoder.layers[node]
    (_, heads, _, width), key_heads, count = node[0].shape, keys.shape[1], keys.end - keys.start

    def by_position(x: Tensor, head_count: Dim) -> Tensor:
        length = x.shape[-2]
        x = joined_heads(b, b.reshape(x, [1, head_count, length, width]))
        if length in decoder.checked_lengths:
            return x
        # This fails the run unless there is one position for each row that is written, as the program would.
        decoder.checked_lengths.add(length)
        return b.split(x, [count], 1)[0]

    def cached(access: _Access) -> Tensor:
        state = decoder.state_of[access.write]
        attributes = {"index": access.index, "rows": (access.start, access.end)}
        return b.emit(_LAYER, [state], attributes, [(F32, access.shape)])[0]

    new = [by_position(b.current(access.write[5]), key_heads) for access in (keys, values)]
    lengths = [b.tensor([keys.end - 1], I32), b.tensor(keys.end, I32)]
    mask = node.optional(3)
    bias = None if mask is None else b.Expand(mask, [1, 1, count, keys.end])
    mixed, *updated = b.emit(
        GROUP_QUERY_ATTENTION,
        [by_position(node[0], heads), *new, cached(keys), cached(values), *lengths, None, None, None, bias],
        # The mask alone says what is visible, as it comes at run time and need not be causal.
        {
            "num_heads": heads,
            "kv_num_heads": key_heads,
            "scale": float(node.attributes["scale"]),
            "causal": 0,
        },
        [(F32, (1, node.output.shape[2], heads * width)), (F32, keys.shape), (F32, values.shape)],
    )
    replaced = {node.output: parted_heads(b, mixed, heads)}
    for access, layer in zip((keys, values), updated):
        decoder.new_layers.setdefault(decoder.state_of[access.write], {})[access.index] = layer
    if node is next(reversed(decoder.layers)):
        for state, layers in decoder.new_layers.items():
            (joined,) = b.emit(
                _JOINED, list(layers.values()), {"indices": list(layers)}, [(F32, state.shape)]
            )
            replaced[b.states[state]] = joined
    return replaced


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
