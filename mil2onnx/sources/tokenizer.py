"""A Hugging Face tokenizer's files and the settings that come with them, from a folder or from the hub."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.options import PathLike
from mil2onnx.readers.folder import Folder
from mil2onnx.sources import hub, word_list

SOURCE_NAME_KEY = "co.huggingface.exporters.name"  # In a model's metadata, its source's name on the hub.
MAIN_FILE = "tokenizer.json"
POOLING_FILE = "pooling_config.json"
_TOKENIZER_FILES = (MAIN_FILE, "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_MODEL_FILES = ("generation_config.json", "config.json")  # These may name more end tokens than the tokenizer.
FILES = (*_TOKENIZER_FILES, *_MODEL_FILES, "modules.json", POOLING_FILE)
_PUBLISHED_PATHS = {POOLING_FILE: "1_Pooling/config.json"}  # Where sentence-transformers keeps it.

# Tables are padded to a round size. One with more spare rows than both of these is another tokenizer's.
_MOST_SPARE_ROWS, _MOST_SPARE_SHARE = 128, 0.03


@dataclass(frozen=True)
class TokenizerFiles:
    origin: str  # Where they are from, for messages.
    files: Mapping[str, bytes]  # Those of `FILES` that it has.
    settings: Mapping[str, Any]  # The content of each JSON file but the main one.
    ids: Mapping[str, int]  # By piece, with the added tokens.
    paths: Sequence[Path] = ()  # What was read.

    @property
    def config(self) -> dict[str, Any]:
        """tokenizer_config.json, with the special tokens that only special_tokens_map.json names."""
        own = self.settings.get("tokenizer_config.json", {})
        given = {key: value for key, value in own.items() if value is not None}
        return {**self.settings.get("special_tokens_map.json", {}), **given}

    @property
    def size(self) -> int:
        """One more than the largest id. A text model has no row for the placeholder of a picture."""
        placeholder = self.special_token("image")
        return max(index for piece, index in self.ids.items() if piece != placeholder) + 1

    def special_token(self, role: str) -> str | None:
        """The text of the token for a role such as "bos", "eos" or "pad"."""
        token = self.config.get(f"{role}_token")
        piece = token.get("content") if isinstance(token, dict) else token
        return piece if isinstance(piece, str) else None

    def special_ids(self, role: str) -> list[int]:
        """The ids for a role: the tokenizer's own first, then those that the model's settings add."""
        piece = self.special_token(role)
        found = [self.ids[piece]] if piece and piece in self.ids else []
        for file in _MODEL_FILES:
            given = self.settings.get(file, {}).get(f"{role}_token_id")
            listed = given if isinstance(given, list) else [given]
            found += [index for index in listed if isinstance(index, int) and index >= 0]
        return list(dict.fromkeys(found))

    def require_fit(self, rows: int) -> None:
        """Refuses a tokenizer that cannot be that of a model whose table has so many rows."""
        spare = rows - self.size
        if spare < 0 or spare > max(_MOST_SPARE_ROWS, _MOST_SPARE_SHARE * rows):
            raise Mil2OnnxError(
                f"the tokenizer in {self.origin} has {self.size:,} tokens, but the model has {rows:,}: "
                "name the model's own with `tokenizer`"
            )

    def for_engines(self) -> dict[str, bytes]:
        """The files that other programs' tokenizers read."""
        return {name: content for name, content in self.files.items() if name in _TOKENIZER_FILES}


def prefix_for(model: Path) -> str:
    """What starts the names of a converted model's tokenizer files, as several models may share a folder."""
    return model.name.removesuffix(".onnx") + "."


def read_tokenizer(name: PathLike) -> TokenizerFiles:
    """Reads the tokenizer that a user named: its folder, its main file, or its name on the hub."""
    path, text = Path(name), os.fspath(name)
    for file in (MAIN_FILE, word_list.FILE):
        if path.name.endswith(file) and path.is_file():
            return read_folder(path.parent, path.name.removesuffix(file))
    if os.path.lexists(path):
        return read_folder(path)
    if not (hub.is_address(text) or hub.is_name(text)):
        raise Mil2OnnxError(f"the tokenizer '{printable(text)}' is neither a folder nor a name on the hub")
    return download_tokenizer(text)


def download_tokenizer(name: str) -> TokenizerFiles:
    folder = hub.download_files(name, [word_list.FILE, *(_PUBLISHED_PATHS.get(file, file) for file in FILES)])
    if not has_tokenizer(folder):
        raise Mil2OnnxError(f"{printable(name)} on the hub has no {MAIN_FILE}")
    return read_folder(folder, origin=name)


def has_tokenizer(folder: Path, prefix: str = "") -> bool:
    return any(os.path.lexists(folder / (prefix + file)) for file in (MAIN_FILE, word_list.FILE))


def read_folder(path: Path, prefix: str = "", origin: str | None = None) -> TokenizerFiles:
    folder, shown = Folder(path), printable(origin or str(path))
    has_only_words = not folder.has(prefix + MAIN_FILE) and folder.has(prefix + word_list.FILE)
    places = {MAIN_FILE: prefix + MAIN_FILE} if not has_only_words else {}
    for file in FILES:
        for place in filter(folder.has, [prefix + file, prefix + _PUBLISHED_PATHS.get(file, file)]):
            places.setdefault(file, place)
    files = {file: folder.read(place, limits.JSON_BYTES) for file, place in places.items()}
    settings = {file: folder.read_json(place) for file, place in places.items() if file.endswith(".json")}
    for file, content in settings.items():
        if not isinstance(content, list if file == "modules.json" else dict):
            raise Mil2OnnxError(f"{shown} does not hold a Hugging Face tokenizer: {file} is something else")
    if has_only_words:
        places[word_list.FILE] = prefix + word_list.FILE
        words = folder.read(places[word_list.FILE], limits.JSON_BYTES)
        settings[MAIN_FILE] = word_list.as_tokenizer(words, settings.get("tokenizer_config.json", {}), shown)
        files[MAIN_FILE] = json.dumps(settings[MAIN_FILE]).encode()
    try:
        ids = _ids(settings.pop(MAIN_FILE))
    except (AttributeError, LookupError, TypeError, ValueError):
        ids = {}
    if not ids:
        raise Mil2OnnxError(f"{shown} does not hold a Hugging Face tokenizer: it has no vocabulary")
    return TokenizerFiles(shown, files, settings, ids, list(map(folder.locate, places.values())))


def _ids(tokenizer: Any) -> dict[str, int]:
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):  # A unigram model lists its pieces, each with a score.
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens") or ()}
    return {piece: int(index) for piece, index in (vocabulary | added).items()}
