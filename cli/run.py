"""`mil2onnx run`."""

import json
import sys
from pathlib import Path
from typing import Any

import click

import mil2onnx
from mil2onnx.display import counted, printable
from mil2onnx.options import InputOptions, Options, SessionOptions

from .options import FILE, PLACE, Command, ep_flag, flag, flags_of, input_flags
from .output import for_json, progress_bar, reporting, say_as_is, say_json, tell
from .run_screens import print_file, print_report, tell_fit, tell_provider
from .run_text import or_on_text


@click.command(cls=Command)
@click.argument("model", type=PLACE)
@click.option(
    "-o",
    "--output",
    type=FILE,
    help="Save the outputs as .npz, .npy, .json, .csv, .png, .jpg, .mp4 or .wav. For many inputs, a folder.",
)
@reporting
@input_flags
@flag("Inputs", "--random-inputs", is_flag=True, help="Make up the inputs that are not given.")
@flag("Inputs", "--load-state", type=FILE, help="Start from the state in this .npz, and not from zeros.")
@flag("Inputs", "--save-state", type=FILE, help="Save the state after the run to this .npz.")
@or_on_text
@ep_flag
@flags_of(SessionOptions, InputOptions, Options)
def run(model: str, output: Path | None, as_json: bool, **options: Any) -> None:
    """Run an ONNX file or a Core ML model.

    A Core ML model is converted once, and cached. An input may be a folder or a quoted pattern, to run
    each file. --inputs may be a CSV, to run each row.
    """

    def show_file(report: dict[str, Any]) -> None:
        if "error" in report:
            path, error = printable(str(report["file"])), report["error"]
            tell(error if path in error else f"{path}: {error}", "error")
        if "file" in report and as_json:
            say_as_is(json.dumps(for_json(report)))
        elif "file" in report and "error" not in report:
            print_file(report)

    with progress_bar() as progress:
        reports = mil2onnx.run(model, output=output, on_report=show_file, progress=progress, **options)
    done = [report for report in reports if "error" not in report]
    if done:
        tell_fit(done[-1])
        tell_provider(done[-1])
    if "file" not in reports[0]:
        return say_json(reports[0]) if as_json else print_report(reports[0])
    failures = len(reports) - len(done)
    unit = "page" if "page" in reports[0] else "frame" if "frame" in reports[0] else "file"
    summary = f"ran {counted(len(done), unit)}" + (f", and {failures:,} failed" if failures else "")
    tell(f"{summary}; saved {output}" if output else summary)
    if failures:
        sys.exit(1)
