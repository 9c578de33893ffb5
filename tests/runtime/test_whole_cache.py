"""A decoder that attends over its whole cache, as ANEMLL's chunks do, gets the fused attention."""

import numpy as np
import pytest

from mil2onnx import Mil2OnnxError, Session
from mil2onnx.mil.types import DType
from mil2onnx.runtime import providers
from tests.programs import assert_close
from tests.sketches import Sketch

pytestmark = pytest.mark.skipif(
    not providers.find("cpu").updates_caches_in_place(), reason="needs ONNX Runtime 1.32"
)
GROUPS, REPEATS, ROWS, WIDTH = 2, 3, 24, 8
HEADS, STARTS = GROUPS * REPEATS, (0, 9, 4)


def causal(ahead):
    return np.where(ahead > 0, -np.inf, 0)


def written_out(g, scores, value):
    powers = g.exp(scores - g.reduce_max(scores, axes=[-1], keep_dims=True))
    return g.matmul(powers / g.reduce_sum(powers, axes=[-1], keep_dims=True), y=value)


def heads_in_batch(g, scores, value):
    weights = g.reshape(g.softmax(scores, axis=-1), shape=[HEADS, -1, ROWS])
    mixed = g.matmul(weights, y=g.reshape(value, shape=[HEADS, ROWS, WIDTH]))
    return g.reshape(mixed, shape=[1, HEADS, -1, WIDTH])


def chunk(count, masking=causal, weighing=written_out):
    """One layer, whose keys and values share a state with those of the layers of other chunks."""
    g = Sketch()
    state = g.feed([g.weights(4, GROUPS, ROWS, WIDTH)] * 3, DType.fp32, is_state=True)
    x = g.given(*(g.weights(1, count, 16) * 4 for _ in STARTS))
    start = g.squeeze(g.given(*(np.int32([each]) for each in STARTS)), axes=[0])
    places = (np.arange(each, each + count)[None, None, :, None] for each in STARTS)
    mask = g.given(*(masking(np.arange(ROWS) - each).astype(float) for each in places))
    cosines, sines = (g.given(g.weights(1, 1, count, WIDTH // 2)) for _ in range(2))

    def heads(number):
        return g.swapped(g.reshape(g.dense(x, number * WIDTH), shape=[1, count, number, WIDTH]), 1, 2)

    def rotated(y):
        front, back = g.slice(y, 3, 0, WIDTH // 2), g.slice(y, 3, WIDTH // 2, None)
        return g.concat(values=[front * cosines - back * sines, back * cosines + front * sines], axis=-1)

    query, cache = rotated(heads(HEADS)), g.apply("read_state", input=state)
    for layer, new in (1, rotated(heads(GROUPS))), (3, heads(GROUPS)):
        where = g.region(4, {0: (layer, layer + 1), 2: (start, start + count)})
        cache = g.slice_update(cache, update=new, **where)
    g.apply("write_state", input=state, data=cache)
    layers = (g.reshape(g.slice(cache, 0, at, at + 1), shape=[GROUPS, 1, ROWS, WIDTH]) for at in (1, 3))
    key, value = (
        g.reshape(g.tile(y, reps=[1, REPEATS, 1, 1]), shape=[1, HEADS, ROWS, WIDTH]) for y in layers
    )
    return g, weighing(g, g.matmul(query, y=key, transpose_y=True) * 0.25 + mask, value), cache


def feeds_of(g, run):
    return {feed.variable.name: feed.arrays[run] for feed in g.feeds[1:]}


@pytest.mark.parametrize(
    "masking",
    [causal, lambda ahead: (ahead > 0) * -2.0, lambda ahead: np.where(ahead > 2, -np.inf, ahead / 9)],
    ids=["causal", "shallow", "looking ahead"],
)
@pytest.mark.parametrize(("count", "weighing"), [(1, written_out), (4, heads_in_batch)])
def test_it_follows_any_mask(count, weighing, masking, tmp_path):
    g, mixed, cache = chunk(count, masking, weighing)
    session, state = Session(g.write(tmp_path, mixed), "cpu"), g.feeds[0]
    for run in range(len(STARTS)):
        session.set_state({state.variable.name: state.arrays[run]})
        assert_close(session.run(feeds_of(g, run))[mixed.name], mixed.arrays[run].astype(np.float32), 1e-5)
        assert_close(session.get_state()[state.variable.name], cache.arrays[run].astype(np.float32), 1e-5)
    (engine,) = session._supervisor._engines.values()
    ops = [op for _, nodes in engine.groups for _, op in nodes]
    assert (ops.count("GroupQueryAttention"), ops.count("RotaryEmbedding")) == (1, 2)


@pytest.mark.parametrize("start", [ROWS - 3, ROWS, 2**31 - 1, -1])
def test_a_write_outside_the_cache_fails_and_leaves_it(start, tmp_path):
    g, mixed, _ = chunk(4)
    session = Session(g.write(tmp_path, mixed), "cpu")
    with pytest.raises(Mil2OnnxError, match="the state"):
        session.run(feeds_of(g, 0) | {g.feeds[2].variable.name: np.int32([start])})
    assert not any(array.any() for array in session.get_state().values())
