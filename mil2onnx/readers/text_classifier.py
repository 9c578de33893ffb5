"""What can be told of a Create ML text classifier from its parameters, whose layout is not published."""

import plistlib
import struct
from typing import NamedTuple

# The size of the settings, which follow the header; the size of the weights; the words' offset and size.
_HEADER = struct.Struct("<20xI4xI8xII8x")
_WEIGHT_BYTES = 8  # A word's number, a label's number and a float.
_MOST_SETTINGS_BYTES = 4096
_MAXIMUM_ENTROPY = 0


class MaximumEntropySize(NamedTuple):
    words: int
    weights: int


def maximum_entropy_size(data: bytes) -> MaximumEntropySize | None:
    """None for a classifier of any other algorithm, and for damaged data."""
    if len(data) < _HEADER.size:
        return None
    settings_size, weights_size, words_at, words_size = _HEADER.unpack_from(data)
    settings = data[_HEADER.size : _HEADER.size + min(settings_size, _MOST_SETTINGS_BYTES)]
    if _model_type(settings) != _MAXIMUM_ENTROPY or max(weights_size, words_at + words_size) > len(data):
        return None
    words = data[words_at : words_at + words_size].split(b"\0")
    return MaximumEntropySize(sum(map(bool, words)), weights_size // _WEIGHT_BYTES)


def _model_type(settings: bytes) -> object:
    try:
        return plistlib.loads(settings, fmt=plistlib.FMT_BINARY)["ModelType"]
    except (LookupError, MemoryError, RecursionError, TypeError, ValueError):
        return None
