"""Reductions, running sums and rankings."""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import Tensor
from mil2onnx.mil.enums import enum_name

from ..builder import Builder
from ..reduction import cumsum
from ..registry import find
from ..selection import argsort, non_zero, ranked
from .fields import Params
from .images import within_images
from .integers import integer
from .registry import layer, layer_type

_MIL_OPS = {
    "reduceL1": "reduce_l1_norm",
    "reduceL2": "reduce_l2_norm",
    "reduceLogSum": "reduce_log_sum",
    "reduceLogSumExp": "reduce_log_sum_exp",
    "reduceMax": "reduce_max",
    "reduceMean": "reduce_mean",
    "reduceMin": "reduce_min",
    "reduceProd": "reduce_prod",
    "reduceSum": "reduce_sum",
    "reduceSumSquare": "reduce_sum_square",
}
_MODES = {
    "SUM": "reduce_sum",
    "AVG": "reduce_mean",
    "PROD": "reduce_prod",
    "LOGSUM": "reduce_sum",
    "SUMSQUARE": "reduce_sum_square",
    "L1": "reduce_l1_norm",
    "L2": "reduce_l2_norm",
    "MAX": "reduce_max",
    "MIN": "reduce_min",
}
_AXES = {"C": -3, "H": -2, "W": -1}
_TIES = "Of equal elements, the first comes first."


def _reduced(b: Builder, op: str, x: Tensor, axes: list[int] | None, keep_dims: bool) -> Tensor:
    lowering = find(op, b.opset)
    assert lowering is not None
    return lowering.apply(b, {"x": x, "axes": axes, "keep_dims": keep_dims})[0]


@layer(*_MIL_OPS)
def reduction(b: Builder, params: Params, x: Tensor) -> Tensor:
    axes = None if params.reduceAll or not params.axes else list(params.axes)
    return _reduced(b, _MIL_OPS[layer_type(b)], x, axes, params.keepDims)


@layer("reduce")
@within_images
def reduce(b: Builder, params: Params, x: Tensor) -> Tensor:
    mode, axes = enum_name(params, "mode"), [_AXES[letter] for letter in enum_name(params, "axis")]
    if mode == "ARGMAX":
        if len(axes) != 1:
            raise Mil2OnnxError(f"ARGMAX is over one axis, and not over {enum_name(params, 'axis')}")
        return b.ArgMax(x, axis=axis_index(axes[0], x.rank), keepdims=1)
    if mode == "LOGSUM":  # The sum of the logarithms, unlike reduceLogSum.
        x = b.Log(b.Add(x, params.epsilon or 1e-6))
    return _reduced(b, _MODES[mode], x, axes, True)


@layer("argMax", "argMin", limits=_TIES)
def arg_extreme(b: Builder, params: Params, x: Tensor) -> Tensor:
    op = b.ArgMax if layer_type(b) == "argMax" else b.ArgMin
    return op(x, axis=axis_index(params.axis, x.rank), keepdims=not params.removeDim)


@layer("argSort", limits=_TIES)
def arg_sort(b: Builder, params: Params, x: Tensor) -> Tensor:
    return argsort(b, x, params.axis, ascending=not params.descending)


@layer("topK", limits=_TIES)
def top_k(b: Builder, params: Params, x: Tensor, k: Tensor | None = None) -> list[Tensor]:
    axis, count = axis_index(params.axis, x.rank), integer(b, k) if k else params.K
    if dims.high(count) < 1 or dims.low(count - x.shape[axis]) > 0:
        raise Mil2OnnxError(f"K, {count}, does not suit axis {axis} of {x}")
    return ranked(b, x, count, axis, ascending=params.useBottomK)


@layer("cumSum")
def cum_sum(b: Builder, params: Params, x: Tensor, axis: Tensor | None = None) -> Tensor:
    if axis is None:
        return cumsum(b, x, params.axis, params.excludeFinalSum, params.reverse)
    return b.CumSum(x, b.tensor(integer(b, axis)), exclusive=params.excludeFinalSum, reverse=params.reverse)


@layer("whereNonZero")
def where_non_zero(b: Builder, params: Params, x: Tensor) -> Tensor:
    return non_zero(b, x)
