"""Transformers on [batch, channels, 1, tokens], as they are written for the Neural Engine."""

import numpy as np

from tests.differential.draft import is_fixed
from tests.differential.moves.transformers import lowest, visible
from tests.differential.reference import require

_EINSUM = "nchw,nwhu->nchu"


def _dense(g, x, width):
    require(x.rank == 4 and is_fixed(x.shape[1], width))
    plain = {"strides": [1, g.usually(1, 2)], "dilations": [1, 1], "groups": 1, "pad_type": "valid"}
    return g.conv(x, weight=g.weight(width, x.shape[1], 1, 1), bias=g.maybe(g.normal(width)), **plain)


def _mirrored_norm(g, x):
    width = x.shape[1]
    both = g.concat(values=[(x := g.swapped(x, 1, 3)), x * g.usually(-1.0, 1.0)], axis=g.usually(-1, 1))
    affine = {"gamma": g.maybe(g.normal(2 * width)), "beta": g.usually(None, g.normal(2 * width))}
    normalized = g.layer_norm(both, axes=[-1], epsilon=1e-3, **affine)
    return g.swapped(g.slice(normalized, -1, *g.usually((0, width), (width, None), (1, width + 1))), 1, 3)


def _norm(g, x):
    require(x.rank == 4 and is_fixed(x.shape[1]))
    width, over = x.shape[1], {"axes": g.usually([1], [3], [1, 3]), "keep_dims": True}
    match g.integer(0, 3):
        case 0:
            mean, variance = g.choice(0, 0, 1) * g.normal(width), 1 + g.normal(width) ** 2
            x = g.layer_norm(x, axes=over["axes"], epsilon=1e-3)
            return g.batch_norm(x, mean=mean, variance=variance, gamma=g.normal(width), epsilon=1e-3)
        case 1:
            return _mirrored_norm(g, x)
    centred = x - g.reduce_mean(x, **over) if g.chance(0.7) else x
    x = centred * g.rsqrt(g.reduce_mean(centred * centred, **over) + 1e-3, epsilon=0.0)
    for kind in g.shuffled(["add", "mul"]):
        x = g.binary(kind, x, g.parameter(x, g.choice([1, width, 1, 1], [width, 1, 1])))
    return x


def _parts(g, x, count, axis):
    size = x.shape[axis] // count
    if g.chance() and count > 1:
        parts = g.split(x, num_splits=count, axis=axis)
    else:
        parts = [g.slice(x, axis, i * size, (i + 1) * size) for i in range(count)]
    return g.usually(parts, parts[::-1], parts[:1] * count)


def _mask(g, shape):
    if g.chance(0.3):
        return g.maybe(g.tensor(shape))
    return g.select(cond=visible(g, shape), a=0.0, b=g.usually(-1e4, lowest(g)))


def _head_by_head(g, query, key, value, heads):
    batch, _, _, queries = query.shape
    mask = _mask(g, [g.choice(batch, 1), g.choice(queries, 1, 1), 1, key.shape[3]])
    mask = mask and g.swapped(mask, 1, 3)
    chunks = 2 if queries in (2, 4, 6, 8) and g.chance() else 1
    masks = _parts(g, mask, chunks, 3) if mask and mask.shape[3] != 1 and chunks > 1 else [mask] * chunks

    def head(q, k, v, mask):
        scores = g.einsum(values=[k, q], equation=_EINSUM) * g.usually(0.5, 0.25)
        weights = g.softmax(scores + mask if mask else scores, axis=g.usually(1, 3))
        return g.einsum(values=[v, weights], equation=_EINSUM)

    mixed = []
    for q, k, v in zip(_parts(g, query, heads, 1), _parts(g, g.swapped(key, 1, 3), heads, 3), value):
        parts = [head(each, k, v, m) for each, m in zip(_parts(g, q, 2, 3) if chunks > 1 else [q], masks)]
        mixed.append(g.concat(values=parts, axis=3) if chunks > 1 else parts[0])
    return g.concat(values=mixed, axis=1)


def _all_heads(g, query, key, value, heads):
    require(query.rank == key.rank == value.rank == 4)
    batch, width = g.size_of(query, 0), query.shape[1]
    order = g.usually([heads, width // heads], [width // heads, heads])
    q, k, v = (g.reshape(x, shape=g.vector([batch, *order, -1])) for x in (query, key, value))
    scores = g.matmul(q * 0.5, y=k, transpose_x=True)
    mask = _mask(g, [query.shape[0], 1, 1, key.shape[3]])
    weights = g.softmax(scores + mask if mask else scores, axis=g.usually(3, 2))
    if g.chance(0.2):  # As for timestamps.
        g.reduce_mean(weights, axes=[1], keep_dims=False)
    return g.reshape(g.matmul(v, y=weights, transpose_y=True), shape=g.vector([batch, width, 1, -1]))


def _attention(g, x, frames, heads):
    query, key, value = (_dense(g, each, x.shape[1]) for each in (x, frames, frames))
    if g.chance():
        mixed = _head_by_head(g, query, key, _parts(g, value, heads, 1), heads)
    else:
        mixed = _all_heads(g, query, key, value, heads)
    return _dense(g, mixed, x.shape[1])


def neural_engine_layer(g):
    batch, heads, length = g.choice(1, 1, g.size()), g.choice(1, 2, 2, 3), g.size(0.5)
    width = heads * g.choice(2, 4)
    if g.chance():
        x = g.input([batch, width, 1, length])
    else:
        x = g.expand_dims(g.swapped(g.input([batch, length, width])), axes=[2])
    normalized = _norm(g, x)
    x = _norm(g, x + _attention(g, normalized, normalized, heads))
    gate, linear = g.split(_dense(g, x, 2 * width), num_splits=2, axis=1)
    x = x + _dense(g, g.concat(values=[g.silu(gate) * linear, gate], axis=1), width)
    if g.chance(0.3):
        _dense(g, g.slice(x, 3, *g.choice((0, 1), (-1, None))), 2)


def cross_attention(g):
    """From a token or two to many frames."""
    batch, heads = g.choice(1, 1, 2), g.choice(1, 2)
    x, frames = (g.input([batch, heads * 8, 1, length]) for length in (g.choice(1, 1, 2), 130))
    if g.chance(0.2):
        frames = g.constant(np.asarray(frames.arrays[0]), g.float_type)
    x + _attention(g, _norm(g, x), frames, heads)


def cache_as_input(g):
    """The new key and value are blended into every place of their caches."""
    batch, heads, places = g.choice(1, 1, 2), g.choice(1, 2), 130
    x = g.input([batch, heads * 4, 1, 1])
    chosen = g.tensor(g.usually([g.choice(batch, 1), 1, 1, places], [1, heads * 4, 1, 1], [places]))
    key, value = (
        g.input([batch, heads * 4, 1, places]) * (1.0 - chosen) + _dense(g, x, heads * 4) * chosen
        for _ in range(2)
    )
    _all_heads(g, _dense(g, x, heads * 4), key, value, heads)


MOVES = [*[neural_engine_layer] * 3, cross_attention, cache_as_input]
