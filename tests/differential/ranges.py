"""How large the values and tensors of a program may be. One that goes beyond is not generated."""

from dataclasses import dataclass

import numpy as np

from mil2onnx.mil.types import DType
from tests.differential.reference import require


@dataclass(frozen=True, kw_only=True)
class Ranges:
    """Only a mask goes beyond the largest value, and only downwards."""

    largest: float = 1e4  # Well inside the range of fp16.
    largest_fp32: float = 1e4
    most_elements: int = 100_000

    def is_mask(self, array, dtype):
        return array.min() < -self._largest(dtype)

    def check(self, array, dtype, operands):
        require(array.ndim <= 5 and array.size <= self.most_elements)
        if array.size == 0 or array.dtype == bool:
            return
        low, high, largest = array.min(), array.max(), self._largest(dtype)
        require(high <= largest and (low >= -largest or _lowest(operands) <= -largest))
        if dtype == DType.fp32 and low < -largest:  # The reference would not overflow where fp32 does.
            require((array[np.isfinite(array)] >= np.finfo(np.float32).min).all())
        if array.dtype.kind == "i":
            require(dtype.bounds()[0] <= low and high <= dtype.bounds()[1])

    def _largest(self, dtype):
        return self.largest_fp32 if dtype == DType.fp32 else self.largest


def _lowest(operands):
    return min((x.min() for x in operands if isinstance(x, np.ndarray) and x.size), default=0)


MILD = Ranges()
EXTREME = Ranges(largest=6e4, largest_fp32=1e30)
LONG = Ranges(largest=6e4, largest_fp32=1e30, most_elements=4_000_000)
