"""Norms, attention, masks, rotary embeddings and embedding tables."""

import math

import numpy as np

from mil2onnx.mil.types import DType
from tests.differential.draft import is_fixed, per_run
from tests.differential.moves.products import projected
from tests.differential.reference import require


def _norm_input(g):
    x = g.pick(ranks=(1, 2, 3, 3, 3, 4), fixed=g.usually([-1], []))
    if g.chance(0.4):  # A residual sum, perhaps with a bias.
        x = x + g.parameter(x, x.shape[-1:]) if g.chance(0.4) else x
        x = x + (g.tensor(x.shape) if g.chance(0.7) else g.partner(x))
    return x


def _scaled_and_shifted(g, x):
    for kind in g.usually(g.choice(["mul", "add"], ["mul", "add"], ["mul"], []), ["add"], ["add", "mul"]):
        x = g.binary(kind, *g.shuffled([x, g.parameter(x, x.shape[-1:])]))
    return x


def _layer_normalized(g, x, axes):
    shape = [x.shape[axis] for axis in axes]
    affine = {name: g.maybe(g.normal(*shape)) for name in ("gamma", "beta") if is_fixed(*shape)}
    return g.layer_norm(x, axes=axes, epsilon=g.choice(1e-5, 1e-5, 1e-3, 0.1), **affine)


def layer_norm(g):
    x = _norm_input(g)
    x = _layer_normalized(g, x, [-1] if g.chance(0.7) else g.axes(x.rank))
    if g.chance():
        _scaled_and_shifted(g, x)


def _mean(g, x, axes):
    where = {"axes": g.usually(axes, [0], [-1]) if g.chance() else axes, "keep_dims": g.usually(True, False)}
    sizes = [x.shape[axis] for axis in axes if -x.rank <= axis < x.rank]
    if g.chance(0.15) and is_fixed(*sizes):
        return g.reduce_sum(x, **where) / float(g.usually(math.prod(sizes), 3))
    return g.reduce_mean(x, **where)


def written_out_norm(g):
    x = _norm_input(g)
    axes = g.choice([-1], [x.rank - 1]) if g.chance(0.7) else g.axes(x.rank)
    dtype = x.dtype
    x = g.cast(x, dtype="fp32") if g.chance(0.25) else x
    centred = x
    if g.chance():
        centred = g.binary("sub", *g.usually((x, _mean(g, x, axes)), (_mean(g, x, axes), x)))
    if g.chance(0.2):
        squares = g.square(centred) if g.chance() else centred * g.usually(centred, x)
    else:
        squares = centred ** (2.0 if g.chance(0.8) else g.choice(4.0, 4.0, 0.0))
    epsilon = g.usually(g.choice(1e-5, 1e-6, 0.01), 1.0, g.positive(g.tensor([], x.dtype, constant=0.5)))
    variance = _mean(g, squares, axes)
    numerator = g.usually(centred, x, g.tensor(x.shape, x.dtype))
    match g.integer(0, 7):
        case 0:
            x = numerator * g.rsqrt(variance + epsilon, epsilon=g.choice(0.0, 1e-12, 0.1))
        case 1:
            x = numerator * (variance + epsilon) ** g.usually(-0.5, 0.5, -1.0)
        case _:
            root = g.sqrt(variance + epsilon) if g.chance(0.92) else g.sqrt(variance) + epsilon
            x = g.binary("real_div", *g.usually((numerator, root), (root, numerator)))
    _scaled_and_shifted(g, x if x.dtype == dtype else g.cast(x, dtype=dtype.name))


def visible(g, shape):
    """Flags with a true one in each row."""
    arrays = [g.numbers.random(sizes) < 0.6 for sizes in np.array(list(map(per_run, shape))).T]
    for array in arrays:
        array[..., g.choice(0, -1)] = True
    return (
        g.constant(arrays[0], DType.bool)
        if is_fixed(*shape) and g.chance(0.3)
        else g.feed(arrays, DType.bool)
    )


def _causal(g, query, key):
    rows, columns = (g.range_1d(start=0, end=g.size_of(x, -2), step=1) for x in (query, key))
    return g.greater_equal(g.expand_dims(rows, axes=[1]), y=columns)


def _flags(g, query, key):
    """Which keys each query sees."""
    if g.chance(0.2):
        return _causal(g, query, key)
    lead = [g.choice(size, 1) for size in query.shape[:-2]]
    rows, columns = (g.choice(x.shape[-2], g.stretched(x.shape[-2])) for x in (query, key))
    shape = [*lead, g.choice(rows, 1), g.usually(key.shape[-2], columns)][g.choice(0, 0, len(lead)) :]
    return visible(g, g.usually(shape, g.broadcastable(shape) or shape))


