"""Pooling, 1-D to 3-D. ONNX's `ceil_mode` has changed between releases, so padding stands in for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, Tensor

from . import windows
from .builder import Builder
from .padding import padded
from .registry import lowers

_LIMITS = "The result for a window that holds no element of the input is undefined."


@dataclass
class _Windows:
    kernel: list[int]
    strides: list[int]
    padding: windows.Padding
    overhang: list[Dim]  # How far `ceil_mode` lets the last window reach past the padding.
    counts: list[Dim] | None  # How many windows there are, where `ceil_mode` may drop one.

    @property
    def border(self) -> windows.Padding:
        return [(before, after + more) for (before, after), more in zip(self.padding, self.overhang)]

    @property
    def pads(self) -> list[int] | None:
        """The border as ONNX's attribute, which must be constant and narrower than the kernel."""
        pads = dims.static(windows.onnx_pads(self.border))
        return list(pads) if pads and all(0 <= n < size for n, size in zip(pads, self.kernel * 2)) else None


def _windows(
    x: Tensor,
    kernel_sizes: Sequence[int],
    strides: Sequence[int] | None,
    pad_type: str,
    pad: Sequence[int] | None,
    ceil_mode: bool,
) -> _Windows:
    if not 3 <= x.rank <= 5:
        raise Mil2OnnxError(f"x must have a rank from 3 to 5, and is {x}")
    kernel = windows.per_axis("kernel_sizes", kernel_sizes, x.rank - 2)
    steps = windows.per_axis("strides", strides, x.rank - 2)
    padding = windows.padding(pad_type, pad, x.shape[2:], kernel, steps)
    if not ceil_mode:
        return _Windows(kernel, steps, padding, [0] * len(kernel), None)
    overhang, counts = [], []
    for size, span, step, (before, after) in zip(x.shape[2:], kernel, steps, padding):
        count = dims.ceil_div(size + before + after - span, step) + 1
        if before + after != 0:  # A last window that would start in the padding is dropped.
            count = dims.maximum(count - 1, dims.minimum(count, dims.ceil_div(size + before, step)))
        overhang.append(dims.maximum((count - 1) * step + span - size - before - after, 0))
        counts.append(count)
    return _Windows(kernel, steps, padding, overhang, counts)


def _pool(b: Builder, op: str, x: Tensor, where: _Windows, fill: float, **attributes: int) -> Tensor:
    pads = where.pads
    if pads is None:
        x = padded(b, x, [amount for pair in where.border for amount in pair], value=b.tensor(fill, x.dtype))
    window = {"kernel_shape": where.kernel, "strides": where.strides, "pads": pads or [0, 0] * (x.rank - 2)}
    (result,) = b.emit(op, [x], window | attributes)
    for axis, count in enumerate(where.counts or (), 2):
        result = b.slice(result, axis, 0, count)
    return result


@lowers("max_pool", limits=_LIMITS)
def max_pool(
    b: Builder,
    x: Tensor,
    kernel_sizes: Sequence[int],
    pad_type: str,
    strides: Sequence[int] | None = None,
    pad: Sequence[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    return _pool(b, "MaxPool", x, _windows(x, kernel_sizes, strides, pad_type, pad, ceil_mode), -math.inf)


@lowers(
    "avg_pool",
    limits=f"{_LIMITS} The overhang of `ceil_mode` counts as padding, as in Core ML and unlike PyTorch.",
)
def avg_pool(
    b: Builder,
    x: Tensor,
    kernel_sizes: Sequence[int],
    pad_type: str,
    strides: Sequence[int] | None = None,
    pad: Sequence[int] | None = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Tensor:
    # Core ML takes the overhang of `ceil_mode` for padding, where PyTorch never counts it.
    where = _windows(x, kernel_sizes, strides, pad_type, pad, ceil_mode)
    if where.pads is not None and (exclude_padding_from_average or not any(where.pads)):
        return _pool(b, "AveragePool", x, where, 0)
    mean = _pool(b, "AveragePool", x, where, 0, count_include_pad=1)
    if not exclude_padding_from_average:
        return mean
    ones = b.full([1, 1, *x.shape[2:]], 1, x.dtype)
    return b.Div(mean, _pool(b, "AveragePool", ones, where, 0, count_include_pad=1))


@lowers("l2_pool")
def l2_pool(
    b: Builder,
    x: Tensor,
    kernel_sizes: Sequence[int],
    pad_type: str,
    strides: Sequence[int] | None = None,
    pad: Sequence[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    # Not LpPool, which only the CPU provider has. In fp32, as squares overflow fp16.
    where, x = _windows(x, kernel_sizes, strides, pad_type, pad, ceil_mode), b.cast(x, F32)
    mean = _pool(b, "AveragePool", b.Mul(x, x), where, 0, count_include_pad=1)
    return b.Sqrt(b.Mul(mean, math.prod(where.kernel)))
