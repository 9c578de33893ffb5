"""Activation functions."""

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import ElementType, Tensor
from mil2onnx.mil.types import Array

from .builder import Builder
from .elementwise import same_as_unary, wide_enough
from .registry import lowers

for _op in ("relu", "sigmoid", "softplus", "softsign"):
    same_as_unary(_op, _op.capitalize())


def per_channel(b: Builder, values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel, shaped to broadcast along axis 1 of x."""
    return b.reshape(values, [values.size] + [1] * (x.rank - 2))


def _at_least(bound: float, dtype: ElementType) -> Array:
    """`bound` rounded up, so that an fp32 bound divides fp16 values where it did before."""
    with np.errstate(over="ignore"):
        nearest = np.asarray(bound, dtype)
        return nearest if float(nearest) >= bound else np.nextafter(nearest, np.asarray(np.inf, dtype))


@lowers("relu6")
def relu6(b: Builder, x: Tensor) -> Tensor:
    return b.Clip(x, 0, 6)


@lowers("leaky_relu")
def leaky_relu(b: Builder, x: Tensor, alpha: float = 0.01) -> Tensor:
    return b.LeakyRelu(x, alpha=alpha)


@lowers("clamped_relu")
def clamped_relu(b: Builder, x: Tensor, alpha: float, beta: float) -> Tensor:
    return b.Min(b.LeakyRelu(x, alpha=alpha), beta)


@lowers("thresholded_relu")
def thresholded_relu(b: Builder, x: Tensor, alpha: float = 1.0) -> Tensor:
    """Keeps x where it equals alpha, which ONNX's ThresholdedRelu does not."""
    if not x.is_float:
        raise Mil2OnnxError(f"it takes floats, not {x}")
    return b.Where(b.Less(x, _at_least(alpha, x.dtype)), 0, x)


@lowers("prelu")
def prelu(b: Builder, x: Tensor, alpha: Tensor) -> Tensor:
    return b.PRelu(x, per_channel(b, alpha, x))


@lowers("elu")
def elu(b: Builder, x: Tensor, alpha: float = 1.0) -> Tensor:
    return b.Elu(x, alpha=alpha)


@lowers("gelu")
def gelu(b: Builder, x: Tensor, mode: str = "EXACT") -> Tensor:
    if mode == "SIGMOID_APPROXIMATION":
        return b.Mul(x, b.Sigmoid(b.Mul(x, 1.702)))
    if mode not in ("EXACT", "TANH_APPROXIMATION"):
        raise Mil2OnnxError(f"unknown mode {mode!r}")
    return b.Gelu(x, approximate="none" if mode == "EXACT" else "tanh")


@lowers("silu")
def silu(b: Builder, x: Tensor) -> Tensor:
    return b.Mul(x, b.Sigmoid(x))


@lowers("linear_activation")
def linear_activation(b: Builder, x: Tensor, alpha: float, beta: float = 0.0) -> Tensor:
    return b.Add(b.Mul(wide_enough(b, x, alpha, beta), alpha), beta)


@lowers("scaled_tanh")
def scaled_tanh(b: Builder, x: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return b.Mul(b.Tanh(b.Mul(wide_enough(b, x, alpha, beta), beta)), alpha)


@lowers("sigmoid_hard")
def sigmoid_hard(b: Builder, x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return b.HardSigmoid(x, alpha=alpha, beta=beta)


@lowers("softplus_parametric")
def softplus_parametric(b: Builder, x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return b.Mul(b.Softplus(b.Mul(x, per_channel(b, beta, x))), per_channel(b, alpha, x))


@lowers("softmax")
def softmax(b: Builder, x: Tensor, axis: int = -1) -> Tensor:
    return b.Softmax(x, axis=axis_index(axis, x.rank))
