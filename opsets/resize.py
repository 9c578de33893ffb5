"""Changing the size of a tensor's last axes."""

import math
from collections.abc import Sequence

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, I64, Tensor
from mil2onnx.spelling import require_choice

from .builder import Builder
from .registry import lowers
from .shaping import counted_items

SAMPLING_MODES = ("DEFAULT", "STRICT_ALIGN_CORNERS", "ALIGN_CORNERS", "OFFSET_CORNERS", "UNALIGN_CORNERS")
_ONNX_MODES = {
    "DEFAULT": "asymmetric",
    "STRICT_ALIGN_CORNERS": "align_corners",
    "UNALIGN_CORNERS": "half_pixel",
}
_EXACT_IN_FP32 = 1 << 24
_FLOOR = "FLOOR"  # A mode of our own: a sample's position is rounded down, and not to the nearest element.


def _grid(mode: str, size: Dim, count: Dim) -> tuple[Dim, Dim, Dim]:
    """(step, first, unit): sample i lies at (step * i + first) / unit. Integers keep ties exact."""
    gaps, span = dims.maximum(count - 1, 1), dims.maximum(size - 1, 1)
    return {
        "DEFAULT": (size, 0, count),
        "STRICT_ALIGN_CORNERS": (size - 1, 0, gaps),
        "ALIGN_CORNERS": (2 * (size - 1), (size - 1) * dims.maximum(2 - count, 0), 2 * gaps),
        "OFFSET_CORNERS": (2 * span, span, 2 * count),
        "UNALIGN_CORNERS": (2 * size, size - count, 2 * count),
        _FLOOR: (2 * size, -count, 2 * count),
    }[mode]


def _sample_axis(b: Builder, x: Tensor, axis: int, count: Dim, mode: str, is_linear: bool) -> Tensor:
    size = x.shape[axis]
    if size == count and mode != "OFFSET_CORNERS":
        return x
    step, first, unit = _grid(mode, size, count)
    places = b.Min(b.Max(b.Add(b.Mul(b.arange(count), step), first), 0), (size - 1) * unit)
    if not is_linear:
        return b.Gather(x, b.Div(b.Add(b.Mul(places, 2), unit), 2 * unit), axis=axis)
    below = b.Div(places, unit)
    share = b.Div(b.cast(b.Sub(places, b.Mul(below, unit)), F32), unit)
    share = b.reshape(b.cast(share, x.dtype), [count] + [1] * (x.rank - 1 - axis))
    low, high = (b.Gather(x, index, axis=axis) for index in (below, b.Min(b.Add(below, 1), size - 1)))
    return b.Add(b.Mul(low, b.Sub(1, share)), b.Mul(high, share))


def _whole_factor(new: Dim, old: Dim) -> Dim | None:
    """new / old if it is whole. The usual factors are tried, as sizes cannot be divided by a sum."""
    usual = (factor for factor in range(1, 17) if new == old * factor)
    return next(usual, dims.exact_quotient(new, old))


