"""Helps a program show results as the commands do: safe text, sizes and shapes, and strict JSON."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mil2onnx.errors import counted, listing, printable, system_errors
from mil2onnx.limits import size_text
from mil2onnx.mil.shapes import shape_text

__all__ = ["counted", "json_ready", "listing", "printable", "shape_text", "size_text", "system_errors"]


def json_ready(value: Any) -> Any:
    """A result as lists, dicts and plain values. NaN and infinity, which JSON lacks, become strings."""
    if hasattr(value, "tolist"):  # NumPy is not imported for this.
        is_plain = (abs(value) < math.inf).all() if value.dtype.kind == "f" else value.dtype.kind != "O"
        return value.tolist() if is_plain else json_ready(value.tolist())
    if dataclasses.is_dataclass(value):
        return {each.name: json_ready(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [json_ready(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return str(value) if isinstance(value, Path) else value
