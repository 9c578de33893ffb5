"""Reads an option's value in any case, and by its usual other names."""

import re
from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError, listing

_OTHER_NAMES = {
    "arm": ("aarch64", "arm64", "armv8"),
    "x86": ("amd64", "x64", "x86_64"),
    "fp32": ("f32", "float", "float32"),
    "float32": ("f32", "float", "fp32"),
    "int8": ("8", "i8", "qint8"),
    "genai": ("onnxruntime-genai",),
    "CPUOnly": ("cpu",),
    "CPUAndNeuralEngine": ("CPU_AND_NE",),
}


def _letters(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower()).removesuffix("executionprovider")


def find_choice(value: object, choices: Sequence[str]) -> str | None:
    if not isinstance(value, str):
        return None
    for choice in choices:
        if _letters(value) in map(_letters, (choice, *_OTHER_NAMES.get(choice, ()))):
            return choice
    return None


def choice_of(what: str, value: object, choices: Sequence[str]) -> str:
    choice = find_choice(value, choices)
    require_choice(what, choice or value, choices)
    return str(choice)


def require_choice(what: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise Mil2OnnxError(f"unknown {what} {value!r} (choose from {listing(choices)})")
