"""Encoders that are long enough for their padding to be skipped, with each way to mask and to pool."""

import numpy as np

from mil2onnx.mil.types import DType
from tests.differential.draft import RUNS, is_fixed, per_run
from tests.differential.moves.products import projected
from tests.differential.moves.transformers import lowest
from tests.differential.reference import require

_HEADS, _WIDTH = 2, 4


def _text_flags(g, batch, length):
    """Mostly a text and then its padding."""
    arrays = []
    for run in range(RUNS):
        places = np.arange(per_run(length)[run])
        flags = places < g.numbers.integers(1, len(places) + 1, (batch, 1))
        arrays.append(g.choice(flags, flags, flags[:, ::-1], flags | (places % 5 == 1)))
    return arrays


def _embedded(g, flags):
    """Padding mostly has one id, and often no position of its own."""
    has_own_id = [x | (g.numbers.random(x.shape) < g.choice(0, 0, 0.1)) for x in flags]
    ids = g.feed([np.where(x, g.numbers.integers(0, 9, x.shape), 1) for x in has_own_id], DType.int32)
    x = g.gather(g.weight(9, _WIDTH), indices=ids, axis=0)
    if is_fixed(ids.shape[1]) and g.chance(0.6):
        x = x + np.broadcast_to(g.normal(g.choice(1, ids.shape[1]), _WIDTH), x.shape[1:])
    return g.layer_norm(x, axes=[-1], epsilon=1e-3)


def _key_flags(g, flags):
    """Which keys each query sees: all of the text, or those before it or near it."""
    reach = g.choice(None, None, None, (-99, 0), (-2, 2))
    if reach is None:
        return g.feed([x[:, None, None] for x in flags], DType.bool)
    ahead = [np.arange(x.shape[1]) - np.arange(x.shape[1])[:, None] for x in flags]
    near = [(reach[0] <= steps) & (steps <= reach[1]) for steps in ahead]
    if len({x.shape for x in near}) == 1 and g.chance():
        return g.constant(near[0], DType.bool)
    pairs = zip(flags, near, ahead)
    return g.feed([x[:, None, None] & band | (steps == 0) for x, band, steps in pairs], DType.bool)


def _quantised(g, x, scale):
    grid = {"scale": scale, "zero_point": np.array(g.choice(0, 0, 3), "int8")}
    return g.dequantize(input=g.quantize(input=x, output_dtype="int8", **grid), **grid)


def _masked(g, scores, flags):
    depth = g.usually(lowest(g), -3.0, -120.0)
    match g.integer(0, 4):
        case 0:
            return g.select(cond=flags, a=scores, b=depth)
        case 1 if is_fixed(*scores.shape):
            fill = np.full(scores.shape, depth)
            fill[..., -1] = g.usually(depth, 0)
            return g.select(cond=g.logical_not(flags), a=fill, b=scores)
        case 2:
            mask = _quantised(g, g.select(cond=flags, a=0.0, b=-1e3), 4.0)
            return _quantised(g, _quantised(g, scores, 0.125) + mask, g.choice(2.0, 2.0, 0.25))
        case 3:
            return (g.tanh(scores) + g.select(cond=flags, a=0.0, b=-1e3)) * g.usually(2.0, -2.0, 0.01)
    return scores + g.select(cond=flags, a=0.0, b=depth)


def _layer(g, x, flags):
    require(x.rank == 3)
    batch = x.shape[0]
    if g.chance():
        parts = [projected(g, x, _WIDTH) for _ in range(3)]
    else:
        parts = g.split(projected(g, x, 3 * _WIDTH), num_splits=3, axis=-1)
    query, key, value = (g.swapped(g.reshape(y, shape=[batch, -1, _HEADS, 2]), 1, 2) for y in parts)
    if g.chance(0.2):
        query = g.concat(values=[g.slice(query, -1, 1, 2), g.slice(query, -1, 0, 1)], axis=-1)
    scores = _masked(g, g.matmul(query, y=key, transpose_y=True) * 0.5, flags)
    mixed = g.matmul(g.softmax(scores, axis=g.usually(-1, -2)), y=value)
    x = x + projected(g, g.reshape(g.swapped(mixed, 1, 2), shape=[batch, -1, _WIDTH]), _WIDTH)
    if g.chance(0.3):
        x = x - g.reduce_mean(x, axes=[g.usually(2, 1)], keep_dims=True)
    return g.layer_norm(x, axes=[-1], epsilon=1e-3)


def _pooled(g, x, flags):
    chosen = g.feed([each[..., None] for each in g.usually(flags, [~each for each in flags])], DType.bool)
    match g.integer(0, 6):
        case 0:
            weights = g.tile(g.cast(chosen, dtype=g.float_type.name), reps=[1, 1, g.choice(1, _WIDTH)])
            over = {"axes": g.usually([1], [2], [0, 1]), "keep_dims": g.chance()}
            g.reduce_sum(x * weights, **over) / (g.reduce_sum(weights, **over) + 1.0)
        case 1:
            g.reduce_max(g.select(cond=chosen, a=x, b=-9.0), axes=[1], keep_dims=False)
        case 2:
            g.gather(x, indices=g.indices(g.choice([], [2], [1, 2]), x.shape[1]), axis=1)
        case 3:
            g.slice(projected(g, x, 3), 1, 0, g.between(1, 20, run_time=0.8))
        case 4:
            g.slice(g.swapped(x), 2, *g.choice((0, 1), (-1, None), (1, 5)))
        case 5:
            g.slice_by_index(x, **g.region(3, {1: (0, 1), 2: g.choice((1, 3), (None, None))}))
        case _:
            projected(g, x, 3)


def padded_encoder(g):
    length = (9, 33, 20) if g.is_flexible and g.chance(0.4) else 33
    flags = _text_flags(g, g.choice(1, 1, 2), length)
    x, key_flags = _embedded(g, flags), _key_flags(g, flags)
    for _ in range(g.choice(1, 2)):
        x = _layer(g, x, key_flags)
        if g.chance(0.15):
            key_flags = _key_flags(g, _text_flags(g, len(flags[0]), length))
    for _ in range(g.choice(0, 1, 1, 1, 2, 3)):
        _pooled(g, x, flags)


MOVES = [padded_encoder]
