"""The ops that `onnx.reference` computes slowly, in fp32 or wrongly. Attributes are keyword arguments."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mil2onnx.evaluation.fp64 import recurrent, sampling, windows
from mil2onnx.evaluation.fp64.recurrent import sigmoid
from mil2onnx.graph import schemas
from mil2onnx.mil.types import Array

# These move or compare elements, or IEEE 754 fixes their rounding. So they need no wider type.
EXACT = frozenset(
    """Abs Add And ArgMax ArgMin Cast Ceil Clip Compress Concat ConstantOfShape DepthToSpace Div Equal Expand
    Floor Gather GatherElements GatherND Greater GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual Max
    MaxPool Min Mod Mul Neg NonMaxSuppression NonZero Not Or Pad Range Reciprocal ReduceMax ReduceMin Relu
    Reshape ReverseSequence Round Shape Sign Slice SpaceToDepth Split Sqrt Squeeze Sub Tile TopK Transpose
    Trilu Unsqueeze Where Xor""".split()  # noqa: SIM905
)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, np.ravel(x).data), np.float64, x.size).reshape(x.shape)


def _log_softmax(x: Array, *, axis: int = -1) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _cast(x: Array, *, to: int) -> Array:
    dtype = schemas.element_type(to)
    if (dtype.kind == "O") != (x.dtype.kind in "OU"):
        raise NotImplementedError("it casts between numbers and strings")
    return x.astype(dtype)


def _divide(x: Array, y: Array) -> Any:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _standardized(x: Array, axes: tuple[int, ...], epsilon: float) -> Any:
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(axes, keepdims=True) + epsilon)


def _layer_norm(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Any:
    y = _standardized(x, tuple(range(axis % x.ndim, x.ndim)), epsilon) * scale
    return y if bias is None else y + bias


def _slice(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    index = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        axis, step = i if axes is None else int(axes[i]), 1 if steps is None else int(steps[i])
        # Going backwards, ONNX clamps a start before the beginning where NumPy takes nothing.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _pad(
    x: Array, pads: Array, value: Array | None = None, axes: Array | None = None, *, mode: str = "constant"
) -> Any:
    """Pad, where a negative amount cuts."""
    amounts = np.zeros((x.ndim, 2), np.int64)
    amounts[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    filling = {"constant_values": value.item()} if mode == "constant" and value is not None else {}
    padded = np.pad(x, amounts.clip(0), mode, **filling)  # type: ignore[call-overload]
    return padded[
        tuple(slice(start, size - end) for size, (start, end) in zip(padded.shape, (-amounts).clip(0)))
    ]


def _along(indices: Array, axis: int) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


def _gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Any:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return x[(*batch, *np.moveaxis(indices, -1, 0))]


def _scattered(x: Array, places: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    result = x.copy()
    if reduction == "none":
        result[places] = updates
    else:
        combine = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction]
        combine.at(result, places, updates)
    return result


def _scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    return _scattered(x, _along(indices, axis), updates, reduction)


def _scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scattered(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


def _reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    result = x.copy()
    for row, length in zip(np.moveaxis(result, (batch_axis, time_axis), (0, 1)), lengths):
        row[:length] = row[:length][::-1].copy()
    return result


def _top_k(x: Array, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """TopK, which keeps equal elements in their order."""
    falling = -x if x.dtype.kind == "f" else ~x
    order = np.argsort(falling if largest else x, axis, kind="stable").take(np.arange(k.item()), axis)
    return np.take_along_axis(x, order, axis), order.astype(np.int64)


def _suppress(boxes: Array, scores: Array, most: Array, iou: Array, least: Array) -> Array:
    """NonMaxSuppression of boxes given by their corners. A result's row is an image, a class and a box."""
    kept = []
    lows, highs = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
    for image, label in np.ndindex(scores.shape[:2]):
        low, high, own = lows[image], highs[image], scores[image, label]
        areas, order = (high - low).prod(1), np.argsort(-own, kind="stable")
        waiting = order[own[order] > least.item()]
        for _ in range(most.item()):
            if not waiting.size:
                break
            best, rest = waiting[0], waiting[1:]
            kept.append((image, label, best))
            shared = (np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])).clip(0).prod(1)
            waiting = rest[~(shared / (areas[best] + areas[rest] - shared) > iou.item())]
    return np.array(kept, np.int64).reshape(-1, 3)


KERNELS: dict[str, Callable[..., Any]] = {
    "AveragePool": windows.average_pool,
    "Cast": _cast,
    "Conv": windows.convolve,
    "ConvTranspose": windows.convolve_transposed,
    "Div": _divide,
    "Erf": _erf,
    "GatherElements": lambda x, indices, axis=0: x[_along(indices, axis)],
    "GatherND": _gather_nd,
    "GridSample": sampling.grid_sample,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _log_softmax,
    "MaxPool": windows.max_pool,
    "NonMaxSuppression": _suppress,
    "Pad": _pad,
    "Resize": sampling.resize,
    "ReverseSequence": _reverse_sequence,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Sigmoid": sigmoid,
    "Slice": _slice,
    "Softplus": partial(np.logaddexp, 0),
    "TopK": _top_k,
    **{op: partial(recurrent.layer, op) for op in ("RNN", "GRU", "LSTM")},
}
