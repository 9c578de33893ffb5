"""Reductions and running sums."""

from collections.abc import Callable, Sequence

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.inference import axis_index, axis_indices
from mil2onnx.graph.nodes import F32, F64, Tensor

from .builder import Builder
from .registry import lowers

Reducer = Callable[[Builder, Tensor, list[int], bool], Tensor]  # It takes x, the axes and keep_dims.
_SKIPS_NAN = "ONNX Runtime may ignore a NaN."


def _reduction(op: str, reducer: Reducer, limits: str = "") -> None:
    @lowers(op, limits=limits)
    def reduce(b: Builder, x: Tensor, axes: Sequence[int] | None = None, keep_dims: bool = False) -> Tensor:
        chosen = sorted(axis_indices(range(x.rank) if axes is None else axes, x.rank))
        if not chosen:  # To ONNX, no axes means all of them.
            x, chosen, keep_dims = b.Unsqueeze(x, [0]), [0], False
        return b.cast(reducer(b, x, chosen, keep_dims), x.dtype)


def _arg_reduction(op: str, onnx_op: str) -> None:
    @lowers(op, limits=f"Of equal elements, the first is chosen. {_SKIPS_NAN}")
    def reduce(
        b: Builder, x: Tensor, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
    ) -> Tensor:
        if (declared := b.result_type()) and output_dtype.lower() != declared.dtype.name:
            raise Mil2OnnxError(
                f"output_dtype {output_dtype!r} cannot give the declared {declared.dtype.name}"
            )
        return b.emit(onnx_op, [x], {"axis": axis_index(axis, x.rank), "keepdims": keep_dims})[0]


def _same_as(onnx_op: str) -> Reducer:
    return lambda b, x, axes, keep_dims: b.emit(onnx_op, [x, axes], {"keepdims": keep_dims})[0]


def _widened(b: Builder, x: Tensor) -> Tensor:
    """`x` in a type that has all its values, and room for their sum."""
    return b.cast(x, F32 if x.is_float else F64)


def _mean(b: Builder, x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    return b.ReduceMean(x if x.is_float else _widened(b, x), axes, keepdims=keep_dims)


def _l2_norm(b: Builder, x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    if x.is_float:
        return b.ReduceL2(_widened(b, x), axes, keepdims=keep_dims)
    return b.Sqrt(b.ReduceSumSquare(_widened(b, x), axes, keepdims=keep_dims))  # ReduceL2 has no fp64 kernel.


def _log_sum(b: Builder, x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    return b.Log(b.ReduceSum(_widened(b, x), axes, keepdims=keep_dims))


def _log_sum_exp(b: Builder, x: Tensor, axes: list[int], keep_dims: bool) -> Tensor:
    """Writes ReduceLogSumExp out, as ONNX Runtime's takes 0 for the largest if the first is infinite."""
    x = _widened(b, x)
    most = float(np.finfo(F32).max)
    shift = b.Clip(b.ReduceMax(x, axes), -most, most)  # Finite, as inf - inf is NaN.
    result = b.Add(b.Log(b.ReduceSum(b.Exp(b.Sub(x, shift)), axes)), shift)
    return result if keep_dims else b.Squeeze(result, axes)


_reduction("reduce_l1_norm", _same_as("ReduceL1"))
_reduction("reduce_l2_norm", _l2_norm)
_reduction("reduce_log_sum", _log_sum)
_reduction("reduce_log_sum_exp", _log_sum_exp)
_reduction("reduce_max", _same_as("ReduceMax"), _SKIPS_NAN)
_reduction("reduce_mean", _mean)
_reduction("reduce_min", _same_as("ReduceMin"), _SKIPS_NAN)
_reduction("reduce_prod", _same_as("ReduceProd"))
_reduction("reduce_sum", _same_as("ReduceSum"))
_reduction("reduce_sum_square", _same_as("ReduceSumSquare"))
_arg_reduction("reduce_argmax", "ArgMax")
_arg_reduction("reduce_argmin", "ArgMin")


@lowers("cumsum")
def cumsum(b: Builder, x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return b.CumSum(x, axis_index(axis, x.rank), exclusive=exclusive, reverse=reverse)
