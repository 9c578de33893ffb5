"""Layers that change the size of images.

Evidence:
- `general_padding`: pairs for a constant. The `metadata.json` of real models counts `pad_fill_mode` 2 as a
  reflection; the probe names another key, which is 0 in them. The number of replication is unknown.
- `crop` and `space_to_depth`: the probe, and real style networks for `crop`.
- `upsample`: a pair for nearest. For bilinear, a real model from coremltools 3, which had only the legacy
  mode; the port for half-pixel centres; the probe for aligned corners and fractional factors.
- `crop_and_resize`: a pair (DeepLabV3) for `grid_sampling_mode` 1, and the probe for 2. These numbers are not
  those of Apple's specification, so the others are unknown.
"""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.readers.espresso.layer import Layer, translates

from .common import borders

_REFLECTION = 2
# By grid_sampling_mode. These are not the numbers that Apple's specification gives them.
_SAMPLING_METHODS = {1: "STRICT_ALIGN_ENDPOINTS_MODE", 2: "UPSAMPLE_MODE"}


@translates("general_padding")
def general_padding(layer: Layer) -> None:
    layer.widen(3)
    if layer.choice("pad_fill_mode", 0, _REFLECTION) == _REFLECTION:
        layer.add("padding", reflection={}, paddingAmounts=borders(layer))
    else:
        layer.add("padding", constant={"value": layer.number("pad_value")}, paddingAmounts=borders(layer))


@translates("crop")
def crop(layer: Layer) -> None:
    layer.require_inputs(1)
    layer.widen(3)
    layer.add("crop", cropAmounts=borders(layer, prefix=""))


@translates("upsample")
def upsample(layer: Layer) -> None:
    whole = [layer.integer(f"scaling_factor_{axis}") for axis in "yx"]
    fractions = [layer.number(f"fractional_scaling_factor_{axis}") for axis in "yx"]
    is_fractional = layer.flag("use_fractional_scale_factors")
    if min(fractions if is_fractional else whole) <= 0:
        raise Mil2OnnxError("its scaling factors are not positive")
    layer.widen(3)
    params = layer.add(
        "upsample", mode="BILINEAR" if layer.flag("mode") else "NN", linearUpsampleMode=_grid(layer)
    )
    if is_fractional:
        params.fractionalScalingFactor.extend(fractions)
    else:
        params.scalingFactor.extend(whole)


def _grid(layer: Layer) -> str:
    """Where a bilinear upsample samples. Compilers that write neither key had only the legacy way."""
    if layer.choice("is_legacy_mode", 0, 1, default="align_corners" not in layer):
        return "DEFAULT"
    return "ALIGN_CORNERS_TRUE" if layer.flag("align_corners") else "ALIGN_CORNERS_FALSE"


@translates("crop_and_resize")
def crop_and_resize(layer: Layer) -> None:
    """Resizes the whole image. Only the form without boxes is taken."""
    layer.require_inputs(1)
    layer.choice("mode", 1, default=1)
    layer.choice("spatial_scale", 1, default=1)
    method = _SAMPLING_METHODS[layer.choice("grid_sampling_mode", *_SAMPLING_METHODS)]
    size = [layer.integer(f"target_size_{axis}", least=1) for axis in "hw"]
    layer.widen(3)
    layer.add("resizeBilinear", targetSize=size, mode={"samplingMethod": method})


@translates("space_to_depth")
def space_to_depth(layer: Layer) -> None:
    mode = "SPACE_TO_DEPTH"
    if layer.flag("reverse"):
        mode = "PIXEL_SHUFFLE" if layer.flag("pixel_shuffle") else "DEPTH_TO_SPACE"
    layer.widen(3)
    layer.add("reorganizeData", mode=mode, blockSize=layer.integer("block_size", least=1))
