"""Between a dictionary and the vector, with a place for each key, that a converted model has for it."""

import functools
import math
import reprlib
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable, warn
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.types import Array


@functools.lru_cache(maxsize=8)
def places(keys: tuple[str | int, ...]) -> dict[str, int]:
    """The place of each key, by the key as text, since JSON has no other keys."""
    return {str(key): place for place, key in enumerate(keys)}


def with_name(interface: Interface, given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The inputs by name. A model whose only input is a dictionary also takes that dictionary alone."""
    if len(interface.inputs) != 1:
        return given
    (port,) = interface.inputs
    is_bare = port.keys and given and all(isinstance(value, Real) for value in given.values())
    return {port.name: given} if is_bare else given


def to_vector(port: Port, entries: Mapping[Any, Any]) -> Array:
    """Keys that the model does not know are ignored, as in Core ML."""
    known, name = places(port.keys), printable(port.name)
    vector = np.full(len(port.keys), np.nan if port.absent_is_nan else 0.0)
    for key, value in entries.items():
        if not isinstance(value, Real) or (isinstance(value, int) and value.bit_length() > 64):
            raise Mil2OnnxError(f"input '{name}' needs a number for {key!r}, not {reprlib.repr(value)}")
        if str(key) in known:
            vector[known[str(key)]] = value
    if entries and not any(str(key) in known for key in entries):
        message = f"input '{name}' was given none of its keys, which are {listing(port.keys, most=5)}"
        warn(message)
    return vector.reshape([1] * (len(port.shape) - 1) + [-1])


def to_vectors(port: Port, keys: Sequence[str], values: Array) -> Array:
    """A vector for each row of `values`, which has a column for each of the keys. NaN is an absent key."""
    absent = np.nan if port.absent_is_nan else 0.0
    vectors = np.full((len(values), len(port.keys)), absent)
    known = places(port.keys)
    vectors[:, [known[key] for key in keys]] = np.where(np.isnan(values), absent, values)
    return vectors.reshape(len(values), *[1] * (len(port.shape) - 1), -1)


def from_vectors(port: Port, vectors: Array) -> Any:
    """A dictionary for one vector, and lists of them for more."""
    if vectors.ndim > 1:
        return [from_vectors(port, each) for each in vectors]
    is_absent = math.isnan if port.absent_is_nan else lambda value: value == 0
    return {key: value for key, value in zip(port.keys, vectors.tolist()) if not is_absent(value)}
