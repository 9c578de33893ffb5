"""Arrays in .npy, .npz, JSON and text files. Nothing is ever unpickled."""

import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mil2onnx.disk.staging import replacing
from mil2onnx.errors import Mil2OnnxError, printable, system_errors
from mil2onnx.media import literals, table_files
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.table_files import Table
from mil2onnx.mil.types import Array
from mil2onnx.readers.encoding import decode

SUFFIXES = (".npy", ".npz", ".json", *table_files.SUFFIXES)
DETECTIONS_KEY = "detections"  # What a detector's saved JSON holds beside its outputs.


def read(file: InputFile) -> Any:
    """One array or value, a dict of them, or a `Table`. The content decides the format."""
    with system_errors(), file.open() as stream:
        if not file.head().startswith((b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06")):
            return _read_text(file, decode(stream.read())[0])
        try:
            loaded = np.load(stream, allow_pickle=False)
            content = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except (
            ValueError,
            EOFError,
            OverflowError,
            RuntimeError,
            SyntaxError,
            TypeError,
            tokenize.TokenError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise Mil2OnnxError(f"cannot read {file} as .npy or .npz: {printable(str(error))}") from None
    if isinstance(content, dict) and any(isinstance(entry, bytes) for entry in content.values()):
        raise Mil2OnnxError(f"cannot read {file}: it is a zip, but no .npz (save a spreadsheet as CSV)")
    return content


def _read_text(file: InputFile, text: str) -> Any:
    if "\0" in text:
        raise Mil2OnnxError(f"cannot read {file}: it is no array, JSON, table, image or recording")
    if file.suffix != ".json" and not literals.looks_nested(text):
        return Table.from_text(str(file), text)
    try:
        return literals.parse(text)
    except ValueError as error:
        raise Mil2OnnxError(f"cannot read {file} as JSON: {printable(str(error))}") from None


def read_arrays(path: Path) -> dict[str, Any]:
    file = InputFile.at(path)
    return by_name(file, read(file))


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
