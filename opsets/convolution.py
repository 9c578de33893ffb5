"""Convolutions, 1-D to 3-D."""

from collections.abc import Sequence
from functools import partial

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, Tensor

from . import windows
from .activations import per_channel
from .builder import Builder
from .registry import lowers


def _spatial_rank(x: Tensor, weight: Tensor, groups: int) -> int:
    if not 3 <= x.rank == weight.rank <= 5:
        raise Mil2OnnxError(f"x and weight must have one rank, from 3 to 5, and are {x} and {weight}")
    if groups < 1 or (isinstance(weight.shape[0], int) and weight.shape[0] % groups):
        raise Mil2OnnxError(f"a weight of {weight} cannot be divided into {groups} groups")
    if isinstance(x.shape[1], int) and x.shape[1] % groups:
        raise Mil2OnnxError(f"the channels of {x} cannot be divided into {groups} groups")
    return x.rank - 2


def _check_bias(bias: Tensor | None, channels: Dim) -> None:
    if bias is None:
        return
    if bias.rank != 1:
        raise Mil2OnnxError(f"the bias must have rank 1, and is {bias}")
    dims.same(bias.size, channels, "the size of the bias and the output channels")


@lowers("conv")
def conv(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    strides: Sequence[int] | None = None,
    pad_type: str = "valid",
    pad: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
) -> Tensor:
    rank = _spatial_rank(x, weight, groups)
    _check_bias(bias, weight.shape[0])
    strides = windows.per_axis("strides", strides, rank)
    dilations = windows.per_axis("dilations", dilations, rank)
    amounts = windows.padding(pad_type, pad, x.shape[2:], windows.reach(weight.shape[2:], dilations), strides)
    x, pads = windows.as_attribute(b, x, amounts)
    kernel = dims.static(weight.shape[2:])
    return b.Conv(
        x, weight, bias, strides=strides, pads=pads, dilations=dilations, group=groups, kernel_shape=kernel
    )


@lowers(
    "conv_quantized",
    limits='Only "linear" quantisation converts. "lut" needs a table, and the op has no argument for one.',
)
def conv_quantized(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    quantization_type: str,
    quant_scale: Tensor,
    quant_bias: Tensor,
    nbits: int = 8,
    bias: Tensor | None = None,
    strides: Sequence[int] | None = None,
    pad_type: str = "valid",
    pad: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
) -> Tensor:
    # The weight has a byte for each element whatever `nbits` is, and the bias is not quantised.
    if quantization_type != "linear":
        raise Mil2OnnxError(f"only linear quantisation is defined, not {quantization_type!r}")
    if not 1 <= nbits <= 8:
        raise Mil2OnnxError(f"nbits must be from 1 to 8, not {nbits}")
    _spatial_rank(x, weight, groups)

    def per_filter(values: Tensor) -> Tensor:
        if values.size != 1:
            dims.same(values.size, weight.shape[0], "the number of scales or biases and the output channels")
        return b.reshape(b.cast(values, F32), [values.size] + [1] * (weight.rank - 1))

    filters = b.Add(b.Mul(b.cast(weight, F32), per_filter(quant_scale)), per_filter(quant_bias))
    bias = b.cast(bias, x.dtype) if bias else None
    return conv(b, x, b.cast(filters, x.dtype), bias, strides, pad_type, pad, dilations, groups)


@lowers("conv_transpose")
def conv_transpose(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    pad: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pad_type: str = "valid",
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
) -> Tensor:
    """The whole transposed convolution, cropped or extended at its edges to the size that is asked for."""
    rank = _spatial_rank(x, weight, groups)
    _check_bias(bias, weight.shape[1] * groups)
    strides = windows.per_axis("strides", strides, rank)
    dilations = windows.per_axis("dilations", dilations, rank)
    if output_shape is not None and len(output_shape) != x.rank:
        raise Mil2OnnxError(f"output_shape must have {x.rank} numbers")
    sizes, reaches = x.shape[2:], windows.reach(weight.shape[2:], dilations)
    whole = [(size - 1) * stride + span for size, stride, span in zip(sizes, strides, reaches)]
    if pad_type.lower() in ("same", "same_lower"):
        wanted = output_shape[2:] if output_shape else [size * stride for size, stride in zip(sizes, strides)]
        excess = [dims.maximum(have - want, 0) for have, want in zip(whole, wanted)]
        before = [windows.split_evenly(total, pad_type.lower())[0] for total in excess]
    else:
        amounts = windows.padding(pad_type, pad, sizes, reaches, strides)
        wanted = output_shape[2:] if output_shape else [have - sum(cut) for have, cut in zip(whole, amounts)]
        before = [cut[0] for cut in amounts]
    after = [have - start - want for have, start, want in zip(whole, before, wanted)]

    kernel = dims.static(weight.shape[2:])
    convolve = partial(
        b.ConvTranspose, strides=strides, dilations=dilations, group=groups, kernel_shape=kernel
    )
    starts, ends = dims.static(before), dims.static(after)
    # ONNX's attributes crop by fixed amounts, and extend only the end, by less than a stride.
    if starts and ends and min(starts) >= 0 and all(-end < stride for end, stride in zip(ends, strides)):
        pads, extra = [*starts, *(max(end, 0) for end in ends)], [max(-end, 0) for end in ends]
        return convolve(x, weight, bias, pads=pads, output_padding=extra if any(extra) else None)
    result = convolve(x, weight, pads=[0] * 2 * rank)
    result = windows.pad_spatial(b, result, [(-start, -end) for start, end in zip(before, after)])
    return b.Add(result, per_channel(b, bias, result)) if bias else result
