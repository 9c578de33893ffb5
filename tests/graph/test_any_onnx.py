"""Any valid ONNX works in a lowering, on every target, however much it leaves to ONNX's defaults."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional as F

import mil2onnx
from tests.programs import Input, assert_close, normal, run_op

pytestmark = pytest.mark.usefixtures("own_registry")
T = torch.tensor
X, KERNEL, ONES = normal(1, 2, 4, 4), normal(2, 2, 3, 3), np.ones(4, np.float32)
ROWS = X.reshape(8, 4)


def rows(b, x):
    return b.Reshape(x, [8, 4])


def norm_of_sum(b, x, results):
    x = b.Reshape(x, [2, 4, 4])
    return b.emit("LayerNormalization", [b.Add(x, b.Relu(x)), ONES], results=results)


SUMS = (X + X.clip(0))[0]
CASES = {
    "softmax axis": (lambda b, x: b.MatMul(b.Softmax(x), x), T(X).softmax(-1).numpy() @ X),
    "log softmax axis": (lambda b, x: b.LogSoftmax(x), T(X).log_softmax(-1)),
    "perm": (lambda b, x: b.Transpose(x), X.T),
    "squeezed axes": (lambda b, x: b.Squeeze(x), X[0]),
    "uneven split": (lambda b, x: b.emit("Split", [rows(b, x)], {"num_outputs": 3}, 3)[2], ROWS[6:]),
    "steps without axes": (lambda b, x: b.Slice(rows(b, x), [1, 0], [8, 4], None, [3, 2]), ROWS[1::3, ::2]),
    "zeros": (lambda b, x: b.Add(x, b.ConstantOfShape(b.Shape(x))), X),
    "type code": (lambda b, x: b.Cast(x, to=onnx.TensorProto.INT32), X.astype(np.int32)),
    "NumPy type": (lambda b, x: b.Cast(x, to=np.int32), X.astype(np.int32)),
    "constant": (lambda b, x: b.Mul(x, b.CastLike(b.Constant(value_int=3), x)), 3 * X),
    "size": (lambda b, x: b.Div(x, b.CastLike(b.Size(x), x)), X / 32),
    "integer for a float": (lambda b, x: b.LeakyRelu(x, alpha=2), np.where(X < 0, 2 * X, X)),
    "bytes, int32 axes": (
        lambda b, x: b.Pad(x, [1, 0], None, np.int32([-1]), mode=b"edge"),
        np.pad(X, [(0, 0), (0, 0), (0, 0), (1, 0)], "edge"),
    ),
    "bare conv": (lambda b, x: b.Conv(x, KERNEL, auto_pad="NOTSET"), F.conv2d(T(X), T(KERNEL))),
    "output shape": (
        lambda b, x: b.ConvTranspose(x, KERNEL, output_shape=[4, 4]),
        F.conv_transpose2d(T(X), T(KERNEL), padding=1),
    ),
    "pool indices": (
        lambda b, x: b.emit("MaxPool", [b.Reshape(x, [1, 1, 32])], {"kernel_shape": [2]}, 2)[0],
        F.max_pool1d(T(X).reshape(1, 1, 32), 2, 1),
    ),
    "resize mode and axes": (
        lambda b, x: b.Conv(b.Resize(x, None, [2.0], axes=[3]), KERNEL[..., :1, :1]),
        F.conv2d(T(X.repeat(2, 3)), T(KERNEL[..., :1, :1])),
    ),
    "gemm": (lambda b, x: b.Gemm(rows(b, x), rows(b, x), ONES, transA=1, beta=2), ROWS.T @ ROWS + 2),
    "epsilon": (lambda b, x: norm_of_sum(b, x, 1)[0], F.layer_norm(T(SUMS), [4])),
    "norm statistics": (lambda b, x: norm_of_sum(b, x, 2)[1], SUMS.mean(-1, keepdims=True)),
    "window": (lambda b, x: b.Mul(x, b.HannWindow(4)), X * torch.hann_window(4).numpy()),
}


@pytest.mark.parametrize(("lowering", "expected"), CASES.values(), ids=CASES)
def test_on_every_target(lowering, expected):
    mil2onnx.lowers("own")(lowering)
    expected = np.asarray(expected)
    for target in ("portable", "cpu", "cuda", "coreml"):
        (y,), _ = run_op("own", [expected], x=Input(X), options={"target": target})
        assert_close(y, expected, message=target)


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        (lambda b, x: b.SplitToSequence(x), "sequences"),
        (lambda b, x: b.Squeeze(x), "Squeeze needs its axes"),
        (lambda b, x: b.Reshape(x, b.Squeeze(b.NonZero(b.Shape(x)), [0])), "a rank or size depends on"),
        (lambda b, x: b.Concat(x, x), "Concat needs the attribute 'axis'"),
        (lambda b, x: b.Softmax(x, dim=1), "Softmax has no attribute 'dim'"),
        (lambda b, x: b.Add(x), "Add needs its input 1"),
        (lambda b, x: b.Relu(x, x), "takes at most 1"),
        (lambda b, x: b.Upsample(x), "has no op Upsample"),
        (
            lambda b, x: b.MaxPool(X, kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1),
            "the last window starts in the padding",
        ),
    ],
)
def test_what_cannot_be_converted(lowering, message):
    mil2onnx.lowers("own")(lowering)
    with pytest.raises(mil2onnx.Mil2OnnxError, match=f"own .*model.mil.*{message}"):
        run_op("own", [X], flexible=True, x=Input(X))
