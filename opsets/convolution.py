"""Convolutions, 1-D to 3-D."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import Tensor

from . import windows
from .activations import per_channel
from .builder import Builder
from .registry import lowers


def _spatial_rank(x: Tensor, weight: Tensor, groups: int) -> int:
    if not 3 <= x.rank == weight.rank <= 5:
        raise Mil2OnnxError(f"x and weight must have one rank, from 3 to 5, and are {x} and {weight}")
    if groups < 1 or (isinstance(weight.shape[0], int) and weight.shape[0] % groups):
        raise Mil2OnnxError(f"a weight of {weight} cannot be divided into {groups} groups")
    return x.rank - 2


def _check_bias(bias: Tensor | None, result: Tensor) -> Tensor:
    if bias and bias.shape != result.shape[1:2] and dims.static(bias.shape + result.shape[1:2]):
        raise Mil2OnnxError(f"a bias of {bias} does not suit {result.shape[1]} channels")
    return result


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
    strides, dilations = (
        windows.per_axis("strides", strides, rank),
        windows.per_axis("dilations", dilations, rank),
    )
    amounts = windows.padding(pad_type, pad, x.shape[2:], windows.reach(weight.shape[2:], dilations), strides)
    x, pads = windows.as_attribute(b, x, amounts)
    kernel = dims.static(weight.shape[2:])
    result = b.Conv(
        x, weight, bias, strides=strides, pads=pads, dilations=dilations, group=groups, kernel_shape=kernel
    )
    return _check_bias(bias, result)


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
    strides, dilations = (
        windows.per_axis("strides", strides, rank),
        windows.per_axis("dilations", dilations, rank),
    )
    reaches = windows.reach(weight.shape[2:], dilations)
    whole = [(size - 1) * stride + span for size, stride, span in zip(x.shape[2:], strides, reaches)]
    if output_shape is not None and len(output_shape) != x.rank:
        raise Mil2OnnxError(f"output_shape must have {x.rank} numbers")
    if pad_type.lower() in ("same", "same_lower"):
        wanted = (
            output_shape[2:]
            if output_shape
            else [size * stride for size, stride in zip(x.shape[2:], strides)]
        )
        excess = [dims.maximum(have - want, 0) for have, want in zip(whole, wanted)]
        before = [windows.split_evenly(total, pad_type.lower())[0] for total in excess]
    else:
        amounts = windows.padding(pad_type, pad, x.shape[2:], reaches, strides)
        wanted = output_shape[2:] if output_shape else [have - sum(cut) for have, cut in zip(whole, amounts)]
        before = [cut[0] for cut in amounts]
    after = [have - start - want for have, start, want in zip(whole, before, wanted)]

    attributes = {
        "strides": strides,
        "dilations": dilations,
        "group": groups,
        "kernel_shape": dims.static(weight.shape[2:]),
    }
    starts, ends = dims.static(before), dims.static(after)
    if (
        starts is not None
        and ends is not None
        and min(starts) >= 0
        and all(-e < s for e, s in zip(ends, strides))
    ):
        extra = [max(-end, 0) for end in ends]
        pads = [*starts, *(max(end, 0) for end in ends)]
        result = b.ConvTranspose(
            x, weight, bias, pads=pads, output_padding=extra if any(extra) else None, **attributes
        )
        return _check_bias(bias, result)
    result = b.ConvTranspose(x, weight, pads=[0] * 2 * rank, **attributes)
    result = windows.pad_spatial(b, result, [(-start, -end) for start, end in zip(before, after)])
    return _check_bias(bias, b.Add(result, per_channel(b, bias, result)) if bias else result)
