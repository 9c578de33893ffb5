"""Makes flags of the table of options, and shows the options that a message names as those flags."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from mil2onnx import Mil2OnnxError
from mil2onnx.options import PROVIDERS, Option, OptionGroup

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

# Not pathlib paths, which would fold the two slashes of hf://.
PLACE = click.Path(readable=False)
FILE = click.Path(path_type=Path, readable=False)
EP_NAMES = "|".join(("auto", *PROVIDERS, "OTHER"))
_NAMED_OPTION = re.compile(r'`(\w+)(?:="?([\w.]+)"?)?`')


class Flag(click.Option):
    """An option that has a heading in its command's help."""

    def __init__(self, *arguments: Any, section: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.section = section


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {"Options": []}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                rows.setdefault(getattr(parameter, "section", "Options"), []).append(row)
        for title in rows:
            with formatter.section(title):
                formatter.write_dl(rows[title], col_max=26)


def flag(section: str, *names: str, **details: Any) -> Decorator:
    return click.option(*names, cls=Flag, section=section, **details)


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def flags_of(*groups: type[OptionGroup]) -> Decorator:
    """Adds a flag for each option of the groups. The command gets None for those that are not given."""
    return together(*(_flag_of(name, kind, row) for group in groups for name, kind, row in group.rows()))


def flags_named(group: type[OptionGroup], *names: str) -> Decorator:
    """Does `flags_of` for only some of a group's options."""
    return together(*(_flag_of(name, kind, row) for name, kind, row in group.rows() if name in names))


def _flag_of(name: str, kind: Any, row: Option) -> Decorator:
    is_list = (row.metavar or "").endswith(",...")
    is_pairs = "=" in (row.metavar or "") and not is_list

    def read(context: click.Context, parameter: click.Parameter, given: Any) -> Any:
        if given in (None, ()):
            return None
        if is_pairs:
            given = _pairs(context, parameter, given)
        try:
            return row.value_of(name, ",".join(given) if is_list else given)
        except Mil2OnnxError as error:
            raise click.BadParameter(with_flags(str(error))) from None

    details: dict[str, Any] = {"metavar": row.metavar, "multiple": is_list or is_pairs}
    if kind in (bool, bool | None):
        details = {"is_flag": True, "default": None}
    elif row.bounds:
        details = {"type": int, "metavar": row.metavar or "N"}
    elif row.choices:
        details = {
            "metavar": f"[{'|'.join(row.choices)}]",
            "shell_complete": lambda _, __, start: [each for each in row.choices if each.startswith(start)],
        }
    return flag(
        row.section, row.flag or f"--{name.replace('_', '-')}", name, help=row.help, callback=read, **details
    )


def _pairs(_: click.Context, parameter: click.Parameter, items: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for item in items:
        name, separator, value = item.partition("=")
        if not (name and separator):
            raise click.BadParameter(f"{item!r} is not of the form {parameter.metavar}")
        if name in values:
            raise click.BadParameter(f"{name!r} is given twice")
        values[name] = value
    return values


input_flags = together(
    flag(
        "Inputs",
        "-i",
        "--input",
        "inputs",
        multiple=True,
        metavar="NAME=FILE|VALUE",
        callback=_pairs,
        help="An input: an array, table, photo or recording, - for a pipe, or a value such as [[1, 2]].",
    ),
    flag(
        "Inputs",
        "--inputs",
        "inputs_file",
        type=PLACE,
        help="Inputs by name, in an .npz or a JSON object, or a CSV of rows.",
    ),
    flag("Inputs", "--seed", type=click.IntRange(0), metavar="N", help="For made-up inputs. Default: 0."),
)
ep_flag = flag(
    "Provider",
    "--ep",
    metavar=EP_NAMES,
    help="The execution provider; 'mil2onnx providers' lists them. Default: the best one present.",
)


def eps_flag(help: str) -> Decorator:
    return flag("Provider", "--ep", "eps", metavar=EP_NAMES, multiple=True, help=help)


def with_flags(message: str) -> str:
    """A message of the library, with each option that it names as a flag."""
    context = click.get_current_context(silent=True)
    group = context.find_root().command if context else None
    commands = group.commands.values() if isinstance(group, click.Group) else ()
    flags = {
        each.name: each for command in commands for each in command.params if isinstance(each, click.Option)
    }

    def shown(found: re.Match[str]) -> str:
        name, value = found.groups()
        if name not in flags:
            return found[0]
        words = (value == "False" and flags[name].secondary_opts) or flags[name].opts
        return words[0] if value in (None, "True", "False") else f"{words[0]} {value}"

    return _NAMED_OPTION.sub(shown, message)
