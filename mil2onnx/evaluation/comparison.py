"""How close one array is to another."""

import math
from dataclasses import dataclass

import numpy as np

from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array


@dataclass(frozen=True)
class Comparison:
    name: str
    passed: bool
    snr_db: float | None = None  # None where the values are not numbers of one shape.
    max_error: float | None = None
    note: str | None = None


def compare(name: str, actual: Array, expected: Array, min_snr: float) -> Comparison:
    """Floats must reach `min_snr`, and agree on NaNs and infinities. Other values must be equal."""
    if actual.shape != expected.shape and not actual.size == expected.size == 1:
        return Comparison(
            name, False, note=f"shape {shape_text(actual.shape)}, not {shape_text(expected.shape)}"
        )
    actual, expected = actual.ravel(), expected.ravel()
    if {actual.dtype.kind, expected.dtype.kind} - set("biuf"):
        differing = np.count_nonzero(actual.astype(str) != expected.astype(str))
        return Comparison(name, not differing, note=f"{differing} differ" if differing else "equal")
    got, want = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(want)
    both_nan = np.isnan(got) & np.isnan(want)
    strays = np.count_nonzero(~finite & ~both_nan & (got != want))
    errors = got[finite] - want[finite]
    largest = float(np.abs(errors).max(initial=0))
    # Masks hold a huge negative number, beside which no error would show.
    signal, noise = (
        np.linalg.norm(want[finite & ((np.abs(want) < 1e30) | (got != want))]),
        np.linalg.norm(errors),
    )
    snr = math.inf if not noise else 20 * math.log10(signal / noise) if signal else -math.inf
    passed, note = bool(snr >= min_snr if actual.dtype.kind == "f" else not largest), None
    if strays:
        passed, note = False, f"{strays} NaN or infinite on one side only"
    elif both_nan.any():
        passed, note = passed and not both_nan.all(), f"{np.count_nonzero(both_nan)} NaN on both sides"
    elif largest and actual.dtype.kind != "f":
        note = f"{np.count_nonzero(errors)} integers differ"
    return Comparison(name, passed, snr, largest, note)
