"""With `length="any"`, a model of a fixed length gives what its layers give for the unpadded text."""

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError
from mil2onnx.mil.types import DType
from tests.examples import example
from tests.programs import Converted, assert_close
from tests.sketches import Sketch, encoder_layer, rows_computed

LENGTH = WIDTH = 32  # Equal, so that no size gives the tokens' axis away.
PAD = 1


def mask_of_ones(g, ids):
    flags = g.cast(g.given(*(np.ones(x.shape, np.int32) for x in ids.arrays)), dtype="fp32")
    return flags, (1.0 - g.expand_dims(flags, axes=[1, 2])) * -1e4


def mask_of_zeros(g, ids):
    hidden = g.given(*(np.zeros(x.shape, bool) for x in ids.arrays))
    flags = 1.0 - g.cast(hidden, dtype="fp32")
    return flags, g.select(cond=g.expand_dims(hidden, axes=[1, 2]), a=-np.inf, b=0.0)


def mask_from_ids(g, ids):
    flags = g.cast(g.not_equal(ids, y=PAD), dtype="fp32")
    return flags, (1.0 - g.expand_dims(flags, axes=[1, 2])) * -1e4


def added_square(g, ids):
    return None, g.given(*(np.zeros((1, 1, x.size, x.size)) for x in ids.arrays))


def causal(g, ids):
    return None, np.triu(np.full(ids.shape[1:] * 2, -np.inf), 1)


def every_token(g, x, flags):
    return g.swapped(x), g.dense(g.slice(x, 1, 0, 1), 3)


def mean(g, x, flags):
    weights = g.expand_dims(flags, axes=[2])
    total, count = (g.reduce_sum(y, axes=[1], keep_dims=False) for y in (x * weights, weights))
    return (total / count,)


def text_model(lengths, masking=mask_of_ones, ending=every_token, batches=(1, 1, 1)):
    g = Sketch()
    shapes = zip(batches, np.broadcast_to(lengths, 3))
    ids = g.given(*((np.arange(batch * n).reshape(batch, n) % 7 + 2).astype(np.int32) for batch, n in shapes))
    flags, mask = masking(g, ids)
    x = g.gather(g.constant(g.weights(9, WIDTH), DType.fp32), indices=ids, axis=0)
    positions = g.constant(g.weights(LENGTH, WIDTH), DType.fp32)
    x = g.layer_norm(x + g.slice(positions, 0, 0, g.size_of(ids, 1)), axes=[-1], epsilon=1e-5)
    for _ in range(2):
        x = encoder_layer(g, x, lambda scores: scores if mask is None else scores + mask)
    return g, ending(g, x, flags)


def check_texts(converted, *form, lengths=(1, 5, LENGTH), **more):
    for length in lengths:
        short, outputs = text_model(length, *form, **more)
        short.check(converted, *outputs)


@pytest.mark.parametrize(
    ("masking", "ending", "target"),
    [
        (mask_of_ones, every_token, "cpu"),
        (mask_of_ones, every_token, "portable"),
        (mask_of_ones, mean, "cuda"),
        (mask_of_zeros, mean, "webgpu"),
        (mask_from_ids, mean, "cpu"),
        (added_square, every_token, "cpu"),
        (causal, every_token, "cpu"),
    ],
)
def test_shorter_texts_cost_less(masking, ending, target):
    g, outputs = text_model(LENGTH, masking, ending)
    converted = g.converted(*outputs, length="any", target=target)
    check_texts(converted, masking, ending)
    short, _ = text_model(5, masking, ending)
    feeds = {full.variable.name: feed.arrays[0] for full, feed in zip(g.feeds, short.feeds)}
    assert set(rows_computed(converted, **feeds)) == {5}