def _copied_for_each_query(g, mask, query):
    if mask.rank < 2 or mask.shape[-2] != 1 or g.chance(0.3):
        return mask
    rows = g.stretched(query.shape[-2])
    copies = g.size_of(query, -2) if g.chance(0.4) else rows if is_fixed(rows) else g.at_run_time(rows)
    return g.tile(mask, reps=g.vector([*[1] * (mask.rank - 2), copies, 1]))


def lowest(g):
    return g.choice(-1e4, -math.inf, float(np.finfo(g.float_type.numpy).min))


def _additive_mask(g, query, key):
    if g.chance(0.3):  # A bias, as for relative positions.
        bias = g.tensor(g.broadcastable([*query.shape[:-1], key.shape[-2]]))
        return _copied_for_each_query(g, bias, query)
    flags, depth = _flags(g, query, key), lowest(g)
    flags = _copied_for_each_query(g, flags, query)
    if g.chance(0.4):
        return g.select(cond=flags, a=0.0, b=depth)
    mask = (1.0 - g.cast(flags, dtype=g.float_type.name)) * depth
    match g.integer(0, 7):
        case 0:
            g.shape(mask)
        case 1:
            return g.maximum(mask, y=lowest(g))
        case 2:
            return g.select(cond=_flags(g, query, key), a=mask, b=depth)
    return mask


def _attended(g, query, key, value):
    if query.rank > 2 and g.chance(0.35):
        mask = g.choice(None, _flags, _additive_mask)
        mask = mask and mask(g, query, key)
        return g.scaled_dot_product_attention(query=query, key=key, value=value, attn_mask=mask)
    scale = g.usually(1 / math.sqrt(per_run(query.shape[-1])[0]), -0.5, 1.0, 0.0)
    scaled = g.choice("query", "key", "scores", "scores")
    left, right = query * scale if scaled == "query" else query, key * scale if scaled == "key" else key
    scores = g.matmul(left, y=right, transpose_y=True) if g.chance() else g.matmul(left, y=g.swapped(right))
    if scaled == "scores":
        scores = scores / (1 / scale) if scale and g.chance() else scores * scale
    match g.integer(0, 5):
        case 0:
            scores = g.select(cond=_flags(g, query, key), a=scores, b=lowest(g))
        case 1 | 2 | 3:
            scores = scores + _additive_mask(g, query, key)
    return weighed(g, scores, value, axis=g.usually(-1, -2, scores.rank - 1))


def _softmax(g, x, axis):
    """As one op, or written out."""
    if g.chance(0.75):
        return g.softmax(x, axis=axis)
    powers = g.exp(x - g.reduce_max(x, axes=g.usually([axis], [-2], [-2, -1]), keep_dims=True))
    return powers / g.reduce_sum(
        g.usually(powers, g.sqrt(powers)), axes=[g.usually(axis, -2)], keep_dims=True
    )


def weighed(g, scores, value, axis):
    """The values by the scores' softmax, now and then with the batch and the heads on one axis."""
    if scores.rank != 4 or scores.shape[:2] != value.shape[:2] or g.chance(0.75):
        return g.matmul(_softmax(g, scores, axis), y=value)

    def in_batch(x):
        x = g.usually(x, g.swapped(x, 0, 1))
        return g.reshape(x, shape=g.vector([-1, g.size_of(x, 2), g.size_of(x, 3)]))

    weights = in_batch(_softmax(g, scores, axis)) if g.chance() else _softmax(g, in_batch(scores), -1)
    sizes = [g.size_of(scores, each) for each in range(3)]
    return g.reshape(g.matmul(weights, y=in_batch(value)), shape=g.vector([*sizes, -1]))


def repeated_heads(g, x, count):
    """Grouped-query attention's copies of each head. The near miss repeats the whole set."""
    axis = g.usually(2, 1)
    copies = g.tile(g.expand_dims(x, axes=[axis]), reps=[count if i == axis else 1 for i in range(5)])
    shape = [g.size_of(x, 0), x.shape[1] * count, g.size_of(x, 2), x.shape[3]]
    return g.reshape(copies, shape=g.vector(shape))


def _heads(g):
    return g.input([g.size(), g.choice(1, 2, 2, 4), g.size(0.9), g.choice(2, 4, 8)])


def attention(g):
    query = g.pick(ranks=(2, 3, 4)) if g.chance(0.4) else _heads(g)
    *lead, length, width = query.shape
    keys = g.choice(length, g.size(0.7))
    is_grouped = query.rank == 4 and is_fixed(lead[1], width) and lead[1] % 2 == 0 and g.chance(0.6)
    if is_grouped:
        lead[1] //= 2
    elif g.chance(0.15):
        lead = g.broadcastable(lead)
    key, value = (g.tensor([*lead, keys, size], constant=0.1) for size in (width, g.usually(width, 3)))
    if is_grouped:
        key, value = repeated_heads(g, key, 2), repeated_heads(g, value, 2)
    _attended(g, query, key, value)


