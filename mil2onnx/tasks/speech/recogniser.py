"""What `Transcriber` needs of a layout: a model that turns one window of sound into segments."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from mil2onnx.errors import RunError, warn
from mil2onnx.mil.types import Array
from mil2onnx.tasks.parts import Part
from mil2onnx.tasks.speech.listening import Window
from mil2onnx.tasks.speech.transcript import Segment

if TYPE_CHECKING:
    from mil2onnx.session import Session

Opener: TypeAlias = Callable[[Part], "Session"]


@dataclass(frozen=True)
class Heard:
    segments: list[Segment]  # Timed from the window's start.
    used: int  # How many of its samples they account for. The next window starts there.
    language: str | None = None


class Recogniser(ABC):
    rate = 16_000
    window: int  # The most samples that it takes at once.

    @abstractmethod
    def hear(self, window: Window, language: str | None) -> Heard:
        """Transcribes the window, or as much of its start as is whole."""

    def language_of(self, given: str) -> str | None:
        """The code for the language that a user gave, or None if the model cannot be told."""
        warn("`language` has no effect, as this model cannot be told a language")
        return None


def require_numbers(outputs: Mapping[str, Array], name: str) -> Array:
    """An output that is NaN would be read as silence, or as words that nobody said."""
    if np.isnan(outputs[name]).any():
        raise RunError(f"the model gave NaN in '{name}'; if it runs in fp16, try `precision=fp32`")
    return outputs[name]
