"""Compiled networks whose blobs have exact ranks."""

import json

import numpy as np
import pytest
import torch

from mil2onnx import Mil2OnnxError
from tests.espresso import write_espresso
from tests.programs import normal
from tests.specifications import array, predictor

pytestmark = pytest.mark.filterwarnings("ignore::mil2onnx.Mil2OnnxWarning")
X, MATRIX = normal(2, 3, 4), normal(5, 4)
PRODUCT = {"type": "inner_product", "nB": 4, "nC": 5, "blob_weights": MATRIX}
INDICES = np.float32([2, 0])
ALONG = np.argsort(X, -1).astype(np.float32)


def constant(values):
    sizes = dict(zip("whkn", values.shape[::-1]))
    return {"type": "load_constant", "bottom": "", "nd_rank": values.ndim, "constant_blob": values, **sizes}


def run(folder, steps, x=X, unstated=(), **net):
    """Each step is a name, a layer and its result's shape. A layer reads the one before, unless it says."""
    layers, shapes = [], {"x": x.shape}
    for top, layer, shape in steps:
        layers.append({"bottom": list(shapes)[-1], "top": top, **layer})
        shapes |= dict.fromkeys(top.split(","), shape)
    path = write_espresso(folder, layers, shapes, outputs={"y": array()}, exact=True, **net)
    file = json.loads((path / "model.espresso.shape").read_text())
    for name in unstated:
        del file["layer_shapes"][name]["_rank"]
    (path / "model.espresso.shape").write_text(json.dumps(file))
    return predictor(path)(x=x)["y"]


def check(result, expected):
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"type": "expand_dims", "size_of_axes": 2, "axes_0": 1, "axes_1": -1}, X[:, None, :, :, None]),
        (
            {
                "type": "reshape",
                "dst_nd_rank": 2,
                "dst_seq": 1,
                "dst_n": 1,
                "dst_k": 1,
                "dst_h": -1,
                "dst_w": 6,
            },
            X.reshape(4, 6),
        ),
        ({"type": "transpose", "axis_w": 2, "axis_h": 0, "axis_k": 1}, X.transpose(1, 2, 0)),
        ({"type": "flatten", "mode": 2, "nd_axis": -1}, X.reshape(6, 4)),
        ({"type": "softmax_nd", "nd_axis": 1}, torch.tensor(X).softmax(1).numpy()),
        ({"type": "general_concat", "bottom": "x,x", "nd_mode": True, "axis": 1}, np.concatenate([X, X], 1)),
        ({"type": "stack_nd", "bottom": "x,x", "nd_axis": 3}, np.stack([X, X], 3)),
        ({"type": "tile", "dst_h": 2}, np.tile(X, (2, 1))),
        ({"type": "batch_matmul", "bottom": "x,x", "transpose_y": True}, X @ X.transpose(0, 2, 1)),
        ({**PRODUCT, "has_tanh": 1}, np.tanh(X @ MATRIX.T)),
        ({"type": "reduce", "mode": 5, "nd_mode": True, "nd_axis": 1}, np.linalg.norm(X, axis=1)),
        ({"type": "reduce", "mode": 8, "nd_mode": True, "nd_axis": -1}, np.abs(X).sum(-1, keepdims=True)),
        ({"type": "reduce", "mode": 12, "nd_mode": True, "nd_axis": 0}, X.argmin(0)),
        ({"type": "argsort", "axis": -1, "ascending": True}, ALONG),
        ({"type": "get_shape", "nd_mode": 1, "axis": -1}, np.array(X.shape)),
        ({"type": "copy", "hint_fallback_from_ane": 1}, X),
    ],
)
def test_each_layer(layer, expected, tmp_path):
    check(run(tmp_path, [("y", layer, expected.shape)]), expected)


