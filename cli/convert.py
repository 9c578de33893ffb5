"""`mil2onnx convert`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import mil2onnx
from mil2onnx.display import size_text
from mil2onnx.options import InputOptions, Options

from .many import Shown, one_or_many, show_in_turn
from .options import PLACE, Command, flags_of
from .output import Verdict, progress_bar, reporting, say, say_json, tell
from .verify import print_verification

if TYPE_CHECKING:
    from mil2onnx.evaluation.many import Outcome
    from mil2onnx.output.publishing import Report


@click.command(cls=Command)
@click.argument("sources", metavar="SOURCE...", type=PLACE, nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    type=PLACE,
    help="The ONNX file, or the folder for several. Default: the model's name, in this folder.",
)
@click.option(
    "--all-functions", is_flag=True, help="Write a file for each function, sharing one weights file."
)
@click.option("--verify", is_flag=True, help="Check the numbers as verify does, and write only if they pass.")
@reporting
@flags_of(Options, InputOptions)
def convert(sources: Sequence[str], output: str | None, as_json: bool, **options: Any) -> None:
    """Convert Core ML models to ONNX.

    A SOURCE is a .mlmodelc, a .mlpackage, a .mlmodel, MIL text, an archive or folder that holds any number
    of those, or hf://owner/repo/path.
    """

    def show(outcome: Outcome[Report]) -> Shown:
        if not (report := outcome.result):
            return _show_failure(outcome.error, as_json), ()
        for notice in report.notices:
            tell(f"{outcome.source}: {notice}", "notice")
        others = len(report.models) - 1 + bool(report.data_path)
        files = str(report.path.relative_to(Path(output or "."))) + (f" and {others} more" if others else "")
        verdict = Verdict("verified" if options["verify"] else "converted", True)
        return {"verifications": [], **vars(report)}, (verdict, size_text(report.size), files)

    def many(sources: Sequence[str]) -> None:
        with progress_bar() as progress:
            outcomes = mil2onnx.convert_many(sources, output, progress=progress, **options)
            show_in_turn(outcomes, show, ("result", "size", "written"), as_json)

    one_or_many(sources, lambda source: _convert_one(source, output, options, as_json), many)


def _convert_one(source: str, output: str | None, options: dict[str, Any], as_json: bool) -> None:
    try:
        with progress_bar() as progress:
            report = mil2onnx.convert(source, output, progress=progress, **options)
    except mil2onnx.VerificationError as error:
        fields = _show_failure(error, as_json)
        if as_json:
            say_json(fields)
        tell(str(error), "error")
        sys.exit(1)
    for notice in report.notices:
        tell(notice, "notice")
    if as_json:
        return say_json({"verifications": [], **vars(report)})
    for check in getattr(report, "verifications", ()):
        print_verification(check)
    for model in report.models:
        made = f"target {model.interface.target}, precision {model.interface.precision}"
        say(f"{model.path}: {model.nodes} nodes, {made}")
    if report.data_path:
        say(f"{report.data_path}: the weights; keep this file beside the model")
    say(f"{size_text(report.size)} written and checked in {report.seconds:.1f} s")


def _show_failure(error: Exception | None, as_json: bool) -> dict[str, Any]:
    if not isinstance(error, mil2onnx.VerificationError):
        return {"error": str(error)}
    for check in () if as_json else error.verifications:
        print_verification(check)
    return {"error": "the verification failed", "verifications": error.verifications}
