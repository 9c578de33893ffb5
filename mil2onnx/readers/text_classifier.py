"""What can be told of a Create ML text classifier from its parameters, whose layout is not published."""

import struct
from typing import NamedTuple

import numpy as np

_HEADER = struct.Struct("<24xII8xII")  # The offset and size of the weights, and those of the words.
_WEIGHT_BYTES = 8  # Three for a word's number, one for a label's, and a float.


class MaximumEntropySize(NamedTuple):
    words: int
    weights: int


def maximum_entropy_size(data: bytes) -> MaximumEntropySize | None:
    """A maximum-entropy model's size. None if a weight has no word, as after transfer learning."""
    if len(data) < _HEADER.size:
        return None
    weights_at, weights_size, words_at, words_size = _HEADER.unpack_from(data)
    weights, words = data[weights_at : weights_at + weights_size], data[words_at : words_at + words_size]
    if not weights or len(weights) % _WEIGHT_BYTES:
        return None
    numbers = np.frombuffer(weights, "<u4")[::2] & 0xFFFFFF
    if numbers.max() >= words.count(b"\0"):
        return None
    return MaximumEntropySize(len(np.unique(numbers)), len(numbers))
