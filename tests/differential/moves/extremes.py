"""Values far from 1: the tails of curves, scores that outweigh their masks, and tiny or huge scales."""

import math

import numpy as np

from mil2onnx.mil.types import DType
from tests.differential.draft import RUNS, per_run
from tests.differential.moves.elements import activated
from tests.differential.moves.transformers import lowest


def _drawn(g, shape, draw):
    return g.feed([draw([per_run(size)[run] for size in shape]) for run in range(RUNS)], g.float_type)


def _between(g, shape, low, high):
    return _drawn(g, shape, lambda sizes: g.numbers.uniform(low, high, sizes))


def _of_size(g, shape, scale):
    return _drawn(g, shape, lambda sizes: g.normal(*sizes) * scale)


def _by_type(g, in_fp32, in_fp16):
    return g.choice(*(in_fp32 if g.float_type == DType.fp32 else in_fp16))


def _shape(g):
    return [*(g.size() for _ in range(g.integer(0, 2))), g.choice(3, 4, 8, 17)]


def _logits(g):
    """Far below 0. They may come from a layer that a runtime fuses with its activation."""
    low, high = _by_type(g, [(-30, 30), (-25, -12), (-60, -15)], [(-9, 9), (-9, -5), (-16, -8)])
    match g.integer(0, 5):
        case 0:
            return g.linear(
                g.input([g.size(), 4]), weight=g.weight(5, 4), bias=g.numbers.uniform(low, high, 5)
            )
        case 1:
            x, bias = g.input([1, 8, g.size(), 3]), g.numbers.uniform(low, high, 8)
            steps = {"strides": [1, 1], "dilations": [1, 1], "groups": 1, "pad_type": "valid"}
            return g.conv(x, weight=g.weight(8, 8, 1, 1), bias=bias, **steps)
    return _between(g, _shape(g), low, high)


def _small_values(g):
    """The results of a curve where it is close to 0."""
    kind = g.choice("sigmoid", "sigmoid", "sigmoid", "softplus", "exp", "softmax", "tanh", "erf")
    if kind in ("tanh", "erf"):
        return g.abs(g.apply(kind, x=_of_size(g, _shape(g), _by_type(g, [1e-3, 1e-6, 1e-12], [1e-2, 1e-3]))))
    return g.apply(kind, x=_logits(g), axis=-1 if kind == "softmax" else None)


def _carried(g, x):
    match g.integer(0, 9):
        case 0:
            return g.permuted(x)
        case 1:
            return g.reshape(x, shape=[-1])
        case 2:
            return x * g.choice(0.5, 3.0, g.sigmoid(g.tensor(x.shape)))
        case 3:
            return x + _by_type(g, [1e-12, 1e-9], [1e-4])
        case 4:
            return g.apply(g.choice("reduce_sum", "reduce_mean", "reduce_max"), x=x, axes=[0], keep_dims=True)
        case 5:
            return g.concat(values=[x, x * 0.5], axis=0)
        case 6:
            return g.slice(x, -1, 1, None)
        case 7:
            return g.maximum(x, y=_by_type(g, [1e-12], [1e-4]))
    return x


def tail(g):
    """The small values go to an op that magnifies their error, or are an output."""
    x = _small_values(g)
    for _ in range(g.integer(0, 2)):
        x = _carried(g, x)
    match g.integer(0, 8):
        case 0 | 1:
            g.log(x, epsilon=g.choice(0.0, 1e-45, 1e-12))
        case 2:
            g.sqrt(x) if g.chance() else g.apply(
                g.choice("rsqrt", "inverse"), x=x, epsilon=g.choice(0.0, 1e-12)
            )
        case 3:
            x ** g.choice(0.25, -0.5, 2.0)
        case 4:
            x / g.reduce_sum(x, axes=[-1], keep_dims=True) if g.chance() else g.tensor(x.shape) / x
        case 5:
            g.binary(g.choice("greater", "less_equal"), x, _by_type(g, [1e-7, 1e-9, 0.0], [1e-3, 1e-4]))
        case 6:
            g.reduce_argmax(x, axis=-1, keep_dims=g.chance())
        case 7:
            g.topk(x, k=2, axis=-1, ascending=g.chance())


def saturation(g):
    """A kernel that is written with `exp` overflows here."""
    x = _of_size(g, _shape(g), _by_type(g, [30, 100, 1e4, 1e10], [10, 30, 100, 5000]))
    match g.integer(0, 5):
        case 0:
            g.softmax(x, axis=g.axis(x.rank))
        case 1:
            g.reduce_log_sum_exp(x, axes=g.axes(x.rank), keep_dims=g.chance())
        case 2:
            g.apply(g.choice("atan", "erf", "sigmoid", "softplus", "tanh", "round", "floor"), x=x)
        case _:
            activated(g, x)


