"""Values as text: JSON, and what Python, NumPy and PyTorch print."""

import json
import re
from contextlib import suppress
from typing import Any, NoReturn

# What word processors and web pages put in place of plain characters: spaces, dashes and quotes.
TYPOGRAPHY = str.maketrans(
    "\xa0\udca0\u202f\u2009\u2212\u2013\u2018\u2019\u201c\u201d", "    --''\"\"", "\u200b\ufeff"
)

_GAP = re.compile(r"(?:\s+|//.*|#.*|/\*(?s:.*?)\*/)*+")
_NUMBER = re.compile(
    r"[-+]?(?:inf(?:inity)?|nan|(?:(?:0|[1-9](?:_?[0-9])*)(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?)(?![\w.+-])",
    re.IGNORECASE,
)
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_WORD = re.compile(rf"(?:{'|'.join(_WORDS)})\b", re.IGNORECASE)
_STRING = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'""")
# As in array([1., 2.], dtype=float32), tensor([1.], device='cpu') and np.float32(0.5).
_WRAPPER = re.compile(r"(?:np\.|numpy\.|torch\.)?(?:array|tensor|(?:float|u?int|bool|str)(?:[0-9]+|_))\(")
_WRAPPER_END = re.compile(r"(?:,\s*\w+=(?:\([^()]*\)|[^(),]*))*+\)")
_ESCAPES = {"\\'": "'", '"': '\\"'}  # Python's differ from JSON's only for quotes.
_START = re.compile(rf"{_GAP.pattern}(?:[\[({{]|{_WRAPPER.pattern})")


def looks_nested(text: str) -> bool:
    """Whether it starts as a list or an object does."""
    return bool(_START.match(text))


def parse(text: str) -> Any:
    """Reads a typed value, or raises a ValueError that says where the text is wrong, and how."""
    try:
        with suppress(ValueError):
            return json.loads(text, object_pairs_hook=_without_repeats)
        with suppress(ValueError):
            return _Parser(text).whole()
        return _Parser(text.translate(TYPOGRAPHY)).whole()  # Last, as it would change a well-formed string.
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def number(text: str) -> int | float:
    """Reads a number. An integer stays one, as a float would round a large one."""
    try:
        return int(text) if len(text) < 300 else float(text)
    except ValueError:
        return float(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError("a name is given twice")
    return entries


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def whole(self) -> Any:
        """Reads all the text. Several values make a list even with no brackets around them."""
        values = self._items("") or self._fail("a value")
        return values[0] if len(values) == 1 else values

    def _take(self, pattern: str | re.Pattern[str]) -> re.Match[str] | None:
        """Passes any spaces and comments, and then the pattern if it is next."""
        self._at = gap.end() if (gap := _GAP.match(self._text, self._at)) else self._at
        match = re.compile(pattern).match(self._text, self._at)
        self._at = match.end() if match else self._at
        return match

    def _value(self) -> Any:
        if digits := self._take(_NUMBER):
            return number(digits[0])
        if opener := self._take(r"[\[({]"):
            return self._object() if opener[0] == "{" else self._items("]" if opener[0] == "[" else ")")
        if word := self._take(_WORD):
            return _WORDS[word[0].lower()]
        if self._take(_WRAPPER):
            value = self._value()
            return value if self._take(_WRAPPER_END) else self._fail("')'")
        if self._text.startswith("...", self._at):
            self._fail("every value (a print leaves some out: save the array with np.save)")
        return self._string("a value")

    def _string(self, wanted: str) -> str:
        quoted = self._take(_STRING) or self._fail(wanted)
        inside = re.sub(r'\\.|"', lambda part: _ESCAPES.get(part[0], part[0]), quoted[0][1:-1])
        try:
            return str(json.loads(f'"{inside}"', strict=False))
        except ValueError:
            self._fail("a string with valid escapes", quoted.start())

    def _items(self, closer: str) -> list[Any]:
        """NumPy prints no commas. A list has them all or none, so that a forgotten one is an error."""
        items: list[Any] = []
        end, has_commas = re.escape(closer) or r"\Z", False
        while not self._take(end):
            if len(items) == 1:
                has_commas = bool(self._take("(?=,)"))
            if items and not self._take("," if has_commas else r"(?<=\s)(?!\Z)"):
                self._fail(f"',' or '{closer}'" if closer else "',' or the end")
            if items and self._take(end):
                break
            items.append(self._value())
        return items

    def _object(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        while not self._take("}"):
            start, digits = self._at, self._take(_NUMBER)
            name = digits[0] if digits else self._string("a name in quotes")
            if name in entries:
                self._fail("a name that is not given twice", start)
            entries[name] = self._value() if self._take(":") else self._fail("':'")
            if not self._take(",|(?=})"):
                self._fail("',' or '}'")
        return entries

    def _fail(self, wanted: str, at: int | None = None) -> NoReturn:
        at = self._at if at is None else at
        before = re.split(r"\r\n?|\n", self._text[:at])
        rest = self._text[at : at + 20].splitlines()
        found = repr(rest[0]) if rest else "the end of the text"
        raise ValueError(f"line {len(before)}, column {len(before[-1]) + 1}: expected {wanted}, not {found}")
