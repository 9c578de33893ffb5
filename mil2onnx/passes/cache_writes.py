"""A language model writes to its cache and reads it back in every layer. ONNX would copy it each time.

`merged_slices` and `forwarded_read` serve each read from the values that were written and the cache as it
came in. That leaves the writes with no readers in between, and `scattered_once` does them in one step.
"""

from itertools import groupby

from mil2onnx.graph import dims
from mil2onnx.graph.inference import Ranges, axis_indices, fixed_items, items, slice_operands, slice_ranges
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.composites import scattered, slice_positions

_MOST_WRITES = 1024  # One read is traced back through no more than this, which keeps the work linear.


def sliced(b: Rewriter, x: Tensor, ranges: Ranges) -> Tensor:
    return b.Slice(x, *slice_operands(dict(sorted(ranges.items())))) if ranges else x


def known_ranges(node: Node) -> Ranges | None:
    """A slice's ranges, or None if its steps come at run time."""
    return None if node.optional(4) and dims.static(items(node[4])) is None else slice_ranges(node)


def fixed_ranges(x: Tensor, ranges: Ranges) -> dict[int, range]:
    """The indices that a slice takes, for each axis where they are known and go forwards one by one."""
    known = {}
    for axis, (start, end, step) in ranges.items():
        if step == 1 and (bounds := dims.static([start, end, x.shape[axis]])):
            known[axis] = range(bounds[2])[bounds[0] : bounds[1]]
    return known


def past_other_writes(x: Tensor, wanted: dict[int, range]) -> Tensor:
    """`x` as it was before the latest writes, which leave the wanted indices alone."""
    for _ in range(_MOST_WRITES):
        write = x.made_by("SliceUpdate")
        written = fixed_ranges(x, slice_ranges(write)) if write else {}
        pairs = ((wanted[axis], written[axis]) for axis in wanted.keys() & written.keys())
        if write is None or not any(a.stop <= b.start or b.stop <= a.start for a, b in pairs):
            break
        x = write[0]
    return x


def _source_axes(rank: int, steps: list[Node]) -> list[int | None]:
    """For each axis after these Squeeze and Unsqueeze steps, the one that it was before them, if any."""
    sources: list[int | None] = list(range(rank))
    for step in steps:
        if step.op == "Squeeze":
            dropped = axis_indices(fixed_items(step[1]), step[0].rank)
            sources = [source for axis, source in enumerate(sources) if axis not in dropped]
        else:
            for axis in sorted(axis_indices(fixed_items(step[1]), step.output.rank)):
                sources.insert(axis, None)
    return sources


@rule("Slice")
def merged_slices(b: Rewriter, node: Node) -> Tensor | None:
    """Reads `cache[layer][:, None, :end]` as one slice, which copies only what is wanted."""
    x = node[0]
    steps: list[Node] = []
    while step := x.made_by("Squeeze", "Unsqueeze"):
        x, steps = step[0], [step, *steps]
    inner = x.made_by("Slice")
    if inner is None or not inner[0].made_by("SliceUpdate"):
        return None
    ranges, later = known_ranges(inner), known_ranges(node)
    if ranges is None or later is None:
        return None
    sources = _source_axes(x.rank, steps)
    for axis, bounds in later.items():
        source = sources[axis]
        if source is None or source in ranges:
            return None
        ranges = ranges | {source: bounds}
    result = sliced(b, inner[0], ranges)
    for step in steps:
        result = b.Squeeze(result, step[1]) if step.op == "Squeeze" else b.Unsqueeze(result, step[1])
    return result


@rule("Slice")
def forwarded_read(b: Rewriter, node: Node) -> Tensor | None:
    """Serves a read of a cache from what was just written to it and the cache as it came in."""
    read = known_ranges(node)
    if read is None or not node[0].made_by("SliceUpdate"):
        return None
    wanted = fixed_ranges(node[0], read)
    x = past_other_writes(node[0], wanted)
    write = x.made_by("SliceUpdate")
    written = slice_ranges(write) if write else {}
    shared = {axis: rows for axis, rows in fixed_ranges(x, written).items() if wanted.get(axis) == rows}
    if write is None or not shared:
        return None if x is node[0] else sliced(b, x, read)
    before, update, layer = past_other_writes(write[0], shared), write[5], {a: read[a] for a in shared}
    read, written = ({a: bounds for a, bounds in each.items() if a not in shared} for each in (read, written))
    if len(written) == 1:
        ((axis, (_, end, step)),) = written.items()
        if step == 1 and read == {axis: (0, end, 1)}:  # All so far: the earlier entries, then the new ones.
            earlier = node.output.shape[axis] - update.shape[axis]
            return b.Concat(sliced(b, before, layer | {axis: (0, earlier, 1)}), update, axis=axis)
    return sliced(
        b,
        b.SliceUpdate(sliced(b, before, layer), *slice_operands(written), update) if written else update,
        read,
    )


def _layout(write: Node) -> object:
    """A key that is equal for writes that differ only in their fixed indices on one axis."""
    ranges = slice_ranges(write)
    axis = min(fixed_ranges(write[0], ranges), default=None)
    return write if axis is None else (axis, [item for item in sorted(ranges.items()) if item[0] != axis])


@rule("SliceUpdate")
def scattered_once(b: Rewriter, node: Node) -> Tensor | None:
    """Does a chain of writes to a cache in one step."""
    users = b.users(node.output)
    if len(users) == 1 and users[0] and users[0].op == "SliceUpdate" and users[0][0] is node.output:
        return None  # The last write of the chain deals with all.
    chain = [node]
    while earlier := b.private(chain[-1][0], "SliceUpdate"):
        chain.append(earlier)
    if len(chain) == 1:
        return None
    x = chain[-1][0]
    for _, group in groupby(reversed(chain), _layout):
        writes = list(group)
        fixed = [fixed_ranges(x, slice_ranges(write)) for write in writes]
        axis = min(fixed[0], default=0)
        rows = [row for each in fixed for row in each[axis]] if len(writes) > 1 else []
        if rows and len(set(rows)) == len(rows):
            positions = slice_positions(b, writes[0]) | {axis: b.ints(rows)}
            x = scattered(b, x, positions, b.Concat(*(write[5] for write in writes), axis=axis))
        else:
            for write in writes:
                x = b.SliceUpdate(x, *write.inputs[1:])
    return x
