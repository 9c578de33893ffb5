"""Options that several commands share."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.options import (
    ALL_TARGETS,
    ARCHITECTURES,
    COMPUTE_UNITS,
    IO_TYPES,
    PRECISIONS,
    PROVIDERS,
    QUANTIZATIONS,
    batch_size,
)
from mil2onnx.spelling import find_choice

Command = Callable[..., None]
# Not pathlib paths, which would fold the two slashes of hf://.
PLACE = click.Path(readable=False)
FILE = click.Path(path_type=Path, readable=False)
EP_NAMES = "|".join(("auto", *PROVIDERS, "OTHER"))


class Word(click.Choice[str]):
    """One of a few words, in any case or by another of its usual names."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(find_choice(value, self.choices) or value, param, ctx)


def pairs(_: click.Context, parameter: click.Parameter, items: Sequence[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for item in items:
        name, separator, value = item.partition("=")
        if not (name and separator):
            raise click.BadParameter(f"{item!r} is not of the form {parameter.metavar}")
        if name in values:
            raise click.BadParameter(f"{name!r} is given twice")
        values[name] = value
    return values


def _shapes(
    context: click.Context, parameter: click.Parameter, items: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, text in pairs(context, parameter, items).items():
        sizes = re.split(r"\s*[xX\u00d7,*]\s*|\s+", text.strip("[](), "))
        if not all(re.fullmatch("[0-9]{1,10}", size) for size in sizes):
            raise click.BadParameter(f"{text!r} is not a shape such as 1x128")
        shapes[name] = tuple(map(int, sizes))
    return shapes


def _numbers(context: click.Context, parameter: click.Parameter, items: Sequence[str]) -> dict[str, float]:
    numbers = {}
    for name, text in pairs(context, parameter, items).items():
        try:
            numbers[name] = float(text.strip("[] "))
        except ValueError:
            raise click.BadParameter(f"{text!r} is not a number") from None
    return numbers


def _batch(_: click.Context, __: click.Parameter, text: str | None) -> int | str | None:
    try:
        return None if text is None else batch_size(text)
    except Mil2OnnxError as error:
        raise click.BadParameter(str(error)) from None


def _names(_: click.Context, __: click.Parameter, items: Sequence[str]) -> list[str]:
    return [name.strip() for item in items for name in item.split(",")]


def _group(key: str, *options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Adds the options to a command, which gets those that were given as one dict, `key`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in names}
            command(
                **arguments, **{key: {name: value for name, value in values.items() if value is not None}}
            )

        decorated: Any = wrapper
        for option in reversed(options):
            decorated = option(decorated)
        names = [parameter.name for parameter in decorated.__click_params__[-len(options) :]]
        return wrapper

    return decorate


conversion_options = _group(
    "conversion",
    click.option(
        "--target",
        type=Word(ALL_TARGETS),
        help="What to tune for. Default: portable, or the provider that runs it.",
    ),
    click.option(
        "--precision",
        type=Word(PRECISIONS),
        help="fp32, or the source's own types. Default: the target's.",
    ),
    click.option(
        "--function", metavar="NAME", help="Which function of the model. Default: the model's own default."
    ),
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        metavar="NAME=1x128",
        callback=_shapes,
        help="Pin a flexible input's shape.",
    ),
    click.option(
        "--batch",
        metavar="N|any",
        callback=_batch,
        help="Take N samples in a call, or any number, where the model takes one.",
    ),
    click.option(
        "--outputs",
        multiple=True,
        metavar="NAME[=NEW],...",
        callback=_names,
        help="Choose or rename the outputs. Any value of the model can be one.",
    ),
    click.option("--io-type", type=Word(IO_TYPES), help="The type for all float inputs and outputs."),
    click.option(
        "--default",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_numbers,
        help="The value of an optional input where it is left out.",
    ),
    click.option("--weights", type=PLACE, help="The weight file, or its folder, if it is not in the model."),
    click.option("--synthetic-weights", is_flag=True, help="Use random weights, to inspect or benchmark."),
    click.option(
        "--external-data/--single-file", default=None, help="Where the weights go. Default: by their size."
    ),
    click.option(
        "--expand-weights", is_flag=True, help="Store weights dense, in the type that they are computed in."
    ),
    click.option(
        "--keep-compressed", is_flag=True, help="Keep the file small, whatever loading it takes in memory."
    ),
    click.option(
        "--quantize",
        type=Word(QUANTIZATIONS),
        help="With the cpu target: about a byte a weight and faster, at an error that is measured.",
    ),
    click.option(
        "--arch", type=Word(ARCHITECTURES), help="The processor for --target cpu. Default: this one."
    ),
    click.option(
        "--int8-activations",
        is_flag=True,
        help="With the cpu target and 4-bit or 8-bit weights: faster, and much less exact.",
    ),
    click.option(
        "--without",
        multiple=True,
        metavar="RULE",
        callback=_names,
        help="Switch a rewrite off; repeat it for several. 'mil2onnx rules' lists them.",
    ),
    click.option(
        "--tune", is_flag=True, help="Time the rewrites that do not pay everywhere, and keep the best."
    ),
    click.option(
        "--tokenizer",
        metavar="NAME_OR_FOLDER",
        help="For a target that ships one: its hub name, or its folder.",
    ),
)

provider_options = _group(
    "provider",
    click.option(
        "--ep-option",
        "ep_options",
        multiple=True,
        metavar="KEY=VALUE",
        callback=pairs,
        help="Passed to the provider.",
    ),
    click.option(
        "--threads",
        type=click.IntRange(1, 4096),
        metavar="N",
        help="CPU threads. Default: one for each core.",
    ),
    click.option("--device", type=click.IntRange(0), metavar="N", help="Which GPU, for cuda."),
    click.option(
        "--compute-units",
        type=Word(COMPUTE_UNITS),
        help="For coreml. Default: ALL.",
    ),
)

ep_option = click.option(
    "--ep",
    metavar=EP_NAMES,
    default="auto",
    help="The provider; 'mil2onnx providers' lists them. Default: the best one present.",
)
