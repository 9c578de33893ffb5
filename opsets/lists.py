"""Lists of tensors, held as one tensor with the list's axis in front."""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import I64, Tensor
from mil2onnx.mil.types import DType

from .builder import Builder
from .gather import as_coordinates, as_indices
from .registry import lowers
from .shaping import only_item

_COPIES = "Each write copies the list, and all elements have one shape."


@lowers("make_list", limits="An element that was never written reads as zeros.")
def make_list(
    b: Builder,
    elem_shape: list[Tensor],
    init_length: Tensor | None = None,
    dynamic_length: bool = True,
    dtype: str = "fp32",
) -> Tensor:
    # A size that is given as a name starts as 0. The first write then pads the list to fit its element.
    sizes = [size for part in elem_shape for size in ([0] if part.dtype == object else b.items(part))]
    length = only_item(b, init_length) if init_length else 1
    return b.full([length, *sizes], 0, b.compute_type(DType.named(dtype)))


def _length(ls: Tensor) -> Dim:
    if not ls.rank:
        raise Mil2OnnxError(f"it takes a list, not {ls}")
    return ls.shape[0]


@lowers("list_length")
def list_length(b: Builder, ls: Tensor) -> Tensor:
    return b.tensor(_length(ls), I64)


@lowers("list_read")
def list_read(b: Builder, ls: Tensor, index: Tensor) -> Tensor:
    return b.Gather(ls, as_indices(b, b.reshape(index, [])))


@lowers("list_gather")
def list_gather(b: Builder, ls: Tensor, indices: Tensor) -> Tensor:
    return b.Gather(ls, as_indices(b, indices))


@lowers("list_write", limits=_COPIES)
def list_write(b: Builder, ls: Tensor, index: Tensor, value: Tensor) -> Tensor:
    return _written(b, ls, b.reshape(index, [1]), b.Unsqueeze(value, [0]), only_item(b, index))


@lowers("list_scatter", limits=_COPIES)
def list_scatter(b: Builder, ls: Tensor, indices: Tensor, value: Tensor) -> Tensor:
    last = b.ReduceMax(b.Concat([-1], indices, axis=0))
    return _written(b, ls, indices, value, b.items(last)[0])


def _written(b: Builder, ls: Tensor, indices: Tensor, rows: Tensor, last: Dim) -> Tensor:
    length, count = _length(ls), _length(rows)
    dims.same(indices.size, count, "the numbers of indices and of values")
    if {ls.shape[1:], rows.shape[1:]} == {(), (1,)}:
        rows = b.reshape(rows, [count, *ls.shape[1:]])
    if ls.rank != rows.rank:
        raise Mil2OnnxError(f"elements of rank {rows.rank - 1} do not suit a list of rank {ls.rank - 1}")
    growth = [dims.maximum(last + 1 - length, 0)]
    for have, need in zip(ls.shape[1:], rows.shape[1:]):
        is_settled = isinstance(have, int) and have > 0
        growth.append(0 if is_settled else dims.maximum(need - have, 0))
    ls = b.Pad(ls, [0] * ls.rank + growth)
    shape = (
        ls.shape[0],
        *(dims.same(have, need, "element sizes") for have, need in zip(ls.shape[1:], rows.shape[1:])),
    )
    return b.emit(
        "ScatterND", [ls, b.Unsqueeze(as_coordinates(b, indices), [1]), rows], {}, [(ls.dtype, shape)]
    )[0]
