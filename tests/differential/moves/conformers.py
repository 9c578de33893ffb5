"""Speech encoders that are told how much of their window is sound, with each way to mask the rest."""

import numpy as np

from mil2onnx.mil.types import DType
from tests.differential.draft import RUNS
from tests.differential.moves.products import projected
from tests.differential.moves.transformers import lowest
from tests.differential.reference import require

FRAMES, _HEADS, _WIDTH = 33, 2, 4


def _convolved(g, x, kernel, stride=1, groups=1):
    """Keeps the frames, or every other one, with the padding inside the layer or before it."""
    dilation = g.choice(1, 1, 2) if stride == 1 else 1
    total = (kernel - 1) * dilation
    before = g.choice(total // 2, total // 2, total, 0)
    pads = [before, total - before]
    if g.chance():
        mode = g.usually("constant", "reflect", "replicate")
        x, pads = g.pad(x, pad=pads, mode=mode, constant_val=g.usually(0.0, 1.0)), [0, 0]
    weight, sizes = g.normal(_WIDTH, _WIDTH // groups, kernel), {"strides": [stride], "dilations": [dilation]}
    return g.conv(x, weight=weight / kernel, pad_type="custom", pad=pads, groups=groups, **sizes)


def _flags(g, count, frames):
    """Mostly true for the frames that were heard, as [batch, frames]."""
    places, count = np.arange(frames)[None], g.expand_dims(count, axes=[1])
    usual = g.choice("less", "greater_equal")
    match g.usually(usual, "later", "left", "holes"):
        case "greater_equal":
            return g.logical_not(g.greater_equal(places, y=count))
        case "later":
            return g.less(places - 3, y=count)
        case "left":
            return g.less(frames - 1 - places, y=count)
        case "holes":
            return g.less(places * 7 % frames, y=count)
    return g.less(places, y=count)


def _zeroed(g, x, flags):
    match g.usually(g.choice("select", "fill", "product"), "none", "other", "opposite"):
        case "select":
            return g.select(cond=flags, a=x, b=0.0)
        case "fill":
            return g.select(cond=g.logical_not(flags), a=0.0, b=x)
        case "product":
            return x * g.cast(flags, dtype=x.dtype.name)
        case "other":
            return g.select(cond=flags, a=x, b=g.choice(0.5, g.tanh(x)))
        case "opposite":
            return g.select(cond=flags, a=0.0, b=x)
    return x


def _by_distance(g, query):
    """Scores for each distance, slid into place as NeMo or ESPnet does it."""
    batch, count = query.shape[0], 2 * FRAMES - 1
    scores, before = g.matmul(query, y=g.normal(1, _HEADS, 2, count)), g.usually(1, 0)
    if g.chance():
        scores = g.pad(scores, pad=[before, 1 - before], mode="constant", constant_val=0.0)
    else:
        scores = g.concat(values=[np.zeros((batch, _HEADS, FRAMES, 1)), scores], axis=-1)
    scores = g.slice(g.reshape(scores, shape=[batch, _HEADS, -1, FRAMES]), 2, *g.usually((1, None), (0, -1)))
    start = g.usually(0, 1, FRAMES - 1)
    return g.slice(g.reshape(scores, shape=[batch, _HEADS, FRAMES, count]), 3, start, start + FRAMES)


def _attended(g, x, flags):
    batch, keys = x.shape[0], g.expand_dims(flags, axes=[1, 2])
    parts = (g.reshape(projected(g, x, _WIDTH), shape=[batch, FRAMES, _HEADS, 2]) for _ in range(3))
    query, key, value = (g.swapped(y, 1, 2) for y in parts)
    scores = g.matmul(query, y=key, transpose_y=True)
    if g.chance(0.3):
        weights = g.softmax(scores + g.select(cond=keys, a=0.0, b=g.usually(lowest(g), -3.0)), axis=-1)
    else:
        pairs = g.logical_and(keys, y=g.swapped(keys)) if g.chance() else keys
        scores = scores + _by_distance(g, query) if g.chance(0.8) else scores
        scores = g.select(cond=pairs, a=scores * 0.5, b=g.usually(-1e4, -3.0))
        weights = _zeroed(g, g.softmax(scores, axis=g.usually(-1, -2)), pairs)
    mixed = g.swapped(g.matmul(weights, y=value), 1, 2)
    return projected(g, g.reshape(mixed, shape=[batch, FRAMES, _WIDTH]), _WIDTH)


def _mixed_with_neighbours(g, x, flags):
    gated, gate = g.split(g.swapped(projected(g, x, 2 * _WIDTH)), num_splits=2, axis=1)
    x = _zeroed(g, gated * g.sigmoid(gate), g.expand_dims(flags, axes=[1]))
    if g.chance(0.2):
        x = x - g.reduce_mean(x, axes=[2], keep_dims=True)
    return g.swapped(_convolved(g, g.silu(_convolved(g, x, g.choice(3, 5), groups=_WIDTH)), 1))


def conformer(g):
    """Its results are zero after the sound, so cutting those frames off must lose nothing."""
    batch, stride = g.choice(1, 1, 2), g.choice(1, 2)
    length = FRAMES * stride - g.integer(0, stride - 1)
    counts = [[g.choice(0, 1, length, *g.integers(2, length, 5)) for _ in range(batch)] for _ in range(RUNS)]
    count = (g.feed(counts, DType.int32) + (stride - 1)) // stride
    x = g.swapped(g.relu(_convolved(g, g.input([batch, _WIDTH, length]), 3, stride)))
    flags = _flags(g, count, FRAMES)
    for _ in range(g.choice(1, 2)):
        for part in g.choice([_attended, _mixed_with_neighbours], [_attended], [_mixed_with_neighbours]):
            require(x.shape == (batch, FRAMES, _WIDTH))
            x = g.layer_norm(x + part(g, x, flags), axes=[-1], epsilon=1e-3)
        flags = g.usually(flags, _flags(g, count, FRAMES)) if g.chance(0.2) else flags
    return x, flags


def heard_frames(g):
    g.keep_ops_as_given()
    x, flags = conformer(g)
    # Only these are outputs, as any other would lose its frames after the sound.
    g.pool.clear()
    results = [g.select(cond=g.expand_dims(flags, axes=[2]), a=x, b=0.0)]
    if g.chance(0.3):
        results.append(g.reduce_sum(g.choice(x, results[0]), axes=[1], keep_dims=False))
    g.pool[:] = [g.swapped(results[0]), *results[1:]] if g.chance() else results


MOVES = [heard_frames]
