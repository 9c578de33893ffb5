"""Convolutions and pools.

Evidence:
- `convolution`: pairs for groups, strides, dilation, explicit and "same" padding, and a fused ReLU. The probe
  for a fused tanh.
- `deconvolution`: its weights are (in, out, height, width) and not flipped, as three real style networks then
  give a clean picture. The port has depthwise ones. Shapes for "same" padding.
- `pool`: pairs for max, average, global, rounding up, and averages with or without padding. The probe for L2.
"""

import math
from typing import Any

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.readers.espresso.layer import Layer, translates

from .common import borders, fill_weights, fused_activations

_POOLS = ("AVERAGE", "MAX", "L2")


def _pair(layer: Layer, prefix: str, default: int = 1) -> list[int]:
    """The height and the width that the keys with this prefix give."""
    return [layer.integer(prefix + axis, default=default, least=1) for axis in "yx"]


def _padding(layer: Layer) -> dict[str, Any]:
    mode = layer.choice("pad_mode", 0, 1, 2, 4)
    if mode in (0, 2):
        return {"valid": {"paddingAmounts": borders(layer)}}
    return {"same": {"asymmetryMode": "BOTTOM_RIGHT_HEAVY" if mode == 1 else "TOP_LEFT_HEAVY"}}


@translates("convolution", "deconvolution")
def convolution(layer: Layer) -> None:
    layer.require_inputs(1)
    inputs, outputs = layer.integer("K", least=1), layer.integer("C", least=1)
    kernel, groups = _pair(layer, "N", default=0), layer.integer("n_groups", default=1, least=1)
    if inputs % groups or outputs % groups:
        raise Mil2OnnxError(f"K {inputs} and C {outputs} cannot be divided into {groups} groups")
    layer.choice("n_parallel", 1, default=1)
    is_transposed = layer.type == "deconvolution"
    layer.widen(3)
    params = layer.add(
        "convolution",
        isDeconvolution=is_transposed,
        outputChannels=outputs,
        kernelChannels=inputs if is_transposed else inputs // groups,
        nGroups=groups,
        kernelSize=kernel,
        stride=_pair(layer, "stride_"),
        dilationFactor=_pair(layer, "dilation_"),
        **_padding(layer),
    )
    if is_transposed and any(sizes := [layer.integer(f"deconv_out_{side}") for side in ("height", "width")]):
        params.outputShape.extend(sizes)
    fill_weights(
        layer, params, outputs, inputs // groups * math.prod(kernel), may_be_scaled=not is_transposed
    )
    fused_activations(layer)


@translates("pool")
def pool(layer: Layer) -> None:
    kind = _POOLS[layer.choice("avg_or_max", 0, 1, 2)]
    rounds_up = layer.choice("top_shape_style", 0, 2) == 2
    excludes_padding = layer.flag("average_count_exclude_padding")
    layer.widen(3)
    if layer.flag("is_global"):
        layer.ignore("size_y", "size_x", "stride_y", "stride_x", "pad_mode")
        layer.add("pooling", type=kind, globalPooling=True, valid={})
        return
    padding = _padding(layer)
    top, bottom, left, right = (layer.integer(f"pad_{side}") for side in "tblr")
    if "same" in padding and (rounds_up or top or bottom or left or right):
        raise Mil2OnnxError("a pad_mode of 1 or 4 is not understood with top_shape_style or pad amounts")
    if rounds_up:
        if (top, left) != (bottom, right):
            raise Mil2OnnxError("top_shape_style 2 is not understood with uneven padding")
        padding = {"includeLastPixel": {"paddingAmounts": [top, left]}}
    layer.add(
        "pooling",
        type=kind,
        kernelSize=_pair(layer, "size_", default=0),
        stride=_pair(layer, "stride_"),
        avgPoolExcludePadding=excludes_padding,
        **padding,
    )
