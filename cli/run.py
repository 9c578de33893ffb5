"""`mil2onnx run`."""

from __future__ import annotations

import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import mil2onnx
from mil2onnx.errors import counted, printable
from mil2onnx.options import FITS

from .inputs import input_options_with_rows
from .options import FILE, PLACE, Word, conversion_options, ep_option, pairs, provider_options
from .output import progress_bar, reporting, say_as_is, say_json, tell
from .run_screens import print_file, print_report, tell_provider
from .sections import SectionedCommand

if TYPE_CHECKING:
    from mil2onnx.session.job import Job


@click.command(cls=SectionedCommand)
@click.argument("model", type=PLACE)
@click.option(
    "-o",
    "--output",
    type=FILE,
    help="Save the outputs as .npz, .npy, .json, .csv, .png, .jpg or .wav. For many inputs, a folder.",
)
@click.option("--random-inputs", is_flag=True, help="Make up the inputs that are not given.")
@click.option(
    "--fit",
    type=Word(FITS),
    help="How a photo gets the model's size. Default: letterbox for a detector, else stretch.",
)
@click.option(
    "--sample-rate", type=click.IntRange(1), metavar="HZ", help="The model's; recordings are resampled."
)
@click.option("--frames", is_flag=True, help="Run a long recording window by window.")
@click.option("--hop", type=click.IntRange(1), metavar="N", help="New samples in each window. Default: all.")
@click.option(
    "--feed-back",
    multiple=True,
    metavar="OUT=IN",
    callback=pairs,
    help="Give an output to the next frame as an input.",
)
@click.option("--load-state", type=FILE, help="Start from the state in this .npz, and not from zeros.")
@click.option("--save-state", type=FILE, help="Save the state after the run to this .npz.")
@ep_option
@click.option("--allow-fallback", is_flag=True, help="Run on the CPU if the provider is absent or fails.")
@click.option("--no-check", is_flag=True, help="Do not compare the first run on a provider with the CPU.")
@reporting
@input_options_with_rows
@provider_options
@conversion_options
def run(
    model: str,
    inputs: Any,
    inputs_file: Path | None,
    output: Path | None,
    random_inputs: bool,
    seed: int,
    load_state: Path | None,
    save_state: Path | None,
    provider: dict[str, Any],
    conversion: dict[str, Any],
    as_json: bool,
    **settings: Any,
) -> None:
    """Run an ONNX file or a Core ML model.

    A Core ML model is converted once, and cached. An input may be a folder or a quoted pattern, to run
    each file. --inputs may be a CSV, to run each row.
    """
    from mil2onnx.session.job import Job, Request

    request = Request(
        inputs=inputs,
        inputs_file=inputs_file,
        seed=seed if random_inputs else None,
        output=output,
        load_state=load_state,
        save_state=save_state,
    )
    with progress_bar() as progress:
        job = Job(mil2onnx.Session(model, progress=progress, **settings, **provider, **conversion), request)
        report = None if job.items else job.run()
    if report is None:
        return _run_each(job, output, as_json)
    tell_provider(report)
    return say_json(report) if as_json else print_report(report)


def _run_each(job: Job, output: Path | None, as_json: bool) -> None:
    from mil2onnx.session.reports import json_line

    failures, last_success = 0, None
    with progress_bar() as progress, closing(job.run_each(progress)) as reports:
        for report in reports:
            if "error" in report:
                failures += 1
                path, error = printable(str(report["file"])), report["error"]
                tell(error if path in error else f"{path}: {error}", "error")
            else:
                last_success = report
            if as_json:
                say_as_is(json_line(report))
            elif "error" not in report:
                print_file(report)
    if last_success:
        tell_provider(last_success)
    done = f"ran {counted(len(job.items) - failures, 'file')}" + (
        f", and {failures:,} failed" if failures else ""
    )
    tell(f"{done}; saved {output}" if output else done)
    if failures:
        sys.exit(1)
