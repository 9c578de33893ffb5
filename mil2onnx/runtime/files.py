"""Arrays in .npy, .npz and JSON files. Nothing is ever unpickled."""

import json
import math
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable, system_errors
from mil2onnx.mil.types import Array
from mil2onnx.readers.encoding import decode

_TYPOGRAPHY = str.maketrans(
    {
        "\xa0": " ",
        "\u202f": " ",
        "\u2009": " ",
        "\u2212": "-",
        "\u201c": '"',
        "\u201d": '"',
        "\u200b": None,
        "\ufeff": None,
    }
)


def parse_json(text: str) -> Any:
    """JSON, as it is or as a word processor leaves it. Raises ValueError."""
    try:
        try:
            return json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError:
            return json.loads(text.translate(_TYPOGRAPHY), object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a name is given twice")
    return dict(pairs)


def _read(path: Path) -> Any:
    """One array, or a dict of them. The content decides the format."""
    with system_errors(), path.open("rb") as file:
        magic = file.read(6)
        file.seek(0)
        try:
            if not magic.startswith((b"\x93NUMPY", b"PK")):
                return parse_json(decode(file.read())[0])
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except (
            ValueError,
            EOFError,
            OverflowError,
            RuntimeError,
            SyntaxError,
            tokenize.TokenError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise Mil2OnnxError(
                f"cannot read {path} as .npy, .npz or JSON: {printable(str(error))}"
            ) from None


def read_arrays(path: Path) -> dict[str, Any]:
    content = _read(path)
    if not isinstance(content, dict):
        raise Mil2OnnxError(f"{path} holds one array with no name; this needs an .npz, or a JSON object")
    for name, value in content.items():
        if isinstance(value, str):  # It would be taken for the path of another file.
            content[name] = np.array(value)
    return content


def read_array(path: Path, name: str) -> Any:
    """The file's one array, or the one called `name`."""
    content = _read(path)
    if not isinstance(content, dict):
        return content
    if name not in content and len(content) != 1:
        raise Mil2OnnxError(f"{path} has no array '{printable(name)}'; it has {listing(content)}")
    return content.get(name, next(iter(content.values())))


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # np.savez takes names as keywords, so it cannot save an array called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


def json_ready(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so those become strings."""
    if isinstance(value, np.ndarray | np.generic):
        is_plain = value.dtype.kind != "f" or bool(np.isfinite(value).all())
        return value.tolist() if is_plain else json_ready(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return str(value) if isinstance(value, Path) else value
