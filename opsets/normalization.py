"""Normalisations."""

from collections.abc import Sequence

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import axis_indices
from mil2onnx.graph.nodes import F32, Tensor

from .builder import Builder
from .registry import lowers


def _fitted(b: Builder, given: Tensor, shape: Sequence[Dim]) -> Tensor:
    """A parameter in this shape. Where a size is flexible it keeps its own, so that it stays a constant."""
    if given.rank == len(shape):
        shape = [dims.same(*pair, "the sizes of x and its parameters") for pair in zip(shape, given.shape)]
    return b.reshape(given, shape)


def _affine(b: Builder, x: Tensor, shape: Sequence[Dim], given: Tensor | None, neutral: int) -> Tensor:
    """Gamma or beta, which ONNX wants even where MIL has none."""
    return _fitted(b, given, shape) if given else b.full(shape, neutral, x.dtype)


def _channels(x: Tensor, least_rank: int = 3) -> Sequence[Dim]:
    if x.rank < least_rank:
        raise Mil2OnnxError(f"x must have a rank of at least {least_rank}, and is {x}")
    return x.shape[1:2]


@lowers("layer_norm")
def layer_norm(
    b: Builder,
    x: Tensor,
    axes: Sequence[int] | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    # ONNX normalises trailing axes only, so others are moved there and back.
    normalized = sorted(axis_indices(range(x.rank) if axes is None else axes, x.rank))
    if not normalized:
        raise Mil2OnnxError("there is no axis to normalise")
    perm = [axis for axis in range(x.rank) if axis not in normalized] + normalized
    shape = [x.shape[axis] for axis in normalized]
    scale, bias = _affine(b, x, shape, gamma, 1), _fitted(b, beta, shape) if beta else None
    result = b.LayerNormalization(b.transpose(x, perm), scale, bias, axis=-len(shape), epsilon=epsilon)
    return b.transpose(result, np.argsort(perm).tolist())


@lowers("instance_norm")
def instance_norm(
    b: Builder, x: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None, epsilon: float = 1e-5
) -> Tensor:
    shape = _channels(x)
    return b.InstanceNormalization(
        x, _affine(b, x, shape, gamma, 1), _affine(b, x, shape, beta, 0), epsilon=epsilon
    )


@lowers("batch_norm")
def batch_norm(
    b: Builder,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    shape = [dims.same(_channels(x, least_rank=2)[0], mean.size, "the channels of x and mean")]
    scale, bias = _affine(b, x, shape, gamma, 1), _affine(b, x, shape, beta, 0)
    mean, variance = _fitted(b, mean, shape), _fitted(b, variance, shape)
    return b.BatchNormalization(x, scale, bias, mean, variance, epsilon=epsilon)


@lowers("l2_norm")
def l2_norm(b: Builder, x: Tensor, epsilon: float = 1e-6) -> Tensor:
    """Normalises over the last three axes. In fp32, where a sum of squares does not overflow."""
    _channels(x)
    x = b.cast(x, F32)
    return b.Div(x, b.Sqrt(b.Add(b.ReduceSum(b.Mul(x, x), [-3, -2, -1]), epsilon)))


@lowers("local_response_norm")
def local_response_norm(
    b: Builder, x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    # Not ONNX Runtime's LRN, which takes only odd sizes and rank 4, and centres an even window the other way.
    (channels,) = _channels(x)
    if size < 1:
        raise Mil2OnnxError(f"size must be positive, not {size}")
    x = b.cast(x, F32)
    squares = b.reshape(b.Mul(x, x), [x.shape[0], 1, channels, dims.product(x.shape[2:])])
    pads = [size // 2, 0, (size - 1) // 2, 0]
    mean = b.AveragePool(squares, kernel_shape=[size, 1], pads=pads, count_include_pad=1)
    return b.Div(x, b.Pow(b.Add(b.Mul(b.reshape(mean, x.shape), alpha), k), beta))
