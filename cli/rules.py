"""`mil2onnx rules`."""

import textwrap

import click

from mil2onnx.options import ALL_TARGETS

from .options import Word
from .output import reporting, say, say_json


@click.command()
@click.option("--target", type=Word(ALL_TARGETS), help="List only this target's rules.")
@reporting
def rules(target: str | None, as_json: bool) -> None:
    """List the rewrite rules that --without can switch off."""
    from mil2onnx.targets import all_rules

    found = [rule for rule in all_rules() if target is None or target in rule.targets]
    if as_json:
        return say_json({"rules": found})
    for rule in found:
        targets = "every target" if len(rule.targets) == len(ALL_TARGETS) else ", ".join(rule.targets)
        say(f"{rule.name} ({rule.purpose}; {targets})")
        for line in textwrap.wrap(rule.summary, 78):
            say(f"  {line}")
