"""What a kind of input, such as photos, must offer. `kinds.py` lists the kinds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mil2onnx.interface import Interface, Port
from mil2onnx.media.context import Photo
from mil2onnx.options import InputOptions


@dataclass(frozen=True)
class Loaded:
    """An input that has been read, with what its results will need to know of it."""

    content: Any
    to_array: Callable[[Any, Port], Any] = lambda content, _: content
    photos: tuple[Photo, ...] = ()
    is_recording: bool = False
    is_clip: bool = False  # The content is a `Clip`, whose pictures are run in turn.


@dataclass(frozen=True, kw_only=True)
class InputKind:
    suffixes: Callable[[Port], Sequence[str]]  # Of the files that a folder has for this input.
    recognises: Callable[[Any, Port], bool]  # It gets an `InputFile`, or any other value that was given.
    load: Callable[[Any, Port, Interface, InputOptions], Loaded]
