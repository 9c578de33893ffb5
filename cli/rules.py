"""`mil2onnx rules`."""

import textwrap

import click

import mil2onnx
from mil2onnx.options import ALL_TARGETS

from .options import with_flags
from .output import reporting, say, say_json


@click.command()
@click.option("--target", metavar="|".join(ALL_TARGETS), help="List only this target's rules.")
@reporting
def rules(target: str | None, as_json: bool) -> None:
    """List the rewrite rules that --without can switch off."""
    found = mil2onnx.rules(target)
    if as_json:
        return say_json({"rules": found})
    for rule in found:
        targets = "every target" if len(rule.targets) == len(ALL_TARGETS) else ", ".join(rule.targets)
        say(f"{rule.name} ({rule.purpose}; {targets})")
        for line in textwrap.wrap(with_flags(rule.summary), 78):
            say(f"  {line}")
