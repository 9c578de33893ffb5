"""`mil2onnx providers`."""

import click

import mil2onnx

from .options import with_flags
from .output import Verdict, reporting, say_json, say_table


@click.command()
@reporting
def providers(as_json: bool) -> None:
    """List the execution providers that are present, and how to get the others."""
    found = mil2onnx.providers()
    if as_json:
        return say_json({"providers": found})
    rows = []
    for each in found:
        use = "auto may take it" if each.automatic else f"ask for it with --ep {each.name}"
        rows.append(
            [each.name, Verdict("present", True) if each.present else "absent", with_flags(each.cure or use)]
        )
    say_table(rows, indent="")
