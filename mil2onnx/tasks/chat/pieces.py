"""Turns tokens into text as they come."""

from mil2onnx.tasks.tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"  # What a tokenizer gives for the first bytes of a character.


class Pieces:
    """A token's text depends on its neighbours: it may be part of a character, or lose a leading space."""

    def __init__(self, tokenizer: Tokenizer, before: list[int]) -> None:
        """Starts after `before`, the end of the text that the tokens continue."""
        self._tokenizer, self._before = tokenizer, before
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        self._waiting.append(token)
        piece = self.rest()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._before, self._waiting = self._waiting, []
        return piece

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        shown = self._tokenizer.decode(self._before)
        text = self._tokenizer.decode(self._before + self._waiting)
        # One stray byte spoils a whole run of bytes for some tokenizers, with those that were shown.
        return text[len(shown) :] if text.startswith(shown) else self._tokenizer.decode(self._waiting)
