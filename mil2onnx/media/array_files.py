"""Arrays in .npy, .npz, JSON and text files."""

import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mil2onnx.disk.staging import replacing
from mil2onnx.errors import Mil2OnnxError, printable, system_errors
from mil2onnx.media import literals, stored_arrays, table_files
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.table_files import ENCODING_CURE, UNDECODED, Table
from mil2onnx.mil.types import Array

SUFFIXES = (".npy", ".npz", ".json", *table_files.SUFFIXES)
_SNIFFED_BYTES = 4096
_BINARY = re.compile("[\0-\2]")
DETECTIONS_KEY = "detections"  # What a detector's saved JSON holds beside its outputs.


def read(file: InputFile, encoding: str | None = None) -> Any:
    """One array or value, a dict of them, or a `Table`. The content decides the format."""
    if file.head().startswith(stored_arrays.MAGIC):
        return stored_arrays.read(file)
    text = _text_of(file, encoding)
    if file.suffix != ".json" and not literals.looks_nested(text):
        return Table.from_text(str(file), text)
    try:
        value = literals.parse(text)
    except ValueError as error:
        raise Mil2OnnxError(f"cannot read {file} as JSON: {printable(str(error))}") from None
    if UNDECODED.search(text) and UNDECODED.search(json.dumps(value, ensure_ascii=False)):
        raise Mil2OnnxError(f"cannot read {file}: {ENCODING_CURE}")
    return value


def _text_of(file: InputFile, encoding: str | None) -> str:
    """Decodes a file. Without `encoding`, bad bytes are refused only if the model would get them."""
    name = encoding or json.detect_encoding(file.head())
    with system_errors(), file.open() as stream:
        try:
            if not _BINARY.search(stream.read(_SNIFFED_BYTES).decode(name, "ignore")):
                stream.seek(0)
                return stream.read().decode(name, "strict" if encoding else "surrogateescape")
        except UnicodeError as error:
            raise Mil2OnnxError(f"cannot read {file} as {name} text ({error}): check `encoding`") from None
    raise Mil2OnnxError(f"cannot read {file}: it is no array, JSON, table, image or recording")


def read_arrays(path: Path) -> dict[str, Any]:
    file = InputFile.at(path)
    arrays = by_name(file, read(file))
    return {name: x.array if isinstance(x, stored_arrays.Unread) else x for name, x in arrays.items()}


def by_name(file: InputFile, content: Any) -> dict[str, Any]:
    """What was read from a file that must name its arrays."""
    if not isinstance(content, dict):
        raise Mil2OnnxError(f"{file} holds no arrays by name; this needs an .npz, or a JSON object")
    arrays = {name: as_data(value) for name, value in content.items()}
    found = arrays.get(DETECTIONS_KEY)
    if len(arrays) > 2 and isinstance(found, list) and all(isinstance(each, dict) for each in found):
        del arrays[DETECTIONS_KEY]
    return arrays


def as_data(value: Any) -> Any:
    """A value from a file, with text put in an array so that it cannot be taken for a path."""
    is_text = isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} == {str})
    return np.array(value) if is_text else value


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # np.savez takes names as keywords, so it cannot save an array called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


def save_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    with system_errors(), replacing(path) as scratch:
        write_npz(scratch, arrays)
