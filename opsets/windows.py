"""Strides, dilations and padding, for every op that slides a window."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import Tensor
from mil2onnx.mil.shapes import shape_text

from .builder import Builder

Padding = list[tuple[Dim, Dim]]  # Before and after each spatial axis.


def per_axis(name: str, values: Sequence[int] | None, count: int) -> list[int]:
    """Strides, dilations or kernel sizes: one positive number for each spatial axis."""
    values = [1] * count if values is None else list(values)
    if len(values) != count or min(values, default=0) < 1:
        raise Mil2OnnxError(f"{name} must be {count} positive numbers, not {shape_text(values)}")
    return values


def reach(kernel: Sequence[Dim], dilations: Sequence[int]) -> list[Dim]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]


def split_evenly(total: Dim, pad_type: str) -> tuple[Dim, Dim]:
    """Splits padding in two. The odd element goes after for "same", and before for "same_lower"."""
    half = total // 2
    return (half, total - half) if pad_type == "same" else (total - half, half)


def padding(
    pad_type: str,
    pad: Sequence[int] | None,
    sizes: Sequence[Dim],
    reaches: Sequence[Dim],
    strides: Sequence[int],
) -> Padding:
    pad_type = pad_type.lower()
    if pad_type == "valid" or (pad_type == "custom" and pad is None):
        return [(0, 0)] * len(sizes)
    if pad_type == "custom" and pad is not None:
        if len(pad) != 2 * len(sizes):
            raise Mil2OnnxError(f"pad must be {2 * len(sizes)} numbers, not {shape_text(pad)}")
        return list(zip(pad[::2], pad[1::2]))
    if pad_type not in ("same", "same_lower"):
        raise Mil2OnnxError(f"unknown pad_type {pad_type!r}")
    return [
        split_evenly(dims.maximum((dims.ceil_div(size, stride) - 1) * stride + span - size, 0), pad_type)
        for size, span, stride in zip(sizes, reaches, strides, strict=True)
    ]


def onnx_pads(amounts: Padding) -> list[Dim]:
    return [before for before, _ in amounts] + [after for _, after in amounts]


def pad_spatial(b: Builder, x: Tensor, amounts: Padding, value: float | None = None) -> Tensor:
    return b.Pad(x, onnx_pads([(0, 0)] * (x.rank - len(amounts)) + amounts), value)


def as_attribute(
    b: Builder, x: Tensor, amounts: Padding, value: float | None = None
) -> tuple[Tensor, list[int]]:
    """The input and `pads` for an ONNX op. Padding that the attribute cannot say is done beforehand."""
    pads = dims.static(onnx_pads(amounts))
    if pads is None or min(pads) < 0:
        return pad_spatial(b, x, amounts, value), [0] * 2 * len(amounts)
    return x, list(pads)
