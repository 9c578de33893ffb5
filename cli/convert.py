"""`mil2onnx convert`."""

import atexit
import gc
import sys
from dataclasses import asdict
from typing import Any

import click

import mil2onnx
from mil2onnx.limits import size_text

from .options import PLACE, conversion_options
from .output import progress_bar, reporting, say, say_json, tell
from .verify import print_verification


@click.command()
@click.argument("source", type=PLACE)
@click.option("-o", "--output", type=PLACE, help="The ONNX file. Default: the model's name, in this folder.")
@click.option(
    "--all-functions", is_flag=True, help="Write a file for each function, sharing one weights file."
)
@click.option("--verify", is_flag=True, help="Check the numbers as verify does, and write only if they pass.")
@reporting
@conversion_options
def convert(
    source: str,
    output: str | None,
    all_functions: bool,
    verify: bool,
    conversion: dict[str, Any],
    as_json: bool,
) -> None:
    """Convert a Core ML model to ONNX.

    SOURCE is a .mlmodelc, a .mlpackage, a .mlmodel, MIL text, a zip or folder that holds one of those,
    or hf://owner/repo/path.
    """
    if all_functions and "function" in conversion:
        raise click.UsageError("--function and --all-functions exclude each other")
    checks = _verifications(source, all_functions, conversion) if verify else []
    for check in () if as_json else checks:
        print_verification(check)
    if not all(check.passed for check in checks):
        tell("the verification failed, so nothing was written", "error")
        if as_json:
            say_json({"error": "the verification failed", "verifications": checks})
        sys.exit(1)
    atexit.register(gc.freeze)  # Collecting a large graph at exit takes seconds, and serves nothing.
    with progress_bar() as progress:
        report = mil2onnx.convert(
            source, output, all_functions=all_functions, progress=progress, **conversion
        )
    for notice in report.notices:
        tell(notice, "notice")
    if as_json:
        return say_json(asdict(report) | {"verifications": checks})
    for model in report.models:
        made = f"target {model.interface.target}, precision {model.interface.precision}"
        say(f"{model.path}: {model.nodes} nodes, {made}")
    if report.data_path:
        say(f"{report.data_path}: the weights; keep this file beside the model")
    say(f"{size_text(report.size)} written and checked in {report.seconds:.1f} s")


def _verifications(source: str, all_functions: bool, conversion: dict[str, Any]) -> list[Any]:
    """On the target's own provider if it is here, and otherwise on the CPU."""
    from mil2onnx.runtime.providers import present

    options = {"target": "portable", **conversion}
    ep = options["target"] if options["target"] in present() else "cpu"
    if not all_functions:
        return [mil2onnx.verify(source, ep, **options)]
    functions = mil2onnx.inspect(source, **options).functions
    return [mil2onnx.verify(source, ep, function=function.name, **options) for function in functions]
