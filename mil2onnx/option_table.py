"""What a row of the table in `options.py` is made of, and how its values are read."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, Self

from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.spelling import choice_of

ANY_SIZE = "any"


@dataclass(frozen=True, kw_only=True)
class Option:
    """One option: a keyword in Python, and a flag of the commands."""

    section: str  # Its heading in a command's help.
    help: str
    choices: Sequence[str] = ()
    bounds: tuple[int, int] | None = None  # Of an integer.
    # Gives equal values for equal choices, however they were spelt. It also takes them as they are typed.
    read: Callable[[Any], Any] | None = None
    takes: object = None  # The keyword's type, if that is wider than the field's.
    flag: str | None = None  # If it is not the name with dashes.
    metavar: str | None = None

    def value_of(self, name: str, given: Any) -> Any:
        if self.choices:
            return choice_of(name.replace("_", " "), given, self.choices)
        if self.bounds and not (
            isinstance(given, Integral) and self.bounds[0] <= int(given) <= self.bounds[1]
        ):
            low, high = self.bounds
            raise Mil2OnnxError(f"`{name}` is a whole number from {low:,} to {high:,}, and not {given!r}")
        return self.read(given) if self.read else given


def option(default: Any, section: str, help: str, **details: Any) -> Any:
    """A field of an `OptionGroup` that users can set. A default that is a function makes the value."""
    metadata = {"option": Option(section=section, help=help, **details)}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class OptionGroup:
    """A part of the table. Its fields that are not made by `option` are set by mil2onnx itself."""

    given: frozenset[str] = field(default=frozenset(), repr=False, compare=False)  # What the user has set.

    @classmethod
    def rows(cls) -> list[tuple[str, Any, Option]]:
        """Each option's name, the type of its keyword, and the rest of its row."""
        found = ((each, each.metadata["option"]) for each in fields(cls) if each.metadata)
        return [(each.name, row.takes or each.type, row) for each, row in found]

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], **others: Any) -> Self:
        """Reads the keywords that belong to this group. None leaves an option at its default."""
        values = {
            name: row.value_of(name, keywords[name])
            for name, _, row in cls.rows()
            if keywords.get(name) is not None
        }
        return cls(given=frozenset(name for name, value in values.items() if value), **values, **others)


def read_shapes(shapes: Mapping[str, Sequence[int] | str]) -> dict[str, tuple[int, ...]]:
    def sizes(shape: Sequence[int] | str) -> tuple[int, ...]:
        if not isinstance(shape, str):
            return tuple(map(int, shape))
        words = re.split(r"\s*[xX\u00d7,*]\s*|\s+", shape.strip("[](), "))
        if not all(re.fullmatch("[0-9]{1,10}", word) for word in words):
            raise Mil2OnnxError(f"{shape!r} is not a shape such as 1x128")
        return tuple(map(int, words))

    try:
        return {name: sizes(shape) for name, shape in sorted(shapes.items())}
    except (TypeError, ValueError):
        raise Mil2OnnxError(
            "a pinned shape is a list of integers by an input's name: {'x': (1, 128)}"
        ) from None


def read_batch(value: int | str) -> int | str:
    text = str(value).strip().lower()
    if text == ANY_SIZE:
        return ANY_SIZE
    if not re.fullmatch("[1-9][0-9]{0,8}", text):
        raise Mil2OnnxError(f"a batch is a number of samples, 1 or more, or '{ANY_SIZE}', and not {value!r}")
    return int(text)


def read_encoding(name: str) -> str:
    """Python's name for it. UTF-8 may always start with a byte-order mark."""
    try:
        "a".encode(name, "surrogateescape")
    except (LookupError, ValueError):
        raise Mil2OnnxError(f"{name!r} is not an encoding such as cp1252, shift_jis or mac_roman") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def read_outputs(outputs: Mapping[str, str] | Sequence[str]) -> dict[str, str]:
    """The outputs' new names, by the values' own."""
    try:
        if isinstance(outputs, Mapping):
            pairs = [(name.strip(), new.strip()) for name, new in outputs.items()]
        else:
            parts = [item.partition("=") for item in _split(outputs)]
            pairs = [(name.strip(), (new if is_renamed else name).strip()) for name, is_renamed, new in parts]
    except (AttributeError, TypeError):
        raise Mil2OnnxError("the outputs are a list of names, or new names by old: {'y': 'scores'}") from None
    for names in zip(*pairs):
        if "" in names:
            raise Mil2OnnxError("`outputs` has an empty name")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise Mil2OnnxError(f"`outputs` names {listing(repeated)} twice")
    return dict(pairs)


def read_defaults(defaults: Mapping[str, Any]) -> dict[str, float]:
    try:
        return {
            name: float(value.strip("[] ") if isinstance(value, str) else value)
            for name, value in sorted(defaults.items())
        }
    except (OverflowError, TypeError, ValueError):
        raise Mil2OnnxError(f"a default is one number for an input, and not {dict(defaults)!r}") from None


def read_place(given: str | os.PathLike[str]) -> str:
    """A folder, a pattern or a file, spelt so that it means the same in any working folder."""
    import glob

    if not (place := os.path.expanduser(given)):  # noqa: PTH111
        raise Mil2OnnxError("the name of a folder, a pattern or a file cannot be empty")
    return os.path.join(os.getcwd() if os.path.lexists(place) else glob.escape(os.getcwd()), place)  # noqa: PTH109, PTH118


def stamp_of_files(place: str) -> str:
    """A digest of the names, sizes and times of a folder's files, a pattern's, or one file."""
    import glob
    import hashlib

    pattern = glob.escape(place) if os.path.lexists(place) else place
    pattern += "/*" if os.path.isdir(place) else ""  # noqa: PTH112
    digest = hashlib.sha256()
    for path in sorted(glob.glob(pattern, recursive=True)):  # noqa: PTH207 (it is absolute)
        with suppress(OSError):  # Whatever reads the file will say so.
            status = os.stat(path)  # noqa: PTH116
            stamp = path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            digest.update(ascii(stamp).encode())
    return digest.hexdigest()


def read_labels(labels: Sequence[str]) -> tuple[str, ...]:
    return tuple(name.strip() for name in _split(labels))


def read_number(name: str, least: float = 0, most: float = 1000) -> Callable[[Any], float]:
    def read(given: Any) -> float:
        with suppress(OverflowError, TypeError, ValueError):
            if least <= float(given) <= most:
                return float(given)
        raise Mil2OnnxError(f"`{name}` is a number from {least:,} to {most:,}, and not {given!r}")

    return read


def read_rules(rules: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted({name.strip().lower().replace("-", "_") for name in _split(rules)}))


def _split(names: Sequence[str]) -> Sequence[str]:
    return names.split(",") if isinstance(names, str) else names