def _pooled(g, x):
    """Reads only some of the tokens."""
    batch, length, _ = x.shape
    flags = visible(g, [g.usually(batch, 1), g.usually(length, 1), 1])
    match g.integer(0, 4):
        case 0:
            x * g.cast(flags, dtype=g.float_type.name)
        case 1:
            g.select(cond=flags, a=x, b=g.number()) if g.chance() else g.select(cond=flags, a=0.0, b=x)
        case 2:
            g.matmul(g.cast(visible(g, [batch, 1, length]), dtype=g.float_type.name), y=x)
        case 3:
            g.gather(x, indices=g.indices(g.choice([], [2]), length), axis=1)
        case _:
            g.slice(x, 1, *g.choice((0, 1), (-1, None)))


def encoder_layer(g):
    """As BERT has it."""
    heads, width = g.choice(1, 2), g.choice(2, 4)
    x = g.tensor([g.size(), g.size(0.8), heads * width], constant=0)
    x = _layer_normalized(g, x, [-1])
    lead = [g.size_of(x, 0), g.size_of(x, 1)]
    if g.chance():
        lead[g.choice(0, 1)] = -1
    parts = [
        g.reshape(projected(g, x, heads * width), shape=g.vector([*lead, heads, width])) for _ in range(3)
    ]
    mixed = g.swapped(_attended(g, *(g.swapped(part, 1, 2) for part in parts)), 1, 2)
    mixed = g.reshape(mixed, shape=g.vector([*lead, heads * width]))
    encoded = _layer_normalized(g, x + projected(g, mixed, heads * width), [-1])
    if g.chance(0.6) and encoded.rank == 3:
        _pooled(g, encoded)


def embeddings(g):
    batch, length, width = g.size(), g.size(0.8), g.fixed_size()
    tokens = g.indices([batch, length], 9)
    x = g.gather(g.weight(9, width), indices=tokens, axis=0)
    match g.integer(0, 2):
        case 0:
            positions = g.range_1d(start=0, end=g.size_of(tokens, 1), step=1) + g.usually(0, 1)
            x = x + g.gather(g.weight(10, width), indices=g.expand_dims(positions, axes=[0]), axis=0)
        case 1:
            positions = g.indices([g.choice(1, batch), g.usually(length, 1)], 8)
            x = x + g.gather(g.weight(8, width), indices=positions, axis=0)
        case _:
            x = x + g.slice(g.constant(g.normal(1, 8, width), g.float_type), 1, 0, g.size_of(tokens, 1))
    if g.chance():
        x = x + g.gather(g.weight(2, width), indices=g.indices([g.usually(batch, 1), length], 2), axis=0)
    _layer_normalized(g, x, [-1])


def _rotary_tables(g, x):
    length, width = x.shape[2:]
    angles = g.normal(12, width // 2)
    angles = g.usually(np.tile(angles, 2), angles.repeat(2, 1))
    tables = [g.constant(function(angles), g.float_type) for function in (np.cos, np.sin)]
    if g.chance(0.35):
        start = g.between(0, 3)
        end = start + g.size_of(x, 2)
        rows = [g.slice(table, 0, start, end) for table in tables]
    else:
        count = g.choice(length, 1, g.stretched(length), g.stretched(length))
        positions = g.indices([*g.choice([], [1]), count], 12)
        rows = [g.gather(table, indices=positions, axis=0) for table in tables]
    axes = g.choice(None, [0], g.usually([0], [-2]))
    return [g.expand_dims(each, axes=axes) if axes else each for each in rows]


def rotary_embedding(g):
    x = g.pick(ranks=[4], fixed=[-1]) if g.chance(0.3) else _heads(g)
    half = x.shape[-1] // 2
    require(x.shape[-1] % 2 == 0)
    if g.chance():
        front, back = g.split(x, num_splits=2, axis=-1)
    else:
        front, back = g.slice(x, -1, g.choice(0, None), half), g.slice(x, -1, g.choice(half, -half), None)
    front, back = g.usually((front, back), (back, front), (front, front))
    turned = g.concat(values=[back * g.usually(-1.0, 1.0), front], axis=-1, interleave=g.usually(False, True))
    cosines, sines = _rotary_tables(g, x)
    x * cosines + turned * sines


MOVES = [*[written_out_norm, attention] * 4, *[layer_norm, rotary_embedding] * 2, encoder_layer, embeddings]
