"""Where a photo lies in a model's input."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mil2onnx.mil.types import Array

_SLACK = 0.01  # Of a pixel, so that a rounding error does not cost a whole one.


@dataclass(frozen=True, kw_only=True)
class Framing:
    """Where a photo lies in a model's input: a pixel's place there is `place * scale + offset`.

    Each pair is across, then down.
    """

    fit: str
    size: tuple[int, int]
    input_size: tuple[int, int]
    scale: tuple[float, float]
    offset: tuple[float, float]

    @classmethod
    def of(
        cls, fit: str, size: tuple[int, int], input_size: tuple[int, int], crop_fraction: float | None = None
    ) -> Self:
        """Places a photo. With `crop_fraction` it is scaled more, to whole pixels, and cut to its middle."""
        ratios = np.divide(input_size, size)
        if fit == "letterbox":
            shown = np.rint(ratios.min() * np.array(size)).clip(1)
            scale, offset = shown / size, (input_size - shown) // 2
        else:
            scale = np.full(2, ratios.max()) if fit == "crop" else ratios
            offset = np.minimum(input_size - scale * size, 0) / 2
            if crop_fraction:
                scale *= int(min(input_size) / crop_fraction + _SLACK) / min(input_size)
                shown = np.floor(scale * size + _SLACK)
                scale, offset = shown / size, 0 - (shown - input_size) // 2
        return cls(
            fit=fit,
            size=size,
            input_size=input_size,
            scale=tuple(scale.tolist()),
            offset=tuple(offset.tolist()),
        )

    def in_photo(self, corners: Array) -> Array:
        """Left, top, right and bottom, from the input's pixels to the photo's."""
        return np.asarray((corners - np.tile(self.offset, 2)) / np.tile(self.scale, 2))

    @property
    def extent(self) -> Array:
        """The left, top, right and bottom of the whole photo, in the input's pixels."""
        return np.concatenate([self.offset, np.multiply(self.size, self.scale) + self.offset])
