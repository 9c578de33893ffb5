"""Pooling layers."""

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import Tensor
from mil2onnx.mil.enums import enum_name

from ..builder import Builder
from ..pooling import avg_pool, l2_pool, max_pool
from .fields import Params, one_of, pair, volume, volume_padding, window_padding
from .images import on_images, require_rank
from .registry import layer


def _global(b: Builder, x: Tensor, kind: str) -> Tensor:
    op = {"MAX": "ReduceMax", "AVERAGE": "ReduceMean", "L2": "ReduceL2"}[kind]
    return b.emit(op, [x, list(range(2, x.rank))], {"keepdims": 1})[0]


@layer("pooling", limits="An average counts the overhang of `includeLastPixel` as padding.")
@on_images
def pooling(b: Builder, params: Params, x: Tensor) -> Tensor:
    kind = enum_name(params, "type")
    if params.globalPooling:
        return _global(b, x, kind)
    kernel, strides = pair(params, "kernelSize", 3), pair(params, "stride", 1)
    rounds_up = one_of(params, "PoolingPaddingType") == "includeLastPixel"
    if rounds_up:
        rows, columns = pair(params.includeLastPixel, "paddingAmounts", 0)
        pad_type, pad = "custom", [rows, rows, columns, columns]
    else:
        pad_type, pad = window_padding(params, "PoolingPaddingType")
    if kind == "AVERAGE":
        result = avg_pool(b, x, kernel, pad_type, strides, pad, rounds_up, params.avgPoolExcludePadding)
    else:
        result = (max_pool if kind == "MAX" else l2_pool)(b, x, kernel, pad_type, strides, pad, rounds_up)
    if rounds_up and any(pad):
        # Unlike in MIL, padding on one axis also drops a window that starts past the end of the other.
        for axis, stride, amount in zip((2, 3), strides, pad[::2]):
            if amount == 0:
                result = b.slice(result, axis, 0, dims.ceil_div(x.shape[axis], stride))
    return result


@layer("pooling3d")
def pooling_3d(b: Builder, params: Params, x: Tensor) -> Tensor:
    require_rank(x, 5, 5)
    kernel, strides, (pad_type, pad) = (
        volume(params, "kernel"),
        volume(params, "stride"),
        volume_padding(params),
    )
    if enum_name(params, "type") == "MAX":
        return max_pool(b, x, kernel, pad_type, strides, pad)
    return avg_pool(b, x, kernel, pad_type, strides, pad, False, params.countExcludePadding)


@layer("globalPooling3d")
def global_pooling_3d(b: Builder, params: Params, x: Tensor) -> Tensor:
    require_rank(x, 5, 5)
    return _global(b, x, enum_name(params, "type"))
