"""Values as text: JSON, and what Python, NumPy and PyTorch print."""

import json
import re
from typing import Any, NoReturn

# What word processors and web pages put in place of plain characters.
TYPOGRAPHY = str.maketrans(
    {
        "\xa0": " ",
        "\u202f": " ",
        "\u2009": " ",
        "\u2212": "-",
        "\u2013": "-",
        "\u2018": "'",
        "\u2019": "'",
        "\u201c": '"',
        "\u201d": '"',
        "\u200b": None,
        "\ufeff": None,
    }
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
_CLOSERS = {"[": "]", "(": ")"}
_START = re.compile(rf"{_GAP.pattern}(?:[\[({{]|{_WRAPPER.pattern})")


def looks_nested(text: str) -> bool:
    """Whether it starts as a list or an object does."""
    return bool(_START.match(text))


def parse(text: str) -> Any:
    """Raises a ValueError that says where the text is wrong, and how."""
    try:
        try:
            return json.loads(text, object_pairs_hook=_without_repeats)
        except ValueError:
            pass
        try:
            return _Parser(text).whole()
        except ValueError:  # Only now, so that the characters of a well-formed string stay as they are.
            return _Parser(text.translate(TYPOGRAPHY)).whole()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def is_value(text: str) -> bool:
    try:
        parse(text)
    except ValueError:
        return False
    return True


def number(text: str) -> int | float:
    """An integer stays one, as a float would round a large one."""
    try:
        return int(text)
    except ValueError:
        return float(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a name is given twice")
    return dict(pairs)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def whole(self) -> Any:
        """Several values make a list even with no brackets around them."""
        values = self._items("")
        if not values:
            self._fail("a value")
        return values[0] if len(values) == 1 else values

    def _peek(self) -> str:
        """The next character that is no space or comment. It is empty at the end."""
        gap = _GAP.match(self._text, self._at)
        self._at = gap.end() if gap else self._at
        return self._text[self._at : self._at + 1]

    def _take(self, pattern: re.Pattern[str]) -> str | None:
        self._peek()
        match = pattern.match(self._text, self._at)
        if match is None:
            return None
        self._at = match.end()
        return match[0]

    def _take_mark(self, mark: str) -> bool:
        is_there = self._peek() == mark
        self._at += len(mark) if is_there else 0
        return is_there

    def _value(self) -> Any:
        if digits := self._take(_NUMBER):
            return number(digits)
        for opener, closer in _CLOSERS.items():
            if self._take_mark(opener):
                return self._items(closer)
        if self._take_mark("{"):
            return self._object()
        if word := self._take(_WORD):
            return _WORDS[word.lower()]
        if self._take(_WRAPPER):
            value = self._value()
            if not self._take(_WRAPPER_END):
                self._fail("')'")
            return value
        if self._text.startswith("...", self._at):
            self._fail("every value (a print leaves some out: save the array with np.save)")
        return self._string("a value")

    def _string(self, wanted: str) -> str:
        start, quoted = self._at, self._take(_STRING)
        if quoted is None:
            self._fail(wanted)
        # JSON has the same escapes as Python, apart from the quotes.
        inside = re.sub(r'\\.|"', lambda part: {"\\'": "'", '"': '\\"'}.get(part[0], part[0]), quoted[1:-1])
        try:
            return str(json.loads(f'"{inside}"', strict=False))
        except ValueError:
            self._at = start
            self._fail("a string with valid escapes")

    def _items(self, closer: str) -> list[Any]:
        """NumPy prints no commas. A list has them all or none, so that a forgotten one is an error."""
        items: list[Any] = []
        has_commas = None
        while not self._take_mark(closer):
            if items:
                if has_commas is None:
                    has_commas = self._peek() == ","
                is_apart = self._take_mark(",") if has_commas else self._text[self._at - 1].isspace()
                if not is_apart or (closer and not self._peek()):
                    self._fail(f"',' or '{closer}'" if closer else "',' or the end")
                if self._take_mark(closer):
                    break
            items.append(self._value())
        return items

    def _object(self) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        while not self._take_mark("}"):
            start = self._at
            name = self._take(_NUMBER) or self._string("a name in quotes")
            if name in entries:
                self._at = start
                self._fail("a name that is not given twice")
            if not self._take_mark(":"):
                self._fail("':'")
            entries[name] = self._value()
            if not self._take_mark(",") and self._peek() != "}":
                self._fail("',' or '}'")
        return entries

    def _fail(self, wanted: str) -> NoReturn:
        self._peek()
        before = re.split(r"\r\n?|\n", self._text[: self._at])
        rest = self._text[self._at : self._at + 20].splitlines()
        found = repr(rest[0]) if rest else "the end of the text"
        raise ValueError(f"line {len(before)}, column {len(before[-1]) + 1}: expected {wanted}, not {found}")
