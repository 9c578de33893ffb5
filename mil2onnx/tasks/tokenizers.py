"""Finds a model's tokenizer, and turns text into ids and back with Hugging Face's `tokenizers`."""

import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mil2onnx.errors import Mil2OnnxError, printable, system_errors, warn
from mil2onnx.options import PathLike
from mil2onnx.sources import hub
from mil2onnx.sources.search import BUNDLE_SUFFIXES
from mil2onnx.sources.tokenizer import (
    MAIN_FILE,
    SOURCE_NAME_KEY,
    TokenizerFiles,
    download_tokenizer,
    has_tokenizer,
    prefix_for,
    read_folder,
    read_tokenizer,
)


class Tokenizer:
    """A tokenizer that neither pads nor cuts. `files` has its settings and its special tokens."""

    def __init__(self, files: TokenizerFiles) -> None:
        self.files = files
        with self._library_errors():
            self.backend: Any = _library().Tokenizer.from_str(files.files[MAIN_FILE].decode("utf-8-sig"))
        self.backend.no_padding()
        self.backend.no_truncation()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self.encoding(text, add_special_tokens=add_special_tokens).ids)

    def encoding(self, text: str, *, add_special_tokens: bool = True) -> Any:
        """The library's `Encoding`, which also has each token's word and its offsets in the text."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise Mil2OnnxError(f"the text '{printable(text[:40])}' is not valid Unicode") from None
        with self._library_errors():
            return self.backend.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        with self._library_errors():
            return str(self.backend.decode(list(map(int, ids)), skip_special_tokens=skip_special_tokens))

    @contextmanager
    def _library_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # The library raises a bare Exception, or a panic of Rust's, which is not even that.
            if type(error).__name__ not in ("Exception", "PanicException", "UnicodeDecodeError"):
                raise
            reason = printable(str(error))
            raise Mil2OnnxError(f"the tokenizer in {self.files.origin} does not work: {reason}") from None


def _library() -> Any:
    library = importlib.import_module("tokenizers")
    if not library.__version__.startswith("0."):
        raise Mil2OnnxError(
            f"tokenizers {library.__version__} gives no offsets in the text: pip install 'tokenizers<1'"
        )
    return library


def find_tokenizer(
    named: PathLike | None,
    model: Path | None,
    metadata: Mapping[str, str],
    *,
    rows: int | None = None,
    hub_name: str | None = None,
) -> Tokenizer:
    """The tokenizer that the user `named`, or the one beside the model, or that of its source on the hub.

    `model` is its file, its bundle or its folder of parts, and `metadata` is `Interface.user_metadata`.
    The tokenizer must fit a table of `rows` (see `Port.table_rows`). `hub_name` is the source's name, for a
    model whose metadata does not have it.
    """
    with system_errors():
        if named is not None:
            files = read_tokenizer(named)
        elif model and (place := _place_beside(model)):
            files = read_folder(*place)
        else:
            files = _from_the_hub(metadata.get(SOURCE_NAME_KEY) or hub_name)
    if rows is not None:
        files.require_fit(rows)
    return Tokenizer(files)


def _place_beside(model: Path) -> tuple[Path, str] | None:
    """The folder that has the model's tokenizer, and what the names of its files start with."""
    model = Path(os.path.abspath(model))  # noqa: PTH100 (it folds "..", and does not follow a link)
    is_folder_of_parts = model.is_dir() and model.suffix.lower() not in BUNDLE_SUFFIXES
    folder = model if is_folder_of_parts else model.parent
    places = []
    if model.suffix.lower() == ".onnx":  # One function of several is NAME.FUNCTION.onnx.
        places += [(folder, prefix_for(model)), (folder, prefix_for(model.with_name(Path(model.stem).stem)))]
    places += [(model, ""), (folder, ""), (folder / "tokenizer", "")]
    # On the hub, a model is in coreml/ or coreml/TASK/ of the repository that has its tokenizer.
    places += [(above.parent, "") for above in model.parents[:2] if above.name in ("coreml", "onnx")]
    return next((place for place in places if has_tokenizer(*place)), None)


def _from_the_hub(name: str | None) -> TokenizerFiles:
    # The name is a stranger's, so it is never taken for a path.
    if name is None or not hub.is_name(name):
        raise Mil2OnnxError(
            f"no {MAIN_FILE} is beside the model, and the model does not name its source: "
            "give `tokenizer` the source's name on the Hugging Face hub, or a folder"
        )
    warn(
        f"no {MAIN_FILE} is beside the model, so that of its source, hf://{name}, is downloaded "
        "unless it is cached; `tokenizer` names another"
    )
    return download_tokenizer(name)
