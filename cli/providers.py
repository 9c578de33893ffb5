"""`mil2onnx providers`."""

import click

from .output import Verdict, reporting, say_json, say_table


@click.command()
@reporting
def providers(as_json: bool) -> None:
    """List the providers that are present, and how to get the others."""
    from mil2onnx.runtime.providers import summaries

    found = sorted(summaries(), key=lambda each: not each.present)
    if as_json:
        return say_json({"providers": found})
    rows = []
    for each in found:
        use = "auto may take it" if each.automatic else f"ask for it with --ep {each.name}"
        rows.append([each.name, Verdict("present", True) if each.present else "absent", each.cure or use])
    say_table(rows, indent="")
