"""With `length="any"`, a speech encoder gives the model's own values, for the frames that were heard."""

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError
from tests.examples import working_provider
from tests.programs import assert_close
from tests.sketches import Sketch, rows_computed

FRAMES = WIDTH = 32  # Equal, so that no size gives the frames' axis away.
LENGTH, HEADS = 2 * FRAMES, 2
COUNTS = (1, 21, LENGTH)


def convolved(g, x, kernel, stride=1):
    sizes = {"strides": [stride], "dilations": [1], "pad": [kernel // 2] * 2}
    return g.conv(x, weight=g.weights(WIDTH, 1, kernel), pad_type="custom", groups=WIDTH, **sizes)


def as_nemo(g, scores, query, heard):
    by_distance = g.matmul(query, y=g.weights(1, HEADS, WIDTH // HEADS, 2 * FRAMES - 1))
    slid = g.reshape(
        g.pad(by_distance, pad=[1, 0], mode="constant", constant_val=0.0), shape=[1, HEADS, -1, FRAMES]
    )
    slid = g.slice(g.reshape(g.slice(slid, 2, 1, None), shape=[1, HEADS, FRAMES, -1]), 3, 0, FRAMES)
    hidden = g.logical_not(g.logical_and(heard, y=g.swapped(heard)))
    return g.select(cond=hidden, a=0.0, b=g.softmax(g.select(cond=hidden, a=-1e4, b=scores + slid), axis=-1))


def added_mask(g, scores, query, heard):
    return g.softmax(scores + g.select(cond=heard, a=0.0, b=-np.inf), axis=-1)


def unmasked(g, scores, query, heard):
    return g.softmax(scores, axis=-1)


def encoder(weighing=as_nemo, is_left_padded=False):
    """Gives the sketch, the frames as [1, width, frames], and a pooled vector."""
    g, places = Sketch(), np.arange(FRAMES)[None]
    sound = g.given(*(g.weights(1, WIDTH, LENGTH) * (np.arange(LENGTH) < count) for count in COUNTS))
    count = (g.given(*(np.array([count], np.int32) for count in COUNTS)) + 1) // 2
    heard = g.less(places[:, ::-1] if is_left_padded else places, y=g.expand_dims(count, axes=[1]))
    x = g.swapped(convolved(g, sound, 3, stride=2))
    for _ in range(2):
        parts = (g.reshape(g.dense(x, WIDTH), shape=[1, FRAMES, HEADS, -1]) for _ in range(3))
        query, key, value = (g.swapped(y, 1, 2) for y in parts)
        scores = g.matmul(query, y=key, transpose_y=True)
        weights = weighing(g, scores, query, g.expand_dims(heard, axes=[1, 2]))
        x = x + g.reshape(g.swapped(g.matmul(weights, y=value), 1, 2), shape=[1, FRAMES, WIDTH])
        gated = g.select(cond=g.expand_dims(heard, axes=[1]), a=g.swapped(g.dense(x, WIDTH)), b=0.0)
        x = g.layer_norm(x + g.swapped(convolved(g, gated, 5)), axes=[-1], epsilon=1e-5)
    weighted = x * g.cast(g.expand_dims(heard, axes=[2]), dtype="fp32")
    return g, g.swapped(x), g.reduce_sum(weighted, axes=[1], keep_dims=False)


def feeds_of(g, run, length=LENGTH):
    sound, count = g.feeds
    return {sound.variable.name: sound.arrays[run][..., :length], count.variable.name: count.arrays[run]}


@pytest.mark.parametrize(
    ("weighing", "target"),
    [(as_nemo, "cpu"), (as_nemo, "portable"), (as_nemo, "webgpu"), (added_mask, "cpu")],
)
def test_a_short_sound_costs_less(weighing, target):
    g, frames, pooled = encoder(weighing)
    converted = g.converted(frames, pooled, length="any", target=target)
    for run, count in enumerate(COUNTS):
        for length in (count, LENGTH):
            got_frames, got_pooled = converted.run(**feeds_of(g, run, length))
            assert_close(got_frames, frames.arrays[run][..., : (count + 1) // 2].astype(np.float32), 1e-4)
            assert_close(got_pooled, pooled.arrays[run].astype(np.float32), 1e-4)
    assert set(rows_computed(converted, **feeds_of(g, 1))) == {11}


@pytest.mark.webgpu
@pytest.mark.parametrize("weighing", [as_nemo, added_mask])
def test_on_webgpu(weighing, tmp_path):
    g, frames, _ = encoder(weighing)
    session = mil2onnx.Session(
        g.write(tmp_path, frames), working_provider("webgpu"), length="any", no_check=True
    )
    for run, count in enumerate(COUNTS):
        wanted = frames.arrays[run][..., : (count + 1) // 2].astype(np.float32)
        assert_close(session.run(feeds_of(g, run, count))[frames.name], wanted, 1e-4)


def test_frames_that_an_attention_reads_are_computed():
    g, frames, _ = encoder(unmasked)
    (got,) = g.converted(frames, length="any", target="cpu").run(**feeds_of(g, 1))
    assert_close(got, frames.arrays[1][..., :11].astype(np.float32), 1e-4)


def test_padding_on_the_left_is_not_cut():
    g, *outputs = encoder(is_left_padded=True)
    g.checked(*outputs, length="any")


def test_the_lowest_rate_of_frames_is_cut():
    g, frames, _ = encoder()
    sound, count = g.pool[:2]
    heard = g.less(np.arange(LENGTH)[None, None], y=g.reshape(count, shape=[1, 1, 1]))
    session = g.converted(g.select(cond=heard, a=sound, b=0.0), frames, length="any").session
    assert [y.shape[-1] for y in session.get_outputs()] == [LENGTH, "heard_frames"]


def test_the_ports_name_the_sizes():
    g, *outputs = encoder()
    session = g.converted(*outputs, length="any").session
    assert [x.shape for x in session.get_inputs()] == [[1, WIDTH, "length"], [1]]
    assert [y.shape for y in session.get_outputs()] == [[1, WIDTH, "heard_frames"], [1, WIDTH]]


def test_in_a_session_with_a_shorter_shape(tmp_path):
    g, frames, _ = encoder()
    shapes = {g.feeds[0].variable.name: (1, WIDTH, 21)}
    session = mil2onnx.Session(g.write(tmp_path, frames), "cpu", length="any", shapes=shapes)
    got = session.run(feeds_of(g, 1, 21))[frames.name]
    assert_close(got, frames.arrays[1][..., :11].astype(np.float32), 1e-4)


def test_a_batch_is_refused():
    g, frames, _ = encoder()
    with pytest.raises(Mil2OnnxError, match="each sample would give its own number of frames"):
        g.converted(frames, length="any", batch="any")
