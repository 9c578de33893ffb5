"""A transformer in the Neural Engine's layout gets the usual one, and a decoder's inputs are not copied."""

import numpy as np
import pytest
from onnx.shape_inference import infer_shapes

from tests.programs import normal
from tests.sketches import Sketch, rows_computed

HEADS, WIDTH, LENGTH = 2, 16, 40
EINSUM = "nchw,nwhu->nchu"


def written_out_norm(g, x):
    centred = x - g.reduce_mean(x, axes=[1], keep_dims=True)
    x = centred * g.rsqrt(g.reduce_mean(centred * centred, axes=[1], keep_dims=True), epsilon=1e-5)
    return (x + g.weights(WIDTH)[:, None, None]) * g.weights(WIDTH)[:, None, None]


def fused_norm(g, x):
    statistics = {"mean": np.zeros(WIDTH), "variance": np.ones(WIDTH), "epsilon": 1e-5}
    x = g.layer_norm(x, axes=[1], epsilon=1e-5)
    return g.batch_norm(x, gamma=g.weights(WIDTH), beta=g.weights(WIDTH), **statistics)


def head_by_head(g, query, key, value, mask, chunks=1, order=1):
    def head(q, k, v):
        scores = g.einsum(values=[k, q], equation=EINSUM) * 0.5 + g.swapped(mask, 1, 3)
        return g.einsum(values=[v, g.softmax(scores, axis=1)], equation=EINSUM)

    def in_chunks(q, k, v):
        size = LENGTH // chunks
        parts = [head(g.slice(q, 3, i * size, (i + 1) * size), k, v) for i in range(chunks)]
        return g.concat(values=parts, axis=3)

    queries, values = (g.split(x, num_splits=HEADS, axis=1) for x in (query, value))
    keys = g.split(g.swapped(key, 1, 3), num_splits=HEADS, axis=3)[::order]
    return g.concat(values=list(map(in_chunks if chunks > 1 else head, queries, keys, values)), axis=1)


def weights_and_result(g, query, key, value, mask):
    q, k, v = (g.reshape(x, shape=[1, HEADS, WIDTH // HEADS, -1]) for x in (query, key, value))
    weights = g.softmax(g.matmul(q * 0.5, y=k, transpose_x=True) + mask, axis=3)
    return weights, g.reshape(g.matmul(v, y=weights, transpose_y=True), shape=[1, WIDTH, 1, -1])


def hiding(g, length, *counts):
    return g.given(*(np.where(np.arange(length) < n, 0, -1e4).reshape(1, 1, 1, -1) for n in counts))


def encoder(norm, attention):
    g = Sketch()
    x, mask = g.given(normal(1, LENGTH, WIDTH)), hiding(g, LENGTH, 7, 1, LENGTH)
    x = norm(g, g.expand_dims(g.swapped(x), axes=[2]))
    for _ in range(2):
        mixed = attention(g, *(g.pointwise(x, WIDTH) for _ in range(3)), mask)
        x = norm(g, x + g.pointwise(mixed, WIDTH))
    return g, g.pointwise(g.slice(x, 3, 0, 1), 3)


@pytest.mark.parametrize("norm", [written_out_norm, fused_norm])
@pytest.mark.parametrize(
    "attention",
    [head_by_head, lambda *x: head_by_head(*x, chunks=4), lambda *x: weights_and_result(*x)[1]],
    ids=["head by head", "queries in chunks", "all heads"],
)
def test_an_encoder_skips_its_padding(norm, attention):
    g, y = encoder(norm, attention)
    feeds = {feed.variable.name: feed.arrays[0] for feed in g.feeds}
    assert rows_computed(g.checked(y), **feeds) == [7, 7, 1]
    ops = g.checked(y, target="portable").ops()
    assert (ops["Conv"], ops["Softmax"], ops["LayerNormalization"]) == (0, 2, 3)
    assert ops["Transpose"] <= 2 * 4 + 2  # For the heads, and for the mask and the result.


def test_heads_in_another_order_are_not_joined():
    g, y = encoder(fused_norm, lambda *x: head_by_head(*x, order=-1))
    assert g.checked(y, target="portable").ops()["Softmax"] == 2 * HEADS


def test_the_coreml_target_keeps_the_layout():
    g, y = encoder(fused_norm, head_by_head)
    assert g.checked(y, target="coreml").ops()["Conv"] == 9


def test_a_convolutional_network_keeps_its_layout():
    g = Sketch()
    x = g.pointwise(g.given(normal(1, 4, 5, 5)), 4)
    gate = g.pointwise(g.relu(g.pointwise(g.reduce_mean(x, axes=[2, 3], keep_dims=True), 2)), 4)
    assert g.checked(x * gate).ops()["Conv"] == 3


@pytest.mark.parametrize(("sign", "start", "norms"), [(-1.0, 0, 0), (1.0, 0, 1), (-1.0, 4, 1)])
def test_an_rms_norm_by_mirroring(sign, start, norms):
    g = Sketch()
    x = g.given(normal(2, 3, 4) + 1)
    both = g.layer_norm(g.concat(values=[x, x * sign], axis=-1), axes=[-1], gamma=g.weights(8), epsilon=1e-3)
    assert g.checked(g.slice(both, -1, start, start + 4)).ops()["LayerNormalization"] == norms


def largest_made(converted):
    """The most elements that any node makes, by ONNX's own inference."""
    graph = infer_shapes(converted.model).graph
    made = {node.output[0] for node in graph.node if node.op_type in ("Add", "MatMul", "Mul")}
    shapes = (each.type.tensor_type.shape.dim for each in graph.value_info if each.name in made)
    return max(np.prod([size.dim_value for size in shape]) for shape in shapes)


@pytest.mark.parametrize("gives_weights", [False, True])
@pytest.mark.parametrize(("queries", "is_projected"), [(1, False), (2, False), (3, True)])
def test_cross_attention_does_not_project_its_frames(queries, is_projected, gives_weights):
    g = Sketch()
    x, frames = g.given(normal(1, WIDTH, 1, queries)), g.given(normal(1, WIDTH, 1, 130))
    operands = [g.pointwise(each, WIDTH) for each in (x, frames, frames)]
    weights, y = weights_and_result(g, *operands, hiding(g, 130, 130, 9, 1))
    converted = g.checked(y, *[weights] * gives_weights)
    assert (largest_made(converted) == WIDTH * 130) == is_projected


@pytest.mark.parametrize(("factors", "is_blended"), [((1, 1, 1, 130), False), ((1, WIDTH, 1, 130), True)])
def test_a_cache_that_is_an_input_is_not_blended(factors, is_blended):
    g = Sketch()
    chosen = g.given(normal(*factors))
    query, *new = (g.given(normal(1, WIDTH, 1, 1, seed=i)) for i in range(3))
    old = [g.given(normal(1, WIDTH, 1, 130, seed=i)) for i in range(2)]
    key, value = (cache * (1.0 - chosen) + token * chosen for cache, token in zip(old, new))
    _, y = weights_and_result(g, query, key, value, hiding(g, 130, 130, 9, 1))
    g.checked(y)
    assert (largest_made(g.checked(y, without=["used_rows_of_given_cache"])) == WIDTH * 130) == is_blended
