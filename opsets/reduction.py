"""Reductions and running sums."""

from collections.abc import Sequence

from mil2onnx.graph.inference import axis_index, axis_indices
from mil2onnx.graph.nodes import Tensor

from .builder import Builder
from .elementwise import as_float
from .registry import lowers


def _reduction(op: str, onnx_op: str, needs_floats: bool = False) -> None:
    @lowers(op)
    def reduce(b: Builder, x: Tensor, axes: Sequence[int] | None = None, keep_dims: bool = False) -> Tensor:
        chosen = sorted(axis_indices(range(x.rank) if axes is None else axes, x.rank))
        values = as_float(b, x) if needs_floats else x
        if not chosen:  # To ONNX, no axes means all of them.
            values, chosen, keep_dims = b.Unsqueeze(values, [0]), [0], False
        return b.cast(b.emit(onnx_op, [values, chosen], {"keepdims": keep_dims})[0], x.dtype)


def _arg_reduction(op: str, onnx_op: str) -> None:
    @lowers(op)
    def reduce(
        b: Builder, x: Tensor, axis: int = -1, keep_dims: bool = False, output_dtype: str = "int32"
    ) -> Tensor:
        return b.emit(onnx_op, [x], {"axis": axis_index(axis, x.rank), "keepdims": keep_dims})[0]


_reduction("reduce_l1_norm", "ReduceL1")
_reduction("reduce_l2_norm", "ReduceL2", needs_floats=True)
_reduction("reduce_log_sum", "ReduceLogSum", needs_floats=True)
_reduction("reduce_log_sum_exp", "ReduceLogSumExp", needs_floats=True)
_reduction("reduce_max", "ReduceMax")
_reduction("reduce_mean", "ReduceMean")
_reduction("reduce_min", "ReduceMin")
_reduction("reduce_prod", "ReduceProd")
_reduction("reduce_sum", "ReduceSum")
_reduction("reduce_sum_square", "ReduceSumSquare")
_arg_reduction("reduce_argmax", "ArgMax")
_arg_reduction("reduce_argmin", "ArgMin")


@lowers("cumsum")
def cumsum(b: Builder, x: Tensor, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return b.CumSum(x, axis_index(axis, x.rank), exclusive=exclusive, reverse=reverse)
