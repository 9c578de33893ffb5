"""Turns whatever was given for a model's inputs into arrays: values, text, files, photos and recordings."""

import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.media import dictionaries
from mil2onnx.media.context import Context
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.input_kind import Loaded
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions
from mil2onnx.runtime import feeds


def load_all(interface: Interface, given: Mapping[str, Any], options: InputOptions) -> dict[str, Loaded]:
    """Reads files, fits photos and resamples recordings. What was loaded before stays as it is."""
    ports = {port.name: port for port in interface.inputs}
    if not isinstance(given, Mapping):
        raise Mil2OnnxError(f"inputs are given as a dict by name; the model's are {listing(ports)}")
    given = dictionaries.with_name(interface, given)
    if unknown := [name for name in given if name not in ports]:
        raise Mil2OnnxError(f"unknown input {listing(unknown)}; the model's inputs are {listing(ports)}")
    return {name: _load(value, ports[name], interface, options) for name, value in given.items()}


def array_likes(interface: Interface, loaded: Mapping[str, Loaded]) -> dict[str, Any]:
    """Each loaded input in its port's layout. Its type and shape are not checked yet."""
    ports = {port.name: port for port in interface.inputs}
    return {name: each.to_array(each.content, ports[name]) for name, each in loaded.items()}


def arrays(interface: Interface, given: Mapping[str, Any], options: InputOptions) -> dict[str, Array]:
    """Each given input as an array that the model accepts."""
    return feeds.fit_given(interface, array_likes(interface, load_all(interface, given, options)))


def context_of_inputs(interface: Interface, loaded: Mapping[str, Loaded], options: InputOptions) -> Context:
    """What results need of the inputs: the sample rate, and the photos of the first that has any."""
    values = [loaded[port.name] for port in interface.inputs if port.name in loaded]
    photos = next((each.photos for each in values if each.photos), ())
    return Context(photos=photos, sample_rate=options.sample_rate or interface.sample_rate)


def _load(value: Any, port: Port, interface: Interface, options: InputOptions) -> Loaded:
    if isinstance(value, np.ndarray):
        return Loaded(value)
    if isinstance(value, Loaded):
        return value
    from mil2onnx.media.kinds import KINDS  # A run on arrays does not wait for Pillow.

    if isinstance(value, str):
        value = _meaning_of(value, port)
    elif isinstance(value, os.PathLike | io.IOBase):
        value = InputFile.at(value)
    return next(kind for kind in KINDS if kind.recognises(value, port)).load(value, port, interface, options)


def _meaning_of(text: str, port: Port) -> Any:
    """What typed text stands for. The port's type decides: a string input never takes it for a path."""
    from mil2onnx.media import literals

    takes_text, takes_list = port.dtype == "object", any(size != 1 for size in port.shape)
    if takes_text and not (takes_list and text.lstrip().startswith("[")):
        return np.array(text, object)
    try:
        return literals.parse(text)
    except ValueError as error:
        problem = printable(str(error))
    path = os.path.expanduser(text)  # noqa: PTH111 (a shell leaves a ~ after "=" alone)
    if not takes_text and os.path.lexists(path):
        return InputFile.at(path)
    if literals.looks_nested(text):
        raise Mil2OnnxError(f"cannot read the value of {printable(port.name)!r}: {problem}")
    raise Mil2OnnxError(
        f"{text[:200]!r} is neither a file that exists nor a value such as 5 or [[1, 2]]"
        + feeds.text_advice(port)
    )
