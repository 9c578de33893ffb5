"""Padding is skipped however a mask is spelt, and only where the result cannot tell."""

import numpy as np
import pytest

from mil2onnx.mil.types import DType
from tests.sketches import Sketch, encoder_layer, rows_computed

LENGTH, WIDTH, COUNT = 40, 8, 7
PLACES = np.arange(LENGTH)
CAUSAL = PLACES[:, None] >= PLACES


def quantised(g, x, scale):
    grid = {"scale": scale, "zero_point": np.array(0, "int8")}
    return g.dequantize(input=g.quantize(input=x, output_dtype="int8", **grid), **grid)


def added(g, scores, flags):
    return scores + g.select(cond=flags, a=0.0, b=-1e4)


def encoded(masked=added, has_positions=True, padding=PLACES * 0):
    """The first run has COUNT tokens, the second has holes, and the third is full."""
    g = Sketch()
    texts = [PLACES < COUNT, PLACES % 3 != 1, PLACES >= 0]
    ids = g.given(*(np.where(text, PLACES % 8 + 1, padding)[None].astype(np.int32) for text in texts))
    flags = g.given(*(text.reshape(1, 1, 1, -1) for text in texts))
    x = g.gather(g.constant(g.weights(9, WIDTH), DType.fp32), indices=ids, axis=0)
    x = x + np.broadcast_to(g.weights(LENGTH if has_positions else 1, WIDTH), (LENGTH, WIDTH))
    x = g.layer_norm(x, axes=[-1], epsilon=1e-5)
    for _ in range(2):
        x = encoder_layer(g, x, lambda scores: masked(g, scores, flags))
    return g, x, flags


def rows(g, *outputs):
    return rows_computed(g.checked(*outputs), **{feed.variable.name: feed.arrays[0] for feed in g.feeds})


def filled(value):
    return lambda g, scores, flags: g.select(cond=flags, a=scores, b=np.full(scores.shape, value))


def with_quantised_scores(scale):
    def masked(g, scores, flags):
        return quantised(g, quantised(g, scores, 0.125) + g.select(cond=flags, a=0.0, b=-1e3), scale)

    return masked


@pytest.mark.parametrize(
    ("masked", "count"),
    [
        (filled(-np.inf), COUNT),
        (filled(-1e4), COUNT),
        (filled(-5.0), LENGTH),
        (with_quantised_scores(2.0), COUNT),
        (with_quantised_scores(0.25), LENGTH),  # The mask is clipped to -32.
        (lambda g, scores, flags: added(g, g.tanh(scores) * 9.0, flags), COUNT),
        (lambda g, scores, flags: added(g, scores, flags) * 1e-3, LENGTH),
    ],
)
def test_spellings_of_a_mask(masked, count):
    g, x, _ = encoded(masked)
    assert rows(g, g.slice(x, 1, 0, 1)) == [count, count, 1]


@pytest.mark.parametrize(("visible", "count"), [(CAUSAL, 6), (abs(PLACES[:, None] - PLACES) < 3, LENGTH)])
def test_tokens_that_no_read_token_sees(visible, count):
    g, x, _ = encoded(lambda g, scores, _: scores + np.where(visible, 0, -np.inf))
    assert rows(g, g.gather(x, indices=g.given(np.array([5], np.int32)), axis=1)) == [count, count, 1]


def test_several_poolings():
    g, x, flags = encoded()
    last = g.slice(x, 1, -1, None)
    weights = g.cast(g.reshape(flags, shape=[1, LENGTH, 1]), dtype="fp32")
    total = g.reduce_sum(g.dense(x, 3) * weights, axes=[1], keep_dims=False)
    assert rows(g, last, total) == [COUNT + 1] * 3


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, COUNT + 1),
        ({"padding": (PLACES > 36) * 2}, COUNT + 4),
        ({"has_positions": True}, LENGTH),
        ({"masked": filled(-5.0)}, LENGTH),
    ],
)
def test_alike_padding_is_computed_once(changes, count):
    g, x, _ = encoded(**{"has_positions": False} | changes)
    assert rows(g, g.dense(x, 3)) == [count] * 3


def test_a_reshape_does_not_keep_flexible_scores_alive():
    """Its -1 stands for a size that the scores have only once the mask is added."""
    g, sizes = Sketch(), (1, 2, 5)
    x = g.given(*(g.weights(1, 2, n, 4) for n in sizes))
    mask = g.given(*(g.weights(1, 1, n, n) for n in sizes))
    weights = g.softmax(g.matmul(x, y=x, transpose_y=True) + mask, axis=-1)
    y = g.reshape(g.swapped(g.matmul(weights, y=x), 1, 2), shape=g.vector([1, g.size_of(x, 2), -1]))
    assert g.checked(y, target="cuda").ops()["MultiHeadAttention"] == 1
