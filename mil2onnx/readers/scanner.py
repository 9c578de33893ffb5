"""A cursor over MIL text, whose errors say where they are."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable

T = TypeVar("T")

_SPACE = re.compile(r"(?:\s++|//[^\n]*+|/\*(?s:.*?)\*/)*+")
_NAME = re.compile(r"[^\W\d][\w@]*+")
_INTEGER = re.compile(r"-?[0-9]{1,20}(?![\w.])")
_STRING = re.compile(r'"((?:[^"\\\n]++|\\.)*+)"')
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|(.))")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "0": "\0", '"': '"', "'": "'", "\\": "\\"}


class ParseError(Mil2OnnxError):
    """Text that is not MIL."""


class Scanner:
    """A cursor over MIL text. `position` always rests on the start of a token, or on the end."""

    def __init__(self, text: str, filename: str) -> None:
        self.text, self.filename = text, filename
        self._depth = 0
        self._line, self._line_counted_to = 1, 0
        self.move_to(0)

    def move_to(self, position: int) -> None:
        space = _SPACE.match(self.text, position)
        self.position: int = space.end() if space else position

    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def at(self, token: str) -> bool:
        return self.text.startswith(token, self.position)

    def accept(self, token: str) -> bool:
        if not self.text.startswith(token, self.position):
            return False
        self.move_to(self.position + len(token))
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(f"expected '{token}'")

    def peek(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.text, self.position)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.position):
            self.move_to(found.end())
        return found

    def require(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if found := self.match(pattern):
            return found
        raise self.error(f"expected {what}")

    def name(self, what: str = "a name") -> str:
        return self.require(_NAME, what)[0]

    def integer(self) -> int:
        return int(self.require(_INTEGER, "an integer")[0])

    def string(self) -> str:
        start = self.position
        body = self.require(_STRING, "a quoted string")[1]

        def unescape(escape: re.Match[str]) -> str:
            if code := escape[1] or escape[2]:
                return chr(int(code, 16))
            if escape[3] not in _ESCAPED:
                raise self.error(f"unknown escape '{printable(escape[0])}'", start)
            return _ESCAPED[escape[3]]

        if "\\" not in body:
            return body
        # Joins surrogate pairs, and replaces lone halves, which no file can hold.
        return _ESCAPE.sub(unescape, body).encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def sequence(self, opening: str, item: Callable[[], T], closing: str) -> list[T]:
        """Comma-separated items between two brackets."""
        self.expect(opening)
        self.descend()
        items: list[T] = []
        while not self.accept(closing):
            if items and not self.accept(","):
                raise self.error(f"expected ',' or '{closing}'")
            items.append(item())
        self.ascend()
        return items

    def descend(self) -> None:
        self._depth += 1
        if self._depth > 2 * limits.NESTING:
            raise self.error(f"brackets nested deeper than the limit of {2 * limits.NESTING}")

    def ascend(self) -> None:
        self._depth -= 1

    def place(self) -> str:
        """File and line of the cursor, which must not have moved back since the last call."""
        self._line += self.text.count("\n", self._line_counted_to, self.position)
        self._line_counted_to = self.position
        return f"{self.filename}:{self._line}"

    @contextmanager
    def blaming(self, position: int) -> Iterator[None]:
        """Give a place to the errors raised inside."""
        try:
            yield
        except ParseError:
            raise
        except Mil2OnnxError as error:
            raise self.error(str(error), position) from None

    def error(self, message: str, position: int | None = None) -> ParseError:
        at = self.position if position is None else position
        line = self.text.count("\n", 0, at) + 1
        column = at - self.text.rfind("\n", 0, at)
        excerpt = self.text[at : at + 48].split("\n")[0]
        found = f"at '{printable(excerpt)}'" if excerpt else "but the text ends here: is it cut short?"
        return ParseError(f"{self.filename}:{line}:{column}: {message}, {found}")
