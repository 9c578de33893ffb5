"""Layers that cut a part out of a blob, or put a border around it."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.graph_builder import END
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import BOOL, Tensor
from mil2onnx.mil.enums import enum_name

from .. import cropping
from ..builder import Builder
from ..gather import gather
from ..padding import band_part, padded
from ..slicing import slice_by_index
from .fields import Params, borders, one_of, pair
from .images import require_rank, within_images
from .integers import as_integers, constant_integers, integer, integer_list
from .registry import layer, layer_type

_PADDING_MODES = {"constant": "constant", "reflection": "reflect", "replication": "edge"}
_SLICE_AXES = {"CHANNEL_AXIS": -3, "HEIGHT_AXIS": -2, "WIDTH_AXIS": -1}


@layer("slice")
@within_images
def slice_(b: Builder, params: Params, x: Tensor) -> Tensor:
    axis = axis_index(_SLICE_AXES[enum_name(params, "axis")], x.rank)
    result = b.slice(x, axis, params.startIndex, params.endIndex, params.stride or 1)
    if result.shape[axis] == 0:
        raise Mil2OnnxError(f"the slice from {params.startIndex} to {params.endIndex} of {x} is empty")
    return result


def _sliced(
    b: Builder, x: Tensor, begin: Tensor, end: Tensor, strides: Sequence[int], *masks: Sequence[int]
) -> Tensor:
    from_edge, to_edge, is_index = (list(map(bool, mask)) or [False] * x.rank for mask in masks)
    if len(from_edge) == len(is_index):  # An index is taken whatever the other masks say.
        from_edge = [edge and not index for edge, index in zip(from_edge, is_index)]
    return slice_by_index(b, x, begin, end, list(strides), from_edge, to_edge, is_index)


@layer("sliceStatic")
def slice_static(b: Builder, params: Params, x: Tensor) -> Tensor:
    begin, end = b.ints(list(params.beginIds)), b.ints(list(params.endIds))
    return _sliced(b, x, begin, end, params.strides, params.beginMasks, params.endMasks, params.squeezeMasks)


@layer("sliceDynamic", limits="With `squeezeMasks`, the strides and all masks must be constant.")
def slice_dynamic(
    b: Builder,
    params: Params,
    x: Tensor,
    begin: Tensor,
    end: Tensor | None = None,
    strides: Tensor | None = None,
    begin_masks: Tensor | None = None,
    end_masks: Tensor | None = None,
    squeeze_masks: Tensor | None = None,
) -> Tensor:
    def vector(given: Tensor | None, stored: Sequence[int], default: int) -> Tensor:
        if given:
            return b.reshape(as_integers(b, given), [x.rank])
        # coremltools fills these fields for five axes, whatever the rank.
        return b.reshape(b.ints(list(map(int, stored[: x.rank])) or [default] * x.rank), [x.rank])

    starts, ends, steps = (
        vector(begin, (), 0),
        vector(end, params.endIds, 0),
        vector(strides, params.strides, 1),
    )
    from_edge, to_edge = vector(begin_masks, params.beginMasks, 0), vector(end_masks, params.endMasks, 0)
    is_index = constant_integers(b, vector(squeeze_masks, params.squeezeMasks, 0), "squeezeMasks")
    if any(is_index) or all(each.is_constant for each in (steps, from_edge, to_edge)):
        known = [constant_integers(b, each, "strides and masks") for each in (steps, from_edge, to_edge)]
        return _sliced(b, x, starts, ends, *known, is_index)
    is_forward = b.Greater(steps, 0)
    starts = b.Where(b.cast(from_edge, BOOL), b.Where(is_forward, 0, -1), starts)
    ends = b.Where(b.cast(to_edge, BOOL), b.Where(is_forward, END, -END), ends)
    shape = tuple(dims.unknown(0, dims.high(size)) for size in x.shape)
    return b.emit("Slice", [x, starts, ends, list(range(x.rank)), steps], {}, [(x.dtype, shape)])[0]


@layer("sliceBySize")
def slice_by_size(b: Builder, params: Params, x: Tensor, begin: Tensor) -> Tensor:
    axis, start = axis_index(params.axis, x.rank), integer(b, begin)
    if not 0 < params.size <= dims.high(x.shape[axis]):
        raise Mil2OnnxError(f"a size of {params.size} does not suit axis {axis} of {x}")
    # Unlike a slice, this fails the run if the part does not lie within the blob.
    return gather(b, x, b.Add(b.arange(params.size), start), axis)


@layer("crop")
@within_images
def crop(b: Builder, params: Params, x: Tensor, like: Tensor | None = None) -> Tensor:
    if like is None:
        amounts = borders(params.cropAmounts)
        return cropping.crop(b, x, amounts[:2], amounts[2:])
    require_rank(x, 3)
    require_rank(like, 3)
    starts = pair(params, "offset", 0)
    ends = [start + size for start, size in zip(starts, like.shape[-2:])]
    if any(dims.low(end - size) > 0 for end, size in zip(ends, x.shape[-2:])):
        raise Mil2OnnxError(f"at the offset {starts}, {like} does not lie within {x}")
    return b.Slice(x, starts, ends, [x.rank - 2, x.rank - 1], [1, 1])


@layer("padding")
@within_images
def padding(b: Builder, params: Params, x: Tensor) -> Tensor:
    mode = _PADDING_MODES[one_of(params, "PaddingType")]
    value = b.tensor(params.constant.value) if params.constant.value else None
    return padded(b, x, borders(params.paddingAmounts), mode, value)


@layer("constantPad")
def constant_pad(b: Builder, params: Params, x: Tensor, given: Tensor | None = None) -> Tensor:
    amounts: list[Dim] = integer_list(b, given, 2 * x.rank) if given else list(params.padAmounts)
    if len(amounts) != 2 * x.rank:
        raise Mil2OnnxError(f"padAmounts must have two entries for each axis of {x}")
    if params.padToGivenOutputSizeMode:
        if any(min(map(dims.low, sides)) > 0 for sides in zip(amounts[::2], amounts[1::2])):
            raise Mil2OnnxError("with padToGivenOutputSizeMode, only one side of an axis can have a size")
        amounts = [dims.maximum(size - x.shape[index // 2], 0) for index, size in enumerate(amounts)]
    return padded(b, x, amounts, value=b.tensor(params.value) if params.value else None)


@layer("matrixBandPart")
def matrix_band_part(b: Builder, params: Params, x: Tensor) -> Tensor:
    return band_part(b, x, params.numLower, params.numUpper)


@layer("upperTriangular", "lowerTriangular")
def triangular(b: Builder, params: Params, x: Tensor) -> Tensor:
    require_rank(x, 2)
    return b.Trilu(x, params.k, upper=layer_type(b) == "upperTriangular")