def test_a_count_that_masks_some_tokens_does_not_cut_the_text():
    def with_a_prefix(g, x, flags):
        places = g.slice(g.constant(np.arange(LENGTH)[None, :, None], DType.int32), 1, 0, g.size_of(x, 1))
        return (x + g.select(cond=g.less(places, y=g.given(np.int32([2]))), a=x, b=0.0),)

    g, outputs = text_model(LENGTH, ending=with_a_prefix)
    check_texts(g.converted(*outputs, length="any"), mask_of_ones, with_a_prefix, lengths=(5, LENGTH))


def test_the_ports_name_the_length():
    g, outputs = text_model(LENGTH)
    session = g.converted(*outputs, length="any").session
    assert [x.shape for x in session.get_inputs()] == [[1, "length"]] * 2
    assert [y.shape for y in session.get_outputs()] == [[1, WIDTH, "length"], [1, 1, 3]]


@pytest.mark.parametrize("lengths", [(LENGTH + 1, LENGTH + 1), (LENGTH, 1), (4, 5), (0, 0)])
def test_other_lengths_fail_the_run(lengths):
    g, outputs = text_model(LENGTH)
    feeds = {feed.variable.name: np.ones((1, n), np.int32) for feed, n in zip(g.feeds, lengths)}
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        g.converted(*outputs, length="any").run(**feeds)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"masking": lambda g, ids: (None, None)}, "no masked attention"),
        ({"masking": lambda g, ids: (None, g.weights(LENGTH, LENGTH))}, "matmul '.*reads the padding"),
        ({"ending": lambda g, x, _: [g.reduce_mean(x, axes=[1], keep_dims=False)]}, "reduce_mean '"),
        ({"ending": lambda g, x, _: [g.slice(x, 1, -1, None)]}, "slice_by_index '"),
        ({"ending": lambda g, x, flags: mean(g, x, flags + 1.0)}, "reduce_sum '"),
    ],
)
def test_a_model_that_reads_its_padding_is_refused(form, message):
    g, outputs = text_model(LENGTH, **form)
    with pytest.raises(Mil2OnnxError, match=message):
        g.converted(*outputs, length="any")


def test_a_model_with_state_is_refused():
    with pytest.raises(Mil2OnnxError, match="has state"):
        mil2onnx.to_model(example("llm"), length="any")


@pytest.mark.parametrize(("flexibility", "lengths"), [("enumerated", (1, 9, LENGTH)), ("tight ranges", (9,))])
def test_a_model_of_several_lengths(flexibility, lengths, tmp_path):
    g, outputs = text_model((8, LENGTH, 16))
    converted = Converted(g.write(tmp_path, *outputs, flexibility=flexibility), length="any")
    check_texts(converted, lengths=lengths)
    assert any("flexible already" in each for each in converted.report.notices) == (lengths == (9,))


@pytest.mark.parametrize(("batches", "options"), [((1, 2, 3), {}), ((1, 1, 1), {"batch": "any"})])
def test_with_a_batch(batches, options):
    g, outputs = text_model(LENGTH, batches=batches)
    check_texts(g.converted(*outputs, length="any", target="cpu", **options), batches=(3, 1, 2))


def test_a_pinned_shape_may_be_shorter():
    g, outputs = text_model(LENGTH)
    name = g.feeds[0].variable.name
    check_texts(g.converted(*outputs, length="any", shapes={name: (1, 5)}), lengths=[5])
    with pytest.raises(Mil2OnnxError, match="from 1 to 32"):
        g.converted(*outputs, length="any", shapes={name: (1, 33)})


def test_in_a_session(tmp_path):
    g, outputs = text_model(LENGTH)
    short, (tokens, _) = text_model(5)
    feeds = {full.variable.name: feed.arrays[0] for full, feed in zip(g.feeds, short.feeds)}
    session = mil2onnx.Session(g.write(tmp_path, *outputs), "cpu", length="any")
    assert_close(session.run(feeds)[outputs[0].name], tokens.arrays[0].astype(np.float32), 1e-4)