def _resized(b: Builder, x: Tensor, sizes: Sequence[Dim], mode: str, is_linear: bool) -> Tensor:
    if x.rank < len(sizes) or any(dims.high(size) < 1 for size in sizes):
        raise Mil2OnnxError(f"{x} cannot be resized to {list(sizes)}")
    shape = (*x.shape[: x.rank - len(sizes)], *sizes)
    if mode == "ALIGN_CORNERS" and all(dims.low(n) > 1 or n == m for n, m in zip(shape, x.shape)):
        mode = "STRICT_ALIGN_CORNERS"
    factors = [_whole_factor(new, old) for new, old in zip(shape[-2:], x.shape[-2:])]
    scales = [float(factor) for factor in factors if isinstance(factor, int) and factor <= _EXACT_IN_FP32]
    # ONNX computes positions in floats, so its nearest mode is exact only for whole factors.
    suits_onnx = (
        mode in _ONNX_MODES if is_linear else len(scales) == 2 and mode in (_FLOOR, "UNALIGN_CORNERS")
    )
    if not (suits_onnx and x.is_float and x.rank >= 2 and shape[:-2] == x.shape[:-2]):
        for axis in range(x.rank - len(sizes), x.rank):
            x = _sample_axis(b, x, axis, shape[axis], mode, is_linear)
        return x
    images = x if x.rank == 4 else b.reshape(x, [1, dims.product(x.shape[:-2]), *x.shape[-2:]])
    result = (*images.shape[:2], *shape[-2:])
    (resized,) = b.emit(
        "Resize",
        [images, None, [1.0, 1.0, *scales]] if len(scales) == 2 else [images, None, None, list(result)],
        {"mode": "linear", "coordinate_transformation_mode": _ONNX_MODES[mode]}
        if is_linear
        else {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        [(x.dtype, result)],
    )
    return b.reshape(resized, shape)


def _scaled_sizes(b: Builder, x: Tensor, *factors: float) -> list[Dim]:
    if x.rank < 3 or not all(0 < factor < math.inf for factor in factors):
        raise Mil2OnnxError("x needs a rank of at least 3, and the scale factors must be positive")
    sizes: list[Dim] = []
    declared = (b.result_shape() or (None, None))[-2:]
    for size, factor, stated in zip(x.shape[-2:], factors, declared):
        numerator, denominator = factor.as_integer_ratio()
        if denominator <= 64:
            sizes.append(size * numerator // denominator)
        elif isinstance(size, int):
            # coremltools multiplies in fp32 or fp64, depending on its NumPy, so accept either result.
            sizes.append(stated if stated == math.floor(size * factor) else int(np.float32(size * factor)))
        else:
            sizes.append(dims.maximum(b.items(b.cast(b.Mul(b.tensor([size], F32), factor), I64))[0], 1))
    return sizes


@lowers(
    "upsample_nearest_neighbor", limits="Takes element `floor(i * size / new_size)`, as Core ML's CPU does."
)
def upsample_nearest_neighbor(
    b: Builder, x: Tensor, scale_factor_height: float = 1, scale_factor_width: float = 1
) -> Tensor:
    return _resized(
        b, x, _scaled_sizes(b, x, float(scale_factor_height), float(scale_factor_width)), _FLOOR, False
    )


@lowers("upsample_bilinear")
def upsample_bilinear(
    b: Builder,
    x: Tensor,
    scale_factor_height: float = 1,
    scale_factor_width: float = 1,
    align_corners: bool = True,
    half_pixel_centers: bool | None = None,
) -> Tensor:
    if align_corners and half_pixel_centers:
        raise Mil2OnnxError("align_corners and half_pixel_centers exclude each other")
    unaligned = "DEFAULT" if half_pixel_centers is False else "UNALIGN_CORNERS"
    sizes = _scaled_sizes(b, x, float(scale_factor_height), float(scale_factor_width))
    return _resized(b, x, sizes, "STRICT_ALIGN_CORNERS" if align_corners else unaligned, True)


@lowers("resize_nearest_neighbor", limits="Samples at pixel centres, as Core ML and TensorFlow 2 do.")
def resize_nearest_neighbor(b: Builder, x: Tensor, target_size_height: int, target_size_width: int) -> Tensor:
    return _resized(b, x, [target_size_height, target_size_width], "UNALIGN_CORNERS", False)


@lowers("resize_bilinear")
def resize_bilinear(
    b: Builder,
    x: Tensor,
    target_size_height: int = 1,
    target_size_width: int = 1,
    sampling_mode: str = "DEFAULT",
) -> Tensor:
    require_choice("sampling_mode", sampling_mode, SAMPLING_MODES)
    return _resized(b, x, [target_size_height, target_size_width], sampling_mode, True)


@lowers(
    "resize",
    since="ios17",
    limits="`LINEAR` on integers is refused, as its rounding is unspecified. `NEAREST_NEIGHBOR` is "
    "`resize_nearest_neighbor` in the `DEFAULT` and `UNALIGN_CORNERS` modes. It is refused in the others, as "
    "nothing says how they round.",
)
def resize(
    b: Builder,
    x: Tensor,
    shape: Tensor,
    resized_dims: int,
    interpolation_mode: str = "LINEAR",
    sampling_mode: str = "DEFAULT",
) -> Tensor:
    require_choice("interpolation_mode", interpolation_mode, ("LINEAR", "NEAREST_NEIGHBOR"))
    require_choice("sampling_mode", sampling_mode, SAMPLING_MODES)
    is_linear = interpolation_mode == "LINEAR"
    if not 0 <= resized_dims <= min(dims.high(shape.size), x.rank):
        raise Mil2OnnxError(f"resized_dims, {resized_dims}, exceeds the length of shape or the rank of {x}")
    if is_linear and not x.is_float:
        raise Mil2OnnxError("how interpolated integers are rounded is unspecified")
    if not is_linear and sampling_mode not in ("DEFAULT", "UNALIGN_CORNERS"):
        raise Mil2OnnxError(f"which element NEAREST_NEIGHBOR takes with {sampling_mode} is unspecified")
    wanted = counted_items(b, b.slice(shape, 0, shape.size - resized_dims), resized_dims)
    pairs = zip(wanted, x.shape[x.rank - resized_dims :])
    # A 0 keeps the old size. The new one may be symbolic, so that is written as arithmetic.
    sizes = [dims.maximum(new, old * dims.maximum(1 - dims.maximum(new, 0), 0)) for new, old in pairs]
    return _resized(b, x, sizes, sampling_mode if is_linear else "UNALIGN_CORNERS", is_linear)
