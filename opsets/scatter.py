"""Writing by index. Except in mode `update`, every update to a repeated index counts."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import F32, I64, Tensor

from .builder import Builder
from .gather import as_coordinates, as_indices, check_along_axis, coordinate_count, gather_slices
from .registry import lowers

_MODES = ("update", "add", "sub", "mul", "div", "max", "min")
_LIMITS = (
    "`update` keeps any one of the updates to a repeated index, "
    "and `div` divides once by their product, rounding integers towards zero."
)


def _check_updates(updates: Tensor, shape: Sequence[Dim]) -> None:
    if updates.rank != len(shape):
        raise Mil2OnnxError(f"the updates, {updates}, must have rank {len(shape)}")
    for axis, (size, given) in enumerate(zip(shape, updates.shape)):
        dims.same(size, given, f"the sizes of the indexed part and the updates on axis {axis}")


def _scatter_elements(
    b: Builder, data: Tensor, indices: Tensor, updates: Tensor, axis: int, mode: str
) -> Tensor:
    if mode not in _MODES:
        raise Mil2OnnxError(f"unknown mode '{printable(mode)}' (known: {listing(_MODES)})")
    if mode == "update":
        return b.ScatterElements(data, indices, updates, axis=axis)
    # ONNX Runtime has no fp16 reductions, and a product of divisors may outgrow its type.
    wide = F32 if data.is_float else I64 if mode == "div" else data.dtype
    target, updates = b.cast(data, wide), b.cast(updates, wide)
    if mode == "div":
        divisors = b.ScatterElements(
            b.full(data.shape, 1, wide), indices, updates, axis=axis, reduction="mul"
        )
        return b.cast(b.Div(target, divisors), data.dtype)
    if mode == "sub":
        updates, mode = b.Neg(updates), "add"
    return b.cast(b.ScatterElements(target, indices, updates, axis=axis, reduction=mode), data.dtype)


@lowers("scatter", limits=_LIMITS)
def scatter(
    b: Builder,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Tensor:
    axis = axis_index(axis, data.rank)
    before, after = data.shape[:axis], data.shape[axis + 1 :]
    _check_updates(updates, [*before, *indices.shape, *after])
    if mode == "update" and axis == 0:
        return b.ScatterND(data, b.Unsqueeze(as_coordinates(b, indices), [-1]), updates)
    if indices.rank != 1:
        updates = b.reshape(updates, [*before, indices.size, *after])
    column = b.reshape(as_indices(b, indices), [indices.size, *[1] * len(after)])
    return _scatter_elements(b, data, b.Expand(column, list(updates.shape)), updates, axis, mode)


@lowers("scatter_along_axis", limits=_LIMITS)
def scatter_along_axis(
    b: Builder,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    mode: str = "add",
    validate_indices: bool = False,
) -> Tensor:
    axis = axis_index(axis, data.rank)
    check_along_axis(data, indices, axis)
    _check_updates(updates, indices.shape)
    return _scatter_elements(b, data, as_indices(b, indices), updates, axis, mode)


@lowers("scatter_nd", limits=_LIMITS)
def scatter_nd(
    b: Builder,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    mode: str = "add",
    validate_indices: bool = False,
) -> Tensor:
    count = coordinate_count(indices, indices.rank - 1 + data.rank - updates.rank, data.rank)
    addressed, rest = data.shape[:count], data.shape[count:]
    _check_updates(updates, [*indices.shape[:-1], *rest])
    if mode == "update":
        return b.ScatterND(data, as_coordinates(b, indices), updates)
    # In ONNX Runtime, ScatterND's threads race on a repeated index, so reduce along one merged axis.
    # Looking the row numbers up, unlike computing them, checks each coordinate against its own axis.
    total = dims.product(addressed)
    rows = gather_slices(b, b.reshape(b.arange(total), addressed), indices, count)
    return b.reshape(scatter(b, b.reshape(data, [total, *rest]), rows, updates, 0, mode), data.shape)
