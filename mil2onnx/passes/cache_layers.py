"""Finds the attentions that write their new keys and values to a layer of a cache, and then read that layer.

A layer writes to `cache[layer, ..., start:end, :]`. In Apple's layout it reads `cache[layer, ..., :end, :]`,
and in ANEMLL's all the rows, under a mask.
"""

from dataclasses import dataclass

import numpy as np

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import Ranges
from mil2onnx.graph.nodes import F32, Graph, Node, Tensor
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.passes.attention import shared_heads
from mil2onnx.passes.cache_writes import fixed_ranges, known_ranges, past_other_writes

_HEAD_WIDTH_STEP = 8  # GroupQueryAttention takes only multiples of this.


@dataclass(frozen=True, kw_only=True)
class Access:
    """One layer's write to its keys or its values, and its read of them."""

    write: Node
    index: int
    shape: tuple[int, ...]  # The layer's cache: [1, heads, rows, width].
    start: Dim
    end: Dim
    count: Dim  # The rows of the slice that is written, which a valid call has as many new ones for.
    reads_all: bool
    path: list[Node]  # From the read to the attention.


def _layer_index(x: Tensor, ranges: Ranges) -> int | None:
    """Which layer a slice takes, if it takes all the heads and the whole width of exactly one."""
    layers, fixed = dims.static(x.shape[:-3]) or (), fixed_ranges(x, ranges)
    chosen = [fixed.get(axis, range(size)) for axis, size in enumerate(layers)]
    moving = ranges.keys() - {axis for axis in fixed if axis < len(layers)}
    if not moving <= {x.rank - 2} or any(len(indices) != 1 for indices in chosen):
        return None
    return int(np.ravel_multi_index([indices[0] for indices in chosen], layers)) if layers else 0


def _read(operand: Tensor) -> tuple[Tensor, Ranges | None, list[Node]]:
    """The cache that an attention's keys or values come from, the ranges that they take, and the steps."""
    x, heads = operand, shared_heads(operand) or operand
    path: list[Node] = []
    while (step := x.node) and x is not heads:
        x, path = step[0], [step, *path]
    while (step := x.made_by(*RESHAPES)) and step[0].shape[-2:] == x.shape[-2:]:
        x, path = step[0], [step, *path]
    read = x.made_by("Slice")
    return (read[0], known_ranges(read), [read, *path]) if read else (x, {}, path)


def _access(operand: Tensor) -> Access | None:
    cache, ranges, path = _read(operand)
    sizes = dims.static(cache.shape) or ()
    if len(sizes) < 3 or ranges is None or (index := _layer_index(cache, ranges)) is None:
        return None
    axis = len(sizes) - 2
    layer = {each: indices for each, indices in fixed_ranges(cache, ranges).items() if each != axis}
    write = past_other_writes(cache, layer).made_by("SliceUpdate")
    written = (known_ranges(write) or {}) if write else {}
    if write is None or axis not in written or _layer_index(cache, written) != index:
        return None
    start, end, step = written[axis]
    if axis not in ranges:
        count, end = dims.slice_length(sizes[axis], start, end, step), start + write[5].shape[axis]
    elif ranges[axis] == (0, end, 1) and dims.low(end) >= 0:
        count = end - start
    else:
        return None
    if step != 1 or dims.high(start) < 0 or isinstance(end, int):
        return None
    return Access(
        write=write,
        index=index,
        shape=(1, *sizes[-3:]),
        start=start,
        end=end,
        count=count,
        reads_all=axis not in ranges,
        path=path,
    )


def _is_sum_of(size: Dim, known: set[Dim]) -> bool:
    monomials = () if isinstance(size, int) else (monomial for monomial, _ in size.terms if monomial)
    return all(len(monomial) == 1 and dims.of_atom(monomial[0]) in known for monomial in monomials)


def _layer(node: Node, known: set[Dim]) -> tuple[Access, Access] | None:
    """The accesses to the keys and the values, if GroupQueryAttention can stand for this attention.

    A session checks and saves the rows before a call, so their bounds must be sums of the `known` numbers.
    """
    query, mask = node[0], node.optional(3)
    if any(x.rank != 4 for x in (*node.operands[:3], node.output)) or query.dtype != F32:
        return None
    keys, values = _access(node[1]), _access(node[2])
    if not (keys and values and node.attributes["scale"]):
        return None
    if len({(each.shape, each.start, each.end, each.reads_all) for each in (keys, values)}) > 1:
        return None
    if not (_is_sum_of(keys.start, known) and _is_sum_of(keys.end, known)):
        return None
    if keys.reads_all and (mask is None or mask.is_constant or mask.shape[-1:] != keys.shape[2:3]):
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


class Decoder:
    """The layers of a graph, provided that nothing else reads or writes their caches."""

    def __init__(self, graph: Graph) -> None:
        known = {number for x in graph.inputs for number in (*x.shape, *(x.items or ()))}
        attentions = (node for node in graph.nodes if node.op == "Attention")
        found = {node: layer for node in attentions if (layer := _layer(node, known))}
        accesses = [access for layer in found.values() for access in layer]
        by_write = {access.write: access for access in accesses}
        self.state_of: dict[Node, Tensor] = {}  # By write.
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

    def _has_no_other_readers(self, graph: Graph, layers: dict[Node, tuple[Access, Access]]) -> bool:
        """Whether only the layers read the caches, so that no whole cache is left once they are replaced."""
        steps = {
            step for layer in layers.values() for access in layer for step in (access.write, *access.path)
        }
        cached = {step.output for step in steps} | set(self.state_of.values())
        returned = graph.returned
        returned += [x for node in graph.walk() for inner in node.subgraphs for x in inner.outputs]
        returned += [last for state, last in graph.states.items() if state not in cached]
        read = [x for node in graph.walk() if node not in steps and node not in layers for x in node.operands]
        read += [x for node in layers for x in (node[0], *node.operands[3:])]
        read += [write[5] for write in self.state_of]
        return cached.isdisjoint(returned + read)
