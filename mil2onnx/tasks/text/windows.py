"""A text's tokens, in the pieces that a model takes."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from mil2onnx.errors import Mil2OnnxError


@dataclass(frozen=True)
class Window:
    ids: list[int]  # With the special tokens.
    kept: slice  # Which of them it gives the results for.


class Tokens:
    """A text's own tokens, apart from the special ones that the tokenizer puts around them."""

    def __init__(self, encoding: Any, longest: int) -> None:
        self._encoding, self._ids = encoding, encoding.ids
        own = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
        self._own = slice(own[0], own[-1] + 1) if own else slice(0, 0)
        self._count = self._own.stop - self._own.start
        self._room = longest - (len(self._ids) - self._count)
        if self._room < 1:
            raise Mil2OnnxError(f"the model takes {longest} tokens, which leaves no room for a text")

    @property
    def fits(self) -> bool:
        return bool(self._count <= self._room)

    @property
    def offsets(self) -> list[tuple[int, int]]:
        return list(self._encoding.offsets[self._own])

    @property
    def word_ids(self) -> list[int | None]:
        return list(self._encoding.word_ids[self._own])

    def start(self) -> Window:
        """As much of the text as fits, with a result for every token."""
        return Window(self._ids_from(0), slice(None))

    def windows(self) -> list[Window]:
        """Windows that overlap by half. Each token is kept in the one where it is most central."""
        last = max(0, self._count - self._room)
        starts = [*range(0, last, max(1, self._room // 2)), last]
        borders = [0, *((a + b + self._room) // 2 for a, b in pairwise(starts)), self._count]
        return [
            Window(
                self._ids_from(start), slice(self._own.start + low - start, self._own.start + high - start)
            )
            for start, low, high in zip(starts, borders, borders[1:])
        ]

    def _ids_from(self, start: int) -> list[int]:
        ids, first, end = self._ids, self._own.start, self._own.stop
        return [*ids[:first], *ids[first + start : min(first + start + self._room, end)], *ids[end:]]
