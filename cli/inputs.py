"""The options that give a model its inputs."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import click

from .options import FILE, Command, pairs


def input_options(command: Command) -> Command:
    """The command gets `inputs`, the values by name, and `seed`."""

    @click.option(
        "-i",
        "--input",
        "named",
        multiple=True,
        metavar="NAME=FILE|VALUE",
        callback=pairs,
        help="An input: a .npy, .npz, JSON or image file, or a JSON value.",
    )
    @click.option("--inputs", "file", type=FILE, help="Inputs by name, in an .npz or a JSON object.")
    @click.option(
        "--seed", type=click.IntRange(0), default=0, metavar="N", help="For made-up inputs. Default: 0."
    )
    @functools.wraps(command)
    def wrapper(named: dict[str, str], file: Path | None, **arguments: Any) -> None:
        from mil2onnx.runtime.files import read_arrays

        inputs = read_arrays(file) if file else {}
        command(inputs=inputs | {name: _file_or_value(text) for name, text in named.items()}, **arguments)

    return wrapper


def _file_or_value(text: str) -> Any:
    from mil2onnx.errors import Mil2OnnxError
    from mil2onnx.runtime.files import parse_json

    spelled = re.sub(r"\b(?:inf|nan|True|False)\b", lambda word: _SPELLINGS[word[0]], text)
    for literal in (spelled, f"[{spelled}]") if text.strip() else ():
        try:
            return parse_json(literal)
        except ValueError:
            continue
    path = os.path.expanduser(text)  # noqa: PTH111 (the shell leaves a ~ after "=" alone)
    if not os.path.exists(path):  # noqa: PTH110
        raise Mil2OnnxError(f"{text[:200]!r} is neither a file that exists nor a value such as 5 or [[1, 2]]")
    return Path(path)


_SPELLINGS = {"inf": "Infinity", "nan": "NaN", "True": "true", "False": "false"}
