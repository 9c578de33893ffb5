"""Ops that rank elements, or pick some out."""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import I64, Tensor

from .builder import Builder
from .registry import lowers

_LIMITS = "Equal elements keep their order, and the place of a NaN is undefined."


def ranked(b: Builder, x: Tensor, count: Dim, axis: int, ascending: bool = False) -> list[Tensor]:
    """The first `count` values in sorted order, and their indices."""
    if count == 0:  # ONNX's checker refuses a TopK of nothing.
        nothing = b.slice(x, axis, 0, 0)
        return [nothing, b.full(nothing.shape, 0, I64)]
    return b.emit("TopK", [x, [count]], {"axis": axis, "largest": not ascending}, 2)


@lowers("topk", limits=_LIMITS)
def topk(
    b: Builder,
    x: Tensor,
    k: int = 1,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> list[Tensor]:
    # The result is always sorted, as `sort=False` allows any order. The indices get their declared type.
    axis = axis_index(axis, x.rank)
    if not -1 <= k <= dims.high(x.shape[axis]):
        raise Mil2OnnxError(f"k, {k}, does not suit axis {axis} of {x}")
    values, indices = ranked(b, x, x.shape[axis] if k == -1 else k, axis, ascending)
    return [values, indices] if return_indices else [values]


@lowers("argsort", limits=_LIMITS)
def argsort(b: Builder, x: Tensor, axis: int = -1, ascending: bool = False) -> Tensor:
    axis = axis_index(axis, x.rank)
    return ranked(b, x, x.shape[axis], axis, ascending)[1]


@lowers("non_zero")
def non_zero(b: Builder, x: Tensor) -> Tensor:
    if not x.rank:
        raise Mil2OnnxError("a scalar has no indices")
    return b.transpose(b.NonZero(x), [1, 0])
