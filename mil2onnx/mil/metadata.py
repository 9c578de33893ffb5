"""Reads a model's user metadata, in which every value is text."""

import ast
import warnings
from collections.abc import Mapping
from typing import Any

# How the model's maker fitted photos.
FIT, CROP_FRACTION, RESAMPLE = "fit", "crop_fraction", "resample"
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # In the order of Pillow's numbers.

HOP = "hop"  # How many new samples each window of a recording has.

# Values of Ultralytics' keys "task" and "head".
BOX_TASKS = ("detect", "segment", "pose", "obb")
DETR_HEAD = "RTDETRDecoder"

_LONGEST_LITERAL = 1 << 20  # Characters.


def literal(metadata: Mapping[str, str], key: str, kind: type) -> Any:
    """The value, if it is a Python literal of this kind, and otherwise None."""
    text = metadata.get(key, "")
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text) if len(text) <= _LONGEST_LITERAL else None
    except (SyntaxError, TypeError, ValueError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, kind) else None


def class_names(metadata: Mapping[str, str]) -> list[str]:
    """The classes that Ultralytics' key "names" lists, if it has them all."""
    names = literal(metadata, "names", dict) or dict(enumerate(literal(metadata, "names", list) or ()))
    return [str(names[index]) for index in range(len(names))] if set(names) == set(range(len(names))) else []
