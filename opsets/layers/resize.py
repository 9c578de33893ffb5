"""Layers that change the size of images."""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import Tensor
from mil2onnx.mil.enums import enum_name

from .. import resize
from ..builder import Builder
from ..cropping import crop_resize_rois
from .fields import Params, pair
from .images import merged, on_images
from .registry import layer

_SAMPLING_MODES = {
    "STRICT_ALIGN_ENDPOINTS_MODE": "STRICT_ALIGN_CORNERS",
    "ALIGN_ENDPOINTS_MODE": "ALIGN_CORNERS",
    "UPSAMPLE_MODE": "DEFAULT",
    "ROI_ALIGN_MODE": "OFFSET_CORNERS",
}


def _sampling_mode(params: Params) -> str:
    return _SAMPLING_MODES[enum_name(params.mode, "samplingMethod")]


@layer("upsample", limits="Nearest neighbours are refused for a fractional factor, which is unspecified.")
@on_images
def upsample(b: Builder, params: Params, x: Tensor) -> Tensor:
    if params.scalingFactor and params.fractionalScalingFactor:
        raise Mil2OnnxError("scalingFactor and fractionalScalingFactor exclude each other")
    rows, columns = pair(params, "scalingFactor" if params.scalingFactor else "fractionalScalingFactor", 1)
    if enum_name(params, "mode") == "NN":
        if rows % 1 or columns % 1:
            raise Mil2OnnxError("mode NN is not specified for a fractionalScalingFactor")
        return resize.upsample_nearest_neighbor(b, x, rows, columns)
    grid = enum_name(params, "linearUpsampleMode")
    return resize.upsample_bilinear(
        b, x, rows, columns, grid == "ALIGN_CORNERS_TRUE", half_pixel_centers=grid == "ALIGN_CORNERS_FALSE"
    )


@layer("resizeBilinear")
@on_images
def resize_bilinear(b: Builder, params: Params, x: Tensor) -> Tensor:
    height, width = pair(params, "targetSize", 1)
    return resize.resize_bilinear(b, x, height, width, _sampling_mode(params))


@layer("cropResize", limits="As MIL's `crop_resize`. A `spatialScale` of 0 is refused.")
def crop_resize(b: Builder, params: Params, x: Tensor, boxes: Tensor) -> Tensor:
    if not params.spatialScale:
        raise Mil2OnnxError("spatialScale is 0, which would shrink every box to a point")
    height, width = pair(params, "targetSize", 1)
    return crop_resize_rois(
        b,
        merged(b, x),
        boxes,
        height,
        width,
        params.normalizedCoordinates,
        params.spatialScale,
        enum_name(params.boxIndicesMode, "boxMode"),
        _sampling_mode(params),
    )
