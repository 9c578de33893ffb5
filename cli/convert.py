"""`mil2onnx convert`."""

from __future__ import annotations

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

import mil2onnx
from mil2onnx.limits import size_text

from .options import PLACE, conversion_options
from .output import progress_bar, reporting, say, say_json, tell
from .verify import print_verification

if TYPE_CHECKING:
    from mil2onnx.evaluation.verification import Verification
    from mil2onnx.output.publishing import Report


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
    checks: list[Verification] = []
    if verify:
        report, checks = _verified(source, output, all_functions, conversion, as_json)
    else:
        with progress_bar() as progress:
            report = mil2onnx.convert(
                source, output, all_functions=all_functions, progress=progress, **conversion
            )
    for notice in report.notices:
        tell(notice, "notice")
    if as_json:
        return say_json(asdict(report) | {"verifications": checks})
    for check in checks:
        print_verification(check)
    for model in report.models:
        made = f"target {model.interface.target}, precision {model.interface.precision}"
        say(f"{model.path}: {model.nodes} nodes, {made}")
    if report.data_path:
        say(f"{report.data_path}: the weights; keep this file beside the model")
    say(f"{size_text(report.size)} written and checked in {report.seconds:.1f} s")


def _verified(
    source: str, output: str | None, all_functions: bool, conversion: dict[str, Any], as_json: bool
) -> tuple[Report, list[Verification]]:
    from mil2onnx.evaluation.verification import VerificationError, convert_verified

    try:
        with progress_bar() as progress:
            return convert_verified(source, output, all_functions, progress, **conversion)
    except VerificationError as error:
        if as_json:
            say_json({"error": "the verification failed", "verifications": error.verifications})
        else:
            for check in error.verifications:
                print_verification(check)
        tell(str(error), "error")
        sys.exit(1)
