"""`mil2onnx run`."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

import mil2onnx
from mil2onnx.display import counted, json_ready
from mil2onnx.options import InputOptions, Options, SessionOptions

from .options import FILE, PLACE, Command, ep_flag, flag, flags_of, input_flags
from .output import for_json, progress_bar, reporting, say_as_is, say_json, tell, tell_failure
from .run_screens import print_file, print_report, tell_fit, tell_provider
from .run_text import or_on_text

_STEPS_AT_ONCE = 1000


@click.command(cls=Command)
@click.argument("model", type=PLACE)
@click.option(
    "-o",
    "--output",
    type=FILE,
    help="Save as .npz, .npy, .json, .csv, .png, .jpg, .mp4 or .wav. For many files, a folder or a .csv.",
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
    counts: Counter[str] = Counter()
    last: dict[str, Any] = {}  # The latest report of a call of the model that succeeded.

    def show(report: dict[str, Any]) -> None:
        nonlocal last
        last = last if "error" in report or "resumed" in report else report
        if "file" in report:
            counts["failed" if "error" in report else "resumed" if "resumed" in report else "ran"] += 1
            _show_file(report, as_json)

    try:
        with progress_bar() as progress:
            mil2onnx.run(model, output=output, on_report=show, progress=progress, **options)
    except BaseException:
        if counts and output and "frame" not in last:
            tell(f"the results of {counted(counts.total(), 'file')} are kept: run the same command to go on")
        raise
    if last:
        tell_fit(last)
        tell_provider(last)
    if not counts:
        return _say_json_report(last) if as_json else print_report(last)
    unit = "page" if "page" in last else "frame" if "frame" in last else "file"
    summary = f"ran {counted(counts['ran'], unit)}"
    summary += f" after the {counts['resumed']:,} of a stopped run" if counts["resumed"] else ""
    summary += f", and {counts['failed']:,} failed" if counts["failed"] else ""
    tell(f"{summary}; saved {output}" if output else summary)
    if counts["failed"]:
        sys.exit(1)


def _show_file(report: dict[str, Any], as_json: bool) -> None:
    if "error" in report:
        tell_failure(str(report["file"]), report["error"])
    if as_json:
        say_as_is(json.dumps(for_json(report)))
    elif "error" not in report:
        print_file(report)


def _say_json_report(report: dict[str, Any]) -> None:
    """Prints rows or frames a block at a time, as a table may have millions."""
    if not (steps := report.get("steps")):
        return say_json(report)
    others = json.dumps(for_json({key: report[key] for key in report if key != "steps"}), indent=2)
    say_as_is(others.removesuffix("\n}") + ',\n  "steps": [')
    for start in range(0, len(steps), _STEPS_AT_ONCE):
        lines = (f"    {json.dumps(json_ready(step))}" for step in steps[start : start + _STEPS_AT_ONCE])
        say_as_is(",\n".join(lines) + ("," if start + _STEPS_AT_ONCE < len(steps) else "\n  ]\n}"))
