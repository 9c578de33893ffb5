"""Passes a dictionary between stages. It is a vector, so both must agree on the key of each element."""

import math
from dataclasses import dataclass

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.graph.nodes import F64, I32, Tensor
from mil2onnx.interface import Port
from mil2onnx.mil.model import Feature
from mil2onnx.opsets.builder import Builder


@dataclass(frozen=True)
class Keys:
    """What the elements of a vector stand for. There are no names if it is not a dictionary."""

    names: tuple[str | int, ...] = ()
    absent_is_nan: bool = False
    is_input: bool = False  # If so, the caller's dictionary may have had other keys too.

    @classmethod
    def of(cls, feature: Feature | Port | None, is_input: bool = False) -> "Keys":
        return cls(feature.keys, feature.absent_is_nan, is_input) if feature else cls()


def with_keys_of(b: Builder, wanted: Feature, x: Tensor, given: Keys) -> Tensor:
    """`x`, which has the keys `given`, with an element for each key of `wanted`."""
    keys = tuple(b.labels) if b.roles.get(wanted.name) == "probabilities" else given.names
    if (keys, given.absent_is_nan) == (wanted.keys, wanted.absent_is_nan):
        return b.reshape(x, [len(keys)])
    name = printable(wanted.name)
    if not keys or isinstance(keys[0], str) != isinstance(wanted.keys[0], str):
        raise Mil2OnnxError(f"a stage takes '{name}' as a kind of dictionary that it is not")
    if given.is_input and (wanted.absent_is_nan or not set(wanted.keys) <= set(keys)):
        raise Mil2OnnxError(f"two stages read the dictionary '{name}', and they know different keys")
    absent = b.constant([math.nan if wanted.absent_is_nan else 0], F64)
    values = b.reshape(b.cast(x, F64), [len(keys)])
    if given.absent_is_nan:
        values = b.Where(b.IsNaN(values), absent, values)
    places = {key: place for place, key in enumerate(keys)}
    chosen = np.array([places.get(key, len(keys)) for key in wanted.keys], I32)
    return b.Gather(b.Concat(values, absent, axis=0), chosen)
