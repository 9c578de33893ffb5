"""Turns whatever was given for an input into something like an array: a file, a photo, a recording."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.media import (
    array_files,
    dictionaries,
    photo_files,
    photo_inputs,
    predictions,
    recording_files,
    recording_inputs,
    table_files,
    table_inputs,
)
from mil2onnx.media.context import Photo
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.recording_files import Recording
from mil2onnx.media.table_files import Table
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import Array
from mil2onnx.runtime.input_settings import InputSettings


@dataclass(frozen=True)
class FittedPhotos:
    tensor: Array
    photos: tuple[Photo, ...]


def load_all(interface: Interface, given: Mapping[str, Any], settings: InputSettings) -> dict[str, Any]:
    """Reads files, fits photos and resamples recordings. What was loaded before stays as it is."""
    ports = {port.name: port for port in interface.inputs}
    if not isinstance(given, Mapping):
        raise Mil2OnnxError(f"inputs are given as a dict by name; the model's are {listing(ports)}")
    given = dictionaries.with_name(interface, given)
    if unknown := [name for name in given if name not in ports]:
        raise Mil2OnnxError(f"unknown input {listing(unknown)}; the model's inputs are {listing(ports)}")
    return {
        name: value if isinstance(value, np.ndarray) else _load(interface, ports[name], value, settings)
        for name, value in given.items()
    }


def array_like(port: Port, loaded: Any) -> Any:
    if isinstance(loaded, FittedPhotos):
        return loaded.tensor
    if isinstance(loaded, Recording):
        return recording_inputs.to_tensor(loaded, port)
    if isinstance(loaded, Table):
        return table_inputs.to_array(port, loaded)
    if isinstance(loaded, Mapping) and port.keys:
        return dictionaries.to_vector(port, loaded)
    if port.keys and isinstance(loaded, list) and {*map(type, loaded)} == {dict}:  # A batch.
        return np.vstack([dictionaries.to_vector(port, each) for each in loaded])
    return loaded


def _load(interface: Interface, port: Port, value: Any, settings: InputSettings) -> Any:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    if port.color and is_list and all(isinstance(each, str | os.PathLike | Image.Image) for each in value):
        return _fit_photos(interface, port, [_file_or_value(port, each) for each in value], settings)
    value = _file_or_value(port, value)
    if photo_inputs.is_image(value) or (isinstance(value, InputFile) and photo_files.is_photo(value)):
        return _fit_photos(interface, port, [value], settings)
    if not isinstance(value, InputFile):
        return value
    if recording_files.is_recording(value):
        return recording_inputs.at_model_rate(recording_files.read_recording(value), settings.sample_rate)
    content = array_files.read(value)
    if port.color and isinstance(content, Table) and value.suffix not in table_files.SUFFIXES:
        raise Mil2OnnxError(f"{value} is not an image, which input '{printable(port.name)}' takes")
    return _named(port, value, content)


def _file_or_value(port: Port, value: Any) -> Any:
    if isinstance(value, str) and port.dtype != "object" and not os.path.lexists(value):
        raise Mil2OnnxError(
            f"{value[:200]!r} is neither a file that exists nor a value such as 5 or [[1, 2]]"
        )
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and port.dtype != "object")
    return InputFile.at(value) if is_path else value


def _named(port: Port, file: InputFile, content: Any) -> Any:
    """The file's one array, or the one that has the input's name."""
    if isinstance(content, dict) and not (port.keys and np.isscalar(next(iter(content.values()), 0))):
        if port.name not in content and len(content) != 1:
            raise Mil2OnnxError(f"{file} has no array '{printable(port.name)}'; it has {listing(content)}")
        content = content.get(port.name, next(iter(content.values())))
    return array_files.as_data(content)


def _fit_photos(
    interface: Interface, port: Port, sources: list[InputFile | Image.Image], settings: InputSettings
) -> FittedPhotos:
    fit, is_drawn_on = settings.fit or photo_inputs.default_fit(interface), predictions.is_detector(interface)
    tensors, fitted = [], []
    for source in sources:
        image = photo_files.open_photo(source) if isinstance(source, InputFile) else source
        tensor, framing = photo_inputs.fitted(image, port, fit)
        port = replace(port, shape=tensor.shape, flexible=FlexibleShape())  # A batch has one size.
        tensors.append(tensor)
        fitted.append(Photo(framing, source if is_drawn_on else None))
    return FittedPhotos(np.concatenate(tensors), tuple(fitted))
