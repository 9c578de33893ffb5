"""The 8-bit steps that a calibrated model's values and weights are rounded to."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mil2onnx.graph import folding
from mil2onnx.graph.nodes import F32, I8, I32, Node
from mil2onnx.mil.types import Array
from mil2onnx.passes.rounding import LARGEST_IN_INTEGER_PRODUCT

STEPS = 255
_LARGEST_BIAS = 2**30  # In steps, which leaves half of an int32 for the sum of products.
# The value of each bin of a tally: every fp32 number whose low 16 bits are 0.
_BINS = (np.arange(1 << 16, dtype=np.uint32) << 16).view(F32)
_SHARES = 0.92 ** np.arange(28)  # The parts of the observed range that are tried, down to a tenth.
_CLIPPING_WEIGHT = 4  # Large values matter more than their share of the error, and other files have more.


@dataclass(frozen=True)
class Grid:
    """A byte stands for `(byte - zero) * scale`."""

    scale: float
    zero: int

    @classmethod
    def between(cls, low: float, high: float) -> Self:
        scale = (high - low) / STEPS
        return cls(scale, round(-low / scale))


class Tally:
    """What one value of a graph held over all samples: a histogram, and the mean of each channel."""

    def __init__(self) -> None:
        self._counts = np.zeros(len(_BINS), np.int64)
        self._means: list[Array] = []

    def add(self, array: Array) -> None:
        bins = np.ascontiguousarray(array, F32).reshape(-1).view(np.uint32) >> 16
        self._counts += np.bincount(bins, minlength=len(_BINS))
        if array.ndim > 2 and array.size:
            with np.errstate(all="ignore"):
                self._means.append(array.mean((0, *range(2, array.ndim))))

    @property
    def channel_means(self) -> Array:
        return np.asarray(np.mean(self._means, 0))

    def grid(self, floor: float = -np.inf) -> Grid | None:
        """The grid with the least error, or None if the values are all 0, or not all finite.

        Values below `floor` count as that.
        """
        values, counts = _BINS[self._counts > 0], self._counts[self._counts > 0]
        if not np.isfinite(values).all():
            return None
        values = np.maximum(values.astype(np.float64), floor)
        if np.abs(values).max(initial=0) < 1e-20:
            return None
        lows, highs = values.min(initial=0) * _SHARES[:, None], values.max(initial=0) * _SHARES[:, None]
        below = np.maximum(lows - values, 0) ** 2 @ counts
        above = np.maximum(values - highs, 0) ** 2 @ counts
        rounding = counts[values != 0].sum() * ((highs.T - lows) / STEPS) ** 2 / 12
        errors = _CLIPPING_WEIGHT * (below[:, None] + above) + rounding
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return Grid.between(lows[low].item(), highs[high].item())


@dataclass(frozen=True)
class Weights:
    """A convolution's weights in integers, with a scale for each output channel."""

    codes: Array
    scales: Array
    bias: Array  # In steps of the input's scale times the channel's.

    @classmethod
    def of(cls, conv: Node, grid: Grid, channel_means: Array) -> Self:
        """Rounds them for an input on this grid and with these means."""
        arrays = [folding.value_of(x) for x in conv.operands[1:]]
        (outputs, inputs), groups = arrays[0].shape[:2], conv.attributes["group"]
        weight = arrays[0].reshape(outputs, inputs, -1)
        bias = arrays[1].astype(np.float64) if arrays[1:] else np.zeros(outputs)
        is_depthwise = inputs == 1 and 1 < groups == outputs  # Its kernel multiplies in 16 bits.
        largest = 127 if is_depthwise else LARGEST_IN_INTEGER_PRODUCT
        scales = np.maximum(np.abs(weight).max((1, 2)) / largest, np.abs(bias) / grid.scale / _LARGEST_BIAS)
        scales = np.maximum(scales, 1e-15).astype(F32)
        codes = np.rint(weight / scales[:, None, None])
        # Rounding shifts each channel's mean, and the bias takes that back.
        means = np.repeat(channel_means.reshape(groups, inputs), outputs // groups, 0)
        bias -= ((codes * scales[:, None, None] - weight).sum(2) * means).sum(1)
        steps = np.rint(bias / scales / grid.scale).astype(I32)
        return cls(codes.astype(I8).reshape(arrays[0].shape), scales, steps)
