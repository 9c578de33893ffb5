"""Convolutions and deconvolutions."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import Tensor

from .. import windows
from ..builder import Builder
from ..convolution import conv, conv_transpose
from .fields import Params, pair, volume, volume_padding, window_padding
from .images import on_images, require_rank
from .registry import layer
from .weights import bias_if_any, weight

_LIMITS = (
    "A deconvolution honours its dilation, as Apple's tests expect. Its `outputShape` cannot be smaller "
    "than explicit padding leaves it, as nothing says which side loses more."
)


def _per_group(channels: int, groups: int) -> int:
    if groups < 1 or channels % groups:
        raise Mil2OnnxError(f"{channels} channels cannot be divided into {groups} groups")
    return channels // groups


def _deconvolved(
    b: Builder,
    params: Params,
    x: Tensor,
    filters: Tensor,
    padding: tuple[str, list[int]],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    (pad_type, pad), wanted = padding, list(params.outputShape)
    if wanted and not pad_type.startswith("same"):
        reaches = windows.reach(filters.shape[2:], dilations)
        amounts = windows.padding(pad_type, pad, x.shape[2:], reaches, strides)
        for size, stride, reach, cut, most in zip(x.shape[2:], strides, reaches, amounts, wanted):
            if dims.low((size - 1) * stride + reach - sum(cut)) > most:
                raise Mil2OnnxError(f"outputShape, {wanted}, is smaller than its padding leaves the result")
    bias = bias_if_any(b, params, params.outputChannels)
    output_shape = [0, 0, *wanted] if wanted else None  # Only its spatial sizes are read.
    return conv_transpose(
        b, x, filters, bias, pad, output_shape, pad_type, strides, dilations, params.nGroups or 1
    )


@layer("convolution", limits=_LIMITS)
@on_images
def convolution(b: Builder, params: Params, x: Tensor, filters: Tensor | None = None) -> Tensor:
    kernel, groups = pair(params, "kernelSize", 3), params.nGroups or 1
    strides, dilations = pair(params, "stride", 1), pair(params, "dilationFactor", 1)
    pad_type, pad = window_padding(params, "ConvolutionPaddingType")
    if params.isDeconvolution:
        if filters:
            raise Mil2OnnxError("a deconvolution cannot take its weights as an input")
        shape = [params.kernelChannels, _per_group(params.outputChannels, groups), *kernel]
        filters = weight(b, params, "weights", shape, channel_axis=1)
        return _deconvolved(b, params, x, filters, (pad_type, pad), strides, dilations)
    filters = filters or weight(b, params, "weights", [params.outputChannels, params.kernelChannels, *kernel])
    bias = bias_if_any(b, params, params.outputChannels)
    return conv(b, x, filters, bias, strides, pad_type, pad, dilations, groups)


@layer("convolution3d", limits=_LIMITS)
def convolution_3d(b: Builder, params: Params, x: Tensor) -> Tensor:
    require_rank(x, 5, 5)
    kernel, strides, dilations = (volume(params, prefix) for prefix in ("kernel", "stride", "dilation"))
    groups, (pad_type, pad) = params.nGroups or 1, volume_padding(params)
    if params.isDeconvolution:
        # This is the order that coremltools writes. The specification has the first two axes swapped.
        shape = [params.inputChannels, _per_group(params.outputChannels, groups), *kernel]
        filters = weight(b, params, "weights", shape, channel_axis=1)
        return _deconvolved(b, params, x, filters, (pad_type, pad), strides, dilations)
    shape = [params.outputChannels, _per_group(params.inputChannels, groups), *kernel]
    bias = bias_if_any(b, params, params.outputChannels)
    return conv(b, x, weight(b, params, "weights", shape), bias, strides, pad_type, pad, dilations, groups)