def scores_against_a_mask(g):
    """One key's score is about as large as the mask is deep, so that it may show through."""
    heads, queries, keys, width = g.choice(1, 2), g.size(0.6), g.choice(4, 9, 32), g.choice(4, 16)
    depth = g.choice(-1e4, -1e4, -3e4, lowest(g), lowest(g))
    score = _by_type(g, [5e3, 9.5e3, 1.2e4, 4e4, 1e6, 1e12], [5e3, 9.5e3, 1.2e4, 4e4])
    loud, visible = g.integer(0, keys - 1), g.integer(1, keys - 1)

    def draw_keys(sizes):
        array = g.normal(*sizes)
        array[..., loud, :] = score / math.sqrt(width)
        return array

    query, value = _between(g, [1, heads, queries, width], 0.9, 1.1), g.input([1, heads, keys, width])
    key = _drawn(g, value.shape, draw_keys)
    sees = np.broadcast_to(np.arange(keys) < visible, (1, 1, 1, keys))
    match g.integer(0, 2):
        case 0:
            mask = g.feed([np.where(sees, 0, depth)] * RUNS, g.float_type)
        case 1:
            mask = g.select(cond=g.feed([sees] * RUNS, DType.bool), a=0.0, b=depth)
        case _:
            mask = (1.0 - g.feed([sees] * RUNS, g.float_type)) * depth
    if g.chance():
        return g.scaled_dot_product_attention(query=query, key=key, value=value, attn_mask=mask)
    scores = g.matmul(query, y=key, transpose_y=True) * (1 / math.sqrt(width))
    scores = (
        scores + mask
        if g.chance(0.7)
        else g.select(cond=g.feed([sees] * RUNS, DType.bool), a=scores, b=depth)
    )
    return g.matmul(g.softmax(scores, axis=-1), y=value)


def _rescaled(g, x, factor):
    return x * factor if g.chance() else x / (1 / factor)


def scaled_product(g):
    """A scale keeps a product in range only from where it stands."""
    size = _by_type(g, [1e20, 1e-20, 1e25, 1e-25], [300, 2e-3])
    rows, inner = g.size(), g.choice(2, 4)
    x = _rescaled(g, _of_size(g, [rows, inner], size), 1 / size)
    match g.integer(0, 3):
        case 0:
            product = g.linear(x, weight=g.normal(3, inner) * size)
        case 1:
            product = g.matmul(_of_size(g, [3, rows], size), y=x)
        case _:
            product = g.matmul(x, y=_of_size(g, [inner, 3], size))
    if g.chance():
        _rescaled(g, product, 1 / size)


def scales_in_a_row(g):
    """The product of the two scales is out of range, or is nearly 1."""
    size = _by_type(g, [1e25, 1e-25], [1e4, 2e-4])
    x = _rescaled(g, _of_size(g, _shape(g), size), 1 / size)
    _rescaled(g, x, g.choice(1 / size, size * 1.01))


def tiny_term(g):
    """It is not 0, though a simplifier might take it for that."""
    tiny = _by_type(g, [1e-8, 1e-12, 1e-20], [1e-4, 1e-6])
    x = g.relu(_of_size(g, _shape(g), g.choice(1, tiny)))
    x = g.choice(lambda: x + tiny, lambda: g.maximum(x, y=tiny), lambda: g.clip(x, alpha=tiny, beta=6.0))()
    g.apply(g.choice("log", "rsqrt"), x=x, epsilon=0.0)


def norm_of_extremes(g):
    """The values are huge, or tiny, or far from 0 and close together."""
    shape = [g.choice(1, 2), g.choice(2, 8), g.choice(4, 16, 50)]
    centre, spread = _by_type(g, [(0, 1e12), (0, 1e-6), (1e3, 1), (100, 0.1)], [(0, 3e3), (0, 1e-3), (50, 1)])
    x, epsilon = _between(g, shape, centre - spread, centre + spread), g.choice(1e-5, 1e-6, 1e-12)
    x = x + _of_size(g, shape, spread) if g.chance(0.3) else x
    match g.integer(0, 4):
        case 0:
            g.instance_norm(x, epsilon=epsilon)
        case 1:
            g.l2_norm(x, epsilon=epsilon)
        case 2:
            x = x - g.reduce_mean(x, axes=[-1], keep_dims=True) if g.chance() else x
            x / g.sqrt(g.reduce_mean(x**2.0, axes=[-1], keep_dims=True) + epsilon)
        case _:
            g.layer_norm(x, axes=[-1], epsilon=epsilon, gamma=g.maybe(g.normal(shape[-1])))


def no_copies(g):
    x = g.input([g.size(), g.size()])
    g.concat(values=[x, g.tile(g.abs(x), reps=g.vector([g.between(0, 1), 1]))], axis=0)


MOVES = [
    *[tail] * 6,
    *[saturation, scores_against_a_mask, norm_of_extremes] * 3,
    *(scaled_product, scaled_product, scales_in_a_row, tiny_term, no_copies),
]
