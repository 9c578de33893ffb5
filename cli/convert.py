"""`mil2onnx convert`."""

from typing import Any

import click

import mil2onnx
from mil2onnx.limits import size_text

from .options import PLACE, conversion_options
from .output import progress_bar, reporting, say, say_json, tell


@click.command()
@click.argument("source", type=PLACE)
@click.option("-o", "--output", type=PLACE, help="The ONNX file. Default: the model's name, in this folder.")
@click.option(
    "--all-functions", is_flag=True, help="Write a file for each function, sharing one weights file."
)
@reporting
@conversion_options
def convert(
    source: str, output: str | None, all_functions: bool, conversion: dict[str, Any], as_json: bool
) -> None:
    """Convert a Core ML model to ONNX.

    SOURCE is a .mlmodelc, a .mlpackage, a .mlmodel, MIL text, a zip or folder that holds one of those,
    or hf://owner/repo/path.
    """
    if all_functions and "function" in conversion:
        raise click.UsageError("--function and --all-functions exclude each other")
    with progress_bar() as progress:
        report = mil2onnx.convert(
            source, output, all_functions=all_functions, progress=progress, **conversion
        )
    for notice in report.notices:
        tell(notice, "notice")
    if as_json:
        return say_json(report)
    for model in report.models:
        say(
            f"{model.path}: {model.nodes} nodes, target {model.interface.target}, precision {model.interface.precision}"
        )
    if report.data_path:
        say(f"{report.data_path}: the weights; keep this file beside the model")
    say(f"{size_text(report.size)} written and checked in {report.seconds:.1f} s")