@pytest.mark.parametrize(
    ("layer", "values", "expected"),
    [
        ({"type": "gather_nd", "axis": 1}, INDICES, X[:, [2, 0]]),
        ({"type": "gather_nd", "mode": 2, "axis": 2}, ALONG, np.sort(X)),
        (
            {"type": "scatter_nd", "mode": 2, "accumulation_mode": 1, "axis": -1, "bottom": "x,c,x"},
            ALONG,
            np.take_along_axis(X, ALONG.argsort(), -1),
        ),
        ({"type": "cumsum"}, np.float32([1]), X.cumsum(1)),
        ({"type": "elementwise", "operation": 33, "nd_mode": True}, MATRIX[0], X - MATRIX[0]),
        (
            {
                "type": "inner_product",
                "is_lookup": 1,
                "nB": 4,
                "nC": 5,
                "blob_weights": MATRIX,
                "bottom": "c",
            },
            INDICES[:, None],
            MATRIX.T[[2, 0]],
        ),
    ],
)
def test_each_layer_that_takes_a_constant(layer, values, expected, tmp_path):
    steps = [("c", constant(values), values.shape), ("y", {"bottom": "x,c", **layer}, expected.shape)]
    check(run(tmp_path, steps), expected)


@pytest.mark.parametrize("sizes", [{}, {"begin_0": 2, "begin_1": 2, "num_splits": 2}])
def test_a_split(sizes, tmp_path):
    check(run(tmp_path, [("z,y", {"type": "split_nd", "nd_axis": 2, **sizes}, (2, 3, 2))]), X[..., 2:])


def test_top_k_works_along_the_axis_that_shrinks(tmp_path):
    layer = {"type": "topk", "single_axis_topk": True, "num_k": 1, "do_bottomk": True, "axis": 0}
    check(run(tmp_path, [("z,y", layer, (2, 3, 1))]), X.argmin(-1, keepdims=True))


def test_a_product_at_rank_4_takes_the_axes_that_its_result_shows(tmp_path):
    x = X[:, :1, None]
    check(run(tmp_path / "last", [("y", PRODUCT, (2, 1, 1, 5))], x), x @ MATRIX.T)
    check(run(tmp_path / "three", [("y", PRODUCT, (2, 5, 1, 1))], x), (x @ MATRIX.T).reshape(2, 5, 1, 1))


def test_a_vector_is_normalised(tmp_path):
    x = MATRIX[0]
    check(run(tmp_path, [("y", {"type": "l2_normalize"}, (4,))], x), x / np.linalg.norm(x))


def test_a_blob_that_states_no_rank_has_four_axes(tmp_path):
    steps = [
        ("r", {"type": "reshape", "dst_seq": 1, "dst_k": 6, "dst_h": 4, "dst_w": 1}, (6, 4, 1)),
        ("y", {"type": "squeeze", "size_of_axes": 2, "axes_0": 0, "axes_1": 3}, (6, 4)),
    ]
    check(run(tmp_path, steps, unstated=["r"]), X.reshape(6, 4))


def test_the_end_of_an_action_classifier(tmp_path):
    """It reshapes to [batch, -1], and the .shape file keeps the shape from before that."""
    x = normal(1, 3, 1, 1)
    steps = [
        ("zero", constant(np.float32([0])), (1,)),
        ("rest", constant(np.float32([-1])), (1,)),
        ("shape", {"type": "get_shape", "nd_mode": 1, "axis": -1, "bottom": "x"}, (4,)),
        ("batch", {"type": "gather_nd", "bottom": "shape,zero"}, (1,)),
        ("row", {"type": "expand_dims", "size_of_axes": 1}, (1, 1)),
        ("sizes", {"type": "general_concat", "nd_mode": True, "bottom": "row,rest"}, (2, 1)),
        ("scores", {"type": "reshape", "nd_mode": 1, "dst_seq": 1, "bottom": "x,sizes"}, x.shape),
        ("y", {"type": "softmax", "C": 2, "attributes": {"basic_block_head": 1}}, x.shape),
    ]
    result = run(tmp_path, steps, x, unstated=["scores", "y"], format_version=300, subnetworks={})
    check(result, np.exp(x).reshape(1, 3) / np.exp(x).sum())


def test_an_axis_is_checked_against_the_rank(tmp_path):
    with pytest.raises(Mil2OnnxError, match="nd_axis 3 is out of range for rank 3"):
        run(tmp_path, [("y", {"type": "softmax_nd", "nd_axis": 3}, X.shape)])
