"""Reshaping, joining, slicing and indexing, and the arithmetic on sizes that feeds them."""

import numpy as np

from mil2onnx.mil.types import DType
from tests.differential.draft import Value, is_fixed, per_run
from tests.differential.moves import elements
from tests.differential.reference import require

ANY = "fib"
_INT32_MAX = 2**31 - 1


def transpose(g):
    g.permuted(g.pick(ANY, (2, 3, 4, 5)))


def reshape(g):
    """Merges two axes, splits one, or gives the sizes in another order."""
    x = g.pick(ANY, range(1, 6))
    sizes, axis = [g.size_of(x, axis) for axis in range(x.rank)], g.integer(0, x.rank - 1)
    match g.integer(0, 3):
        case 0 if axis:
            sizes[axis - 1 : axis + 1] = [sizes[axis - 1] * sizes[axis]]
        case 1:
            parts = g.choice(*(n for n in (1, 2, 2, 3, 4) if not (per_run(x.shape[axis]) % n).any()))
            sizes[axis : axis + 1] = g.shuffled([parts, sizes[axis] // parts])
        case 2:
            sizes = [0 if g.chance(0.3) else size for size in sizes[:axis]] + g.shuffled(sizes[axis:])
        case _:
            sizes = g.shuffled(sizes)
    if g.chance():
        sizes[g.axis(len(sizes))] = g.usually(-1, g.at_run_time(-1))
    g.reshape(x, shape=g.vector(sizes))


def change_rank(g):
    x = g.pick(ANY, range(6))
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    if ones and g.chance(0.6):
        g.squeeze(x, axes=g.shuffled(ones)[: g.integer(1, len(ones))])
    elif x.rank and g.chance(0.3):
        g.flatten2d(x, axis=g.axis(x.rank))
    else:
        g.expand_dims(x, axes=g.choice([g.axis(x.rank + 1)], [0, x.rank + 1]))


def _resized(shape, axis, *sizes):
    axis %= len(shape)
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


def join(g):
    x = g.pick(ANY)
    axis, count = g.axis(x.rank), g.integer(0, 2)
    if g.chance(0.6):
        others = [g.tensor(_resized(x.shape, axis, g.size()), x.dtype) for _ in range(count)]
        g.concat(values=g.shuffled([x, *others]), axis=axis)
        return
    values = [x, *(g.tensor(x.shape, x.dtype) for _ in range(count))]
    g.stack(values=values, axis=axis) if g.chance() else g.concat(values=values, axis=axis, interleave=True)


def split(g):
    x = g.pick(ANY)
    axis = g.axis(x.rank)
    if g.chance():
        g.split(x, num_splits=g.integer(2, 3), axis=axis)
    else:
        first = g.between(1, per_run(x.shape[axis]) - 1)
        g.split(x, split_sizes=g.vector([first, g.size_of(x, axis) - first]), axis=axis)


def tile(g):
    x = g.pick(ANY)
    g.tile(x, reps=g.vector([g.between(1, 3) if size == 1 or g.chance(0.3) else 1 for size in x.shape]))


def expanded_operand(g):
    """PyTorch's `expand`, which arithmetic makes needless only for some shapes."""
    x = g.pick("fi")
    kept = [g.chance() for _ in x.shape]
    small = g.tensor([size if keeps else 1 for size, keeps in zip(x.shape, kept)], x.dtype)
    tiled = g.tile(small, reps=g.vector([1 if keeps else g.size_of(x, i) for i, keeps in enumerate(kept)]))
    g.binary(g.choice("add", "mul", "less", "maximum"), tiled, g.choice(x, g.partner(x), 2))


def _bound(g, x, axis):
    size = per_run(x.shape[axis])
    if g.chance(0.2):
        return g.size_of(x, axis) - g.integer(0, 2)
    return g.usually(g.between(-size - 1, size + 1), _INT32_MAX, -_INT32_MAX, 100)


def _slice_arguments(g, x):
    bounds, stride, squeezed = {}, [1] * x.rank, [False] * x.rank
    for axis in g.shuffled(range(x.rank))[: g.choice(1, 1, 2)]:
        size = per_run(x.shape[axis])
        if g.chance(0.25):
            bounds[axis], squeezed[axis] = (g.between(-size, size - 1), 0), True
        else:
            bounds[axis] = tuple(_bound(g, x, axis) if g.chance(0.6) else None for _ in range(2))
            stride[axis] = g.choice(1, 1, 1, 2, 3, -1, -2)
    return {**g.region(x.rank, bounds), "stride": stride, "squeeze_mask": squeezed}


def slice_by_index(g):
    x = g.pick(ANY, range(1, 6))
    require(all(array.size for array in g.slice_by_index(x, **_slice_arguments(g, x)).arrays))


def slice_by_size(g):
    x = g.pick(ANY)
    begin, size, axis = [0] * x.rank, [-1] * x.rank, g.axis(x.rank)
    whole = per_run(x.shape[axis])
    begin[axis], size[axis] = (
        g.between(-whole, whole - 1),
        g.choice(-1, 1, g.between(1, 2), g.at_run_time(-1)),
    )
    g.slice_by_size(x, begin=g.vector(begin), size=g.vector(size))


def slice_update(g):
    x = g.pick("fi")
    where = _slice_arguments(g, x)
    old = g.slice_by_index(x, **where)
    require(old.rank and all(array.size for array in old.arrays))
    g.slice_update(x, update=old * 2 if g.chance() else g.tensor(old.shape, x.dtype), **where)


def roll(g):
    """Either part may be empty."""
    x = g.pick(ANY)
    axis = g.axis(x.rank)
    cut = g.between(0, x.shape[axis], run_time=0.7)
    g.concat(values=[g.slice(x, axis, cut, None), g.slice(x, axis, None, cut)], axis=axis)


def gather(g):
    x = g.pick(ANY)
    axis = g.axis(x.rank)
    size = x.shape[axis]
    match g.integer(0, 4):
        case 0:
            g.gather_along_axis(x, indices=g.indices(_resized(x.shape, axis, g.size()), size), axis=axis)
        case 1:
            g.gather_nd(x, indices=_coordinates(g, x)[0])
        case 2:
            g.gather(x, indices=g.pick("i", (0, 1, 2)) % g.size_of(x, axis), axis=axis)
        case _:
            g.gather(x, indices=g.indices([g.size() for _ in range(g.integer(0, 2))], size), axis=axis)


def _coordinates(g, x):
    """Rows of coordinates, and the shape of what they address."""
    rows, depth = g.size(), g.integer(1, x.rank)
    columns = [g.indices([rows], size) for size in x.shape[:depth]]
    return g.stack(values=columns, axis=-1), [rows, *x.shape[depth:]]


def scatter(g):
    x = g.pick("fi")
    axis, kind = g.axis(x.rank), g.choice("scatter", "scatter_along_axis", "scatter_nd")
    shape = _resized(x.shape, axis, g.choice(1, g.size()))
    if kind == "scatter_nd":
        (indices, shape), axis = _coordinates(g, x), None
    else:
        indices = g.indices([shape[axis]] if kind == "scatter" else shape, x.shape[axis])
    mode = g.choice("update", "update", "add", "sub", "max", "min")
    g.apply(kind, data=x, indices=indices, updates=g.tensor(shape, x.dtype), axis=axis, mode=mode)


def gather_of_range(g):
    x = g.pick(ANY)
    axis = g.axis(x.rank)
    size = per_run(x.shape[axis])
    start = g.choice(0, g.between(-size, size - 1, 0.6), g.size_of(x, axis) - 1)
    end = g.choice(-1, g.between(-size - 1, size, 0.6), g.size_of(x, axis))
    indices = g.range_1d(start=start, end=end, step=g.choice(1, 1, 2, -1, -2))
    g.gather(x, indices=g.cast(indices, dtype="int16") if g.chance(0.2) else indices, axis=axis)


def taken_apart(g):
    """Gathers and slices that together cover an axis, as a split would."""
    x = g.pick("fi", fixed=[-1])
    x = g.abs(g.permuted(x))
    axis = g.choice(*(axis for axis in range(x.rank) if is_fixed(x.shape[axis])))
    size, start = x.shape[axis], 0
    while start < size:
        count = g.choice(1, 1, 2, 3)
        if count == 1:
            index = g.usually(start, start - size, 0)
            part = g.gather(x, indices=g.choice(index, [index]), axis=g.choice(axis, axis - x.rank))
        else:
            part = g.slice(x, axis, g.usually(start, start - size), start + count, g.usually(1, 2))
        if g.chance(0.7):
            g.square(part)
        start += g.usually(count, 1, count + 1)


def chosen_by_value(g):
    """A size that depends on the data. That is an input, as rounding could change the size at a tie."""
    like = g.pick("fi", (1, 2, 3))
    x = g.input(like.shape, like.dtype)
    places = g.non_zero(g.cast(g.binary("greater", x, -1), dtype="int32"))
    g.gather_nd(x, indices=places)


def rearrange(g):
    x = g.pick("fi", (2, 3, 4))
    first, second = g.shuffled(range(x.rank))[:2]
    match g.integer(0, 3):
        case 0:
            g.reverse(x, axes=g.axes(x.rank))
        case 1:
            g.band_part(x, lower=g.integer(-1, 2), upper=g.integer(-1, 2))
        case 2:
            g.sliding_windows(x, axis=first, size=g.integer(1, 3), stride=g.integer(1, 2))
        case _:
            lengths = g.abs(g.indices([x.shape[first]], x.shape[second]))
            g.reverse_sequence(x, lengths=lengths, batch_axis=first, seq_axis=second)


def padded(g, x, count):
    """With padding on the last `count` axes."""
    amounts = [g.between(0, 2, run_time=0.05) for _ in range(2 * count)]
    if g.chance(0.15):  # Up to a multiple, as windowed attention does.
        amounts[-1] = (3 - g.size_of(x, -1) % 3) % 3
    mode = g.choice("constant", "constant", "constant", "reflect", "replicate")
    return g.pad(x, pad=g.vector(amounts), mode=mode, constant_val=g.choice(0.0, 0.0, g.number()))


def pad(g):
    x = g.pick()
    padded(g, x, g.integer(1, x.rank))


def _size(g):
    x = g.pick(ANY)
    size = g.size_of(x, g.axis(x.rank))
    return size if isinstance(size, Value) else g.at_run_time(size)


def computed_size(g):
    """A scalar that follows from sizes."""
    size = _size(g)
    for _ in range(g.integer(0, 3)):
        if g.chance(0.2):
            scaled = g.cast(size, dtype=g.choice("fp16", "fp32")) * g.choice(0.5, 1.5, 0.25, -0.5)
            size = g.cast(g.choice(g.floor, g.ceil, g.identity)(scaled), dtype="int32")
            continue
        other = _size(g) if g.chance(0.35) else g.choice(-3, -2, -1, 1, 2, 2, 3, 4)
        kind = g.choice("add", "sub", "mul", "floor_div", "real_div", "mod", "maximum", "minimum", "less")
        result = g.binary(kind, *g.usually((size, other), (other, size)))
        size = g.select(cond=result, a=other, b=size + 1) if kind == "less" else result
    return size


def made_from_a_size(g):
    size = computed_size(g)
    match g.integer(0, 5):
        case 0:
            g.fill(shape=g.vector(g.shuffled([size, g.fixed_size()])), value=g.choice(g.number(), 2, True))
        case 1:
            g.range_1d(start=g.between(-2, 1), end=size, step=g.choice(1, 1, 2, -1, g.at_run_time([1, 2, 3])))
        case 2:
            x = g.pick(ANY)
            g.slice(x, g.axis(x.rank), *g.shuffled([size, None]))
        case 3:
            indices = g.pick("i", (1, 2))
            on, off = g.choice((1, 0), (1.0, 0.0), (0.5, -2.0))
            g.one_hot(indices=indices, one_hot_vector_size=size, axis=g.axis(2), on_value=on, off_value=off)
        case 4:
            g.pick() * g.cast(size, dtype=g.float_type.name)
        case _:
            end = g.cast(size, dtype=g.float_type.name)
            g.range_1d(start=g.choice(0.0, -1.5), end=end, step=g.choice(1.0, 0.5, 2.0))


def from_a_shape(g):
    x = g.pick(ANY)
    match g.integer(0, 3):
        case 0:
            g.fill_like(ref_tensor=x, value=g.choice(g.number(), 1))
        case 1:
            g.fill(shape=g.shape(x), value=g.number())
        case 2:
            g.reshape(x, shape=g.reduce_prod(g.shape(x), axes=[0], keep_dims=True))
        case _:
            # How coremltools writes `expand` for flexible shapes.
            wanted = g.constant([g.choice(-1, 3) if size == 1 else -1 for size in x.shape], DType.int32)
            sizes = g.select(cond=g.equal(wanted, y=-1), a=g.shape(x), b=wanted)
            g.tile(x, reps=g.real_div(sizes, y=g.shape(x)))


def between_transposes(g):
    """ONNX Runtime pushes a transpose through the ops that follow it, to cancel it against another."""
    x = g.pick("fi", (2, 3, 4))
    perm = g.shuffled(range(x.rank))
    g.transpose(x, perm=perm)
    for _ in range(g.integer(1, 2)):
        g.choice(*_TRANSPARENT)(g)
    last = g.pool[-1]
    if last.rank > 1:
        g.transpose(last, perm=np.argsort(perm)) if last.rank == x.rank else g.permuted(last)


_TRANSPARENT = [
    *(reshape, change_rank, join, split, tile, slice_by_index, gather, pad, from_a_shape),
    *(elements.arithmetic, elements.reduction, elements.ranking, elements.softmax, elements.selection),
]
MOVES = [
    *[reshape, slice_by_index, made_from_a_size, between_transposes] * 3,
    *[transpose, change_rank, join, gather, gather_of_range] * 2,
    *(split, tile, expanded_operand, slice_by_size, slice_update, roll, scatter, taken_apart),
    *(chosen_by_value, rearrange, pad, from_a_shape),
]
