"""The plain vocabulary files of transducers and CTC models, which have no tokenizer.json."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mil2onnx.errors import Mil2OnnxError, printable, warn
from mil2onnx.options import PathLike
from mil2onnx.sources import hub
from mil2onnx.sources.tokenizer import SOURCE_NAME_KEY, prefix_for
from mil2onnx.tasks.parts import Part, PartsFolder

_PATTERN = "*vocab*.json"
_MARKUP = re.compile(r"<[^<>]+>|\[(?:PAD|UNK)\]")  # Such as <unk> and <|nospeech|>.
_MOST_SPARE_PIECES = 8  # Some files also name the blank and the durations.


@dataclass(frozen=True)
class Shelf:
    """Where a model's vocabulary and its settings lie."""

    folder: PartsFolder
    prefix: str = ""  # What their names start with, where they belong to one of several converted models.

    def settings(self, name: str) -> dict[str, Any]:
        return self.folder.settings(self.prefix + name)

    def vocabulary_files(self) -> list[str]:
        """Their names, the usual ones first."""
        found = {path.name for path in self.folder.path.glob(_PATTERN)}
        names = [name.removeprefix(self.prefix) for name in found if name.startswith(self.prefix)]
        own = [name for name in names if name.count(".") == 1]
        return sorted(own, key=lambda name: (name != "parakeet_vocab.json", len(name), name))

    def vocabularies(self) -> Iterator[dict[int, str]]:
        for name in self.vocabulary_files():
            content = self.folder.read_json(self.prefix + name)
            yield _pieces(content, self.folder.path / name)

    def files(self, *settings: str) -> dict[str, bytes]:
        """The vocabularies, and those of these files that are there."""
        names = [name for name in settings if self.folder.has_file(self.prefix + name)]
        return {name: self.folder.read(self.prefix + name) for name in self.vocabulary_files() + names}

    def pieces_before_blank(self, blank: int | None) -> list[str]:
        """NeMo's vocabulary, whose blank follows its last piece. `blank` is its id, if that is known."""
        sizes = []
        for pieces in self.vocabularies():
            named = [index for index, piece in pieces.items() if piece in ("<blank>", "<blk>")]
            count = min(named, default=len(pieces)) if blank is None else blank
            has_its_size = (
                0 <= len(pieces) - count <= _MOST_SPARE_PIECES and min(named, default=count) == count
            )
            if has_its_size and pieces.keys() >= set(range(count)):
                return [as_text(pieces[index]) for index in range(count)]
            sizes.append(len(pieces))
        raise self.misfit(sizes[0], blank)

    def misfit(self, size: int, wanted: int | None) -> Mil2OnnxError:
        fault = "some ids are missing" if wanted in (None, size) else f"the model has {wanted:,}"
        return Mil2OnnxError(
            f"the vocabulary in {self.folder.path} has {size:,} tokens, but {fault}: "
            "name the folder of the model's own with `tokenizer`"
        )


def shelf_beside(folder: PartsFolder, part: Part) -> Shelf | None:
    shelves = Shelf(folder, prefix_for(part.path)), Shelf(folder)
    return next((shelf for shelf in shelves if shelf.vocabulary_files()), None)


def find_shelf(folder: PartsFolder, part: Part, named: PathLike | None) -> Shelf:
    """The place that the user `named`, or the model's folder, or its source on the hub."""
    if named is None and (beside := shelf_beside(folder, part)):
        return beside
    if named is not None and os.path.lexists(named):
        place = Path(named)
    else:
        name = os.fspath(named or part.interface.user_metadata.get(SOURCE_NAME_KEY, ""))
        if not (hub.is_name(name) or (named and hub.is_address(name))):
            lack = f"'{printable(name)}' is no folder" if named else f"no vocab.json is in {folder.path}"
            raise Mil2OnnxError(f"{lack}: give `tokenizer` the vocabulary's folder, or its name on the hub")
        if named is None:
            warn(
                f"no vocab.json is beside the model, so that of its source, hf://{name}, is downloaded "
                "unless it is cached; `tokenizer` names another"
            )
        place = hub.download_files(name, [_PATTERN, "*config.json", "added_tokens.json"])
    shelf = Shelf(PartsFolder(place.parent if place.is_file() else place, []))
    if not shelf.vocabulary_files():
        raise Mil2OnnxError(f"{printable(os.fspath(named or place))} has no vocab.json")
    return shelf


def as_text(piece: str) -> str:
    """What a piece adds to a transcript. SentencePiece marks a word's start with a low bar."""
    return "" if _MARKUP.fullmatch(piece) else piece.replace("\u2581", " ")


def _pieces(content: Any, path: Path) -> dict[int, str]:
    """From a list of pieces, from pieces by id, or from ids by piece."""
    if isinstance(content, list):
        content = {str(index): piece for index, piece in enumerate(content)}
    if isinstance(content, Mapping) and content:
        if all(isinstance(index, int) for index in content.values()):
            return {index: piece for piece, index in content.items()}
        if all(re.fullmatch("[0-9]{1,9}", key) and isinstance(piece, str) for key, piece in content.items()):
            return {int(key): piece for key, piece in content.items()}
    raise Mil2OnnxError(f"{path} is no vocabulary: it is neither a list of tokens nor a table with their ids")
