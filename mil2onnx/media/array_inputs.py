"""Numbers, text and dictionaries as inputs: given as they are, or in a file of arrays, JSON or a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.media import array_files, dictionaries, table_files, table_inputs
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.input_kind import InputKind, Loaded
from mil2onnx.media.stored_arrays import Unread
from mil2onnx.media.table_files import Table
from mil2onnx.options import InputOptions
from mil2onnx.runtime import feeds


def _load(value: Any, port: Port, _: Interface, options: InputOptions) -> Loaded:
    if not isinstance(value, InputFile):
        return Loaded(value, _to_array)
    content = array_files.read(value, options.encoding)
    if port.color and isinstance(content, Table) and value.suffix not in table_files.SUFFIXES:
        raise Mil2OnnxError(f"{value} is not an image, which input '{printable(port.name)}' takes")
    return Loaded(_named(port, value, content), _to_array)


def _named(port: Port, file: InputFile, content: Any) -> Any:
    """The file's one array, or the one that has the input's name."""
    if isinstance(content, dict) and not (port.keys and np.isscalar(next(iter(content.values()), 0))):
        if port.name not in content and len(content) != 1:
            raise Mil2OnnxError(f"{file} has no array '{printable(port.name)}'; it has {listing(content)}")
        content = content.get(port.name, next(iter(content.values())))
    return array_files.as_data(content)


def _to_array(content: Any, port: Port) -> Any:
    if isinstance(content, Unread):
        feeds.require_shape(port, np.broadcast_to(0, content.shape))
        return content.array
    if isinstance(content, Table):
        return table_inputs.to_array(port, content)
    if isinstance(content, Mapping) and port.keys:
        return dictionaries.to_vector(port, content)
    if port.keys and isinstance(content, list) and {*map(type, content)} == {dict}:  # A batch.
        return np.vstack([dictionaries.to_vector(port, each) for each in content])
    return content


KIND = InputKind(
    suffixes=lambda port: () if port.color else array_files.SUFFIXES, recognises=lambda *_: True, load=_load
)
