"""Resize and GridSample, in the modes that conversions use."""

import itertools
from typing import Any

import numpy as np

from mil2onnx.mil.types import Array


def resize(
    x: Array,
    _region: None,
    scales: Array | None,
    sizes: Array | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    if mode != "linear" and (mode, nearest_mode) != ("nearest", "floor"):
        raise NotImplementedError(f"it resizes in the mode {mode}")
    shape = sizes if scales is None else np.floor(scales * x.shape)
    assert shape is not None
    for axis, (old, new) in enumerate(zip(x.shape, map(int, shape))):
        if old == new:
            continue
        places, scale = np.arange(new), new / old if scales is None else scales[axis]
        positions = {
            "asymmetric": places / scale,
            "align_corners": places * (old - 1) / max(new - 1, 1),
            "half_pixel": (places + 0.5) / scale - 0.5,
        }[coordinate_transformation_mode].clip(0, old - 1)
        before = positions.astype(np.int64)
        y = x.take(before, axis)
        if mode == "linear":
            weights = (positions - before).reshape(-1, *[1] * (x.ndim - 1 - axis))
            y = y * (1 - weights) + x.take(np.minimum(before + 1, old - 1), axis) * weights
        x = y
    return x


def _positions(grid: Array, size: int, padding_mode: str, align_corners: int) -> Any:
    """A grid's coordinates, which run from -1 to 1 across the image, in pixels."""
    first, span = (0, size - 1) if align_corners else (-0.5, size)
    positions = (grid + 1) / 2 * span
    if padding_mode == "reflection" and span:
        positions = span - np.abs(positions % (2 * span) - span)
    return (positions + first).clip(*((-2, size + 1) if padding_mode == "zeros" else (0, size - 1)))


def grid_sample(
    x: Array, grid: Array, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: int = 0
) -> Array:
    if mode not in ("bilinear", "nearest"):
        raise NotImplementedError(f"it samples in the mode {mode}")
    height, width = x.shape[2:]
    neighbours = []  # For the rows and then the columns: each neighbour's index and weight.
    for axis, size in ((1, height), (0, width)):
        positions = _positions(grid[..., axis], size, padding_mode, align_corners)
        before = np.floor(positions)
        both = [(before, 1 - (positions - before)), (before + 1, positions - before)]
        # A conversion puts a nearest position on a pixel's centre, so none is a tie.
        neighbours.append(both if mode == "bilinear" else [(np.rint(positions), np.ones_like(before))])
    images, total = np.arange(len(x)).reshape(-1, 1, 1), np.zeros((*grid.shape[:3], x.shape[1]))
    for (row, row_weight), (column, column_weight) in itertools.product(*neighbours):
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        pixels = x[images, :, row.clip(0, height - 1).astype(int), column.clip(0, width - 1).astype(int)]
        total += np.where(is_inside[..., None], pixels, 0) * (row_weight * column_weight)[..., None]
    return np.moveaxis(total, -1, 1)
