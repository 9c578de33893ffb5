"""A Hugging Face tokenizer's files, from a folder or from the hub."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.options import PathLike
from mil2onnx.readers.folder import Folder
from mil2onnx.sources import hub

_NEEDED = ("tokenizer.json", "tokenizer_config.json")
_OPTIONAL = ("special_tokens_map.json", "chat_template.jinja")
_SETTINGS = ("generation_config.json", "config.json")  # These may name more end tokens than the tokenizer.


@dataclass(frozen=True)
class Tokenizer:
    files: dict[str, bytes]
    size: int  # One more than its largest id.
    special: dict[str, list[int]]  # The ids of "bos" and "eos", for those that it has.


def read_tokenizer(name: PathLike) -> Tokenizer:
    if os.path.lexists(name):
        folder = Folder(Path(name))
    else:
        folder = Folder(hub.download_files(os.fspath(name), [*_NEEDED, *_OPTIONAL, *_SETTINGS]))
    files = {file: folder.read(file, limits.JSON_BYTES) for file in _NEEDED}
    files |= {file: folder.read(file, limits.JSON_BYTES) for file in _OPTIONAL if folder.has(file)}
    settings = [folder.read_json(file) for file in _SETTINGS if folder.has(file)]
    try:
        ids, own = _ids(folder.read_json("tokenizer.json")), folder.read_json("tokenizer_config.json")
        special = {role: _special_ids(role, ids, own, settings) for role in ("bos", "eos")}
        return Tokenizer(
            files, max(ids.values()) + 1, {role: found for role, found in special.items() if found}
        )
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Mil2OnnxError(f"{printable(os.fspath(name))} does not hold a Hugging Face tokenizer") from None


def _ids(tokenizer: Any) -> dict[str, int]:
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):  # A unigram model lists its pieces, each with a score.
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
    return {piece: int(index) for piece, index in (vocabulary | added).items()}


def _special_ids(role: str, ids: dict[str, int], own: Any, settings: list[Any]) -> list[int]:
    token = own.get(f"{role}_token")
    piece = token["content"] if isinstance(token, dict) else token
    found = [ids[piece]] if piece in ids else []
    for given in (each.get(f"{role}_token_id") for each in settings):
        if given is not None:
            found += map(int, given if isinstance(given, list) else [given])
    return list(dict.fromkeys(found))
