"""How close one array is to another."""

import math
from dataclasses import dataclass

import numpy as np

from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array

SAME_PRECISION_DB = 60.0
HALF_PRECISION_DB = 35.0  # Where either side may have rounded to fp16.
ONE_SIDED = "NaN or infinite on one side only"
_MASK_MAGNITUDE = 1e30  # Masks hold a huge negative number, beside which no error would show.


@dataclass(frozen=True, kw_only=True)
class Comparison:
    name: str
    passed: bool
    snr_db: float | None = None  # None where the values are not numbers of one shape, or there are none.
    max_error: float | None = None
    note: str | None = None
    cosine: float | None = None  # None too where either side is all zeros.
    values: int = 0  # How many were compared.


def compare(name: str, actual: Array, expected: Array, min_snr: float) -> Comparison:
    """Compares two outputs. Floats must reach `min_snr` and agree on non-finite values; others be equal."""
    if actual.shape != expected.shape and not (actual.size == 1 and expected.size == 1):
        note = f"shape {shape_text(actual.shape)}, not {shape_text(expected.shape)}"
        return Comparison(name=name, passed=False, note=note)
    if not actual.size:
        return Comparison(name=name, passed=True, note="empty on both sides")
    if actual.dtype.kind in "biuf" and expected.dtype.kind in "biuf":
        return _compare_numbers(name, actual.ravel(), expected.ravel(), min_snr)
    differing = np.count_nonzero(actual.ravel().astype(str) != expected.ravel().astype(str))
    note = f"{differing} differ" if differing else "equal"
    return Comparison(name=name, passed=not differing, note=note, values=actual.size)


def _compare_numbers(name: str, actual: Array, expected: Array, min_snr: float) -> Comparison:
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(want)
    both_nan = np.isnan(got) & np.isnan(want)
    strays = np.count_nonzero(~finite & ~both_nan & (got != want))
    counts = finite & ((np.abs(want) < _MASK_MAGNITUDE) | (got != want))
    got, want = got[counts], want[counts]
    errors = got - want
    largest, snr = float(np.abs(errors).max(initial=0)), _snr(want, errors)
    is_float = actual.dtype.kind == "f"
    passed, note = snr >= min_snr if is_float else not largest, None
    if strays:
        passed, note = False, f"{strays} {ONE_SIDED}"
    elif both_nan.any():
        passed, note = passed and not both_nan.all(), f"{np.count_nonzero(both_nan)} NaN on both sides"
    elif largest and not is_float:
        note = f"{np.count_nonzero(errors)} integers differ"
    lengths = np.linalg.norm(got) * np.linalg.norm(want)
    cosine = float(np.clip(got @ want / lengths, -1, 1)) if lengths else None
    return Comparison(
        name=name, passed=passed, snr_db=snr, max_error=largest, note=note, cosine=cosine, values=actual.size
    )


def _snr(signal: Array, noise: Array) -> float:
    if not noise.any():
        return math.inf
    if not signal.any():
        return -math.inf
    return 20 * math.log10(np.linalg.norm(signal) / np.linalg.norm(noise))
