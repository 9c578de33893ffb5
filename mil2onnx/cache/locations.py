"""Where mil2onnx keeps files between runs, and how many bytes of them."""

import os
import re
from pathlib import Path

import platformdirs

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError

_DEFAULT_LIMIT = 32 * limits.GIB
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?b?)|b?)\s*")


def cache_dir() -> Path:
    return Path(
        os.environ.get("MIL2ONNX_CACHE_DIR") or platformdirs.user_cache_dir("mil2onnx", appauthor=False)
    )


def entries_dir() -> Path:
    return cache_dir().absolute() / "models"


def cache_limit() -> int:
    """The cache's limit in bytes. As for `du`, G and GiB are powers of 1024, and GB is a power of 1000."""
    text = os.environ.get("MIL2ONNX_CACHE_LIMIT")
    if not text:
        return _DEFAULT_LIMIT
    if not (match := _SIZE.fullmatch(text.lower())):
        raise Mil2OnnxError(f"MIL2ONNX_CACHE_LIMIT is {text!r}, which is not a size such as 500MB or 20GiB")
    number, prefix, ending = match.groups()
    base = 1000 if ending == "b" else 1024
    return int(float(number) * base ** ("kmgt".index(prefix) + 1 if prefix else 0))
