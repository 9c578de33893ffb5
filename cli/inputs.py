"""The options that give a model its inputs."""

from __future__ import annotations

import functools
import glob
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mil2onnx.errors import Mil2OnnxError, printable

from .options import FILE, Command, pairs

if TYPE_CHECKING:
    from mil2onnx.media.input_file import InputFile

_STDIN = "-"


def input_options(command: Command) -> Command:
    """The command gets `inputs`, the values by name, and `seed`."""

    @functools.wraps(command)
    def wrapper(inputs: Any, inputs_file: Path | None, **arguments: Any) -> None:
        if not isinstance(inputs, dict):
            raise Mil2OnnxError(
                f"{inputs_file} is a table of rows, which only 'run' takes: give an .npz or JSON"
            )
        command(inputs=inputs, **arguments)

    return input_options_with_rows(wrapper)


def input_options_with_rows(command: Command) -> Command:
    """As `input_options`, but `inputs` may be a table, and the command also gets `inputs_file`."""

    @click.option(
        "-i",
        "--input",
        "named",
        multiple=True,
        metavar="NAME=FILE|VALUE",
        callback=pairs,
        help="An input: an array, table, photo or recording, - for a pipe, or a value such as [[1, 2]].",
    )
    @click.option(
        "--inputs",
        "inputs_file",
        type=FILE,
        help="Inputs by name, in an .npz or a JSON object. For run, also a CSV of rows.",
    )
    @click.option(
        "--seed", type=click.IntRange(0), default=0, metavar="N", help="For made-up inputs. Default: 0."
    )
    @functools.wraps(command)
    def wrapper(named: dict[str, str], inputs_file: Path | None, **arguments: Any) -> None:
        from mil2onnx.session.running import read_inputs

        if [*named.values(), str(inputs_file)].count(_STDIN) > 1:
            raise click.UsageError("only one input can come from the pipe")
        values = {name: _file_or_value(name, text) for name, text in named.items()}
        inputs = read_inputs(_file(str(inputs_file)), values) if inputs_file else values
        command(inputs=inputs, inputs_file=inputs_file, **arguments)

    return wrapper


def _file(place: str) -> InputFile:
    from mil2onnx.media.input_file import InputFile

    return (
        InputFile.from_stream(Path("standard input"), sys.stdin.buffer)
        if place == _STDIN
        else InputFile.at(place)
    )


def _file_or_value(name: str, text: str) -> Any:
    """Other text is passed on. Only the model's input can tell a word from a folder or a mistyped path."""
    from mil2onnx.media import literals

    try:
        return literals.parse(text)
    except ValueError as error:
        problem = printable(str(error))
    path = os.path.expanduser(text)  # noqa: PTH111 (the shell leaves a ~ after "=" alone)
    if text == _STDIN or (os.path.exists(path) and not os.path.isdir(path)):  # noqa: PTH110, PTH112
        return _file(path)
    if literals.looks_nested(text) and not os.path.exists(path) and not glob.glob(path):  # noqa: PTH110, PTH207
        raise Mil2OnnxError(f"cannot read the value of {printable(name)!r}: {problem}")
    return path
