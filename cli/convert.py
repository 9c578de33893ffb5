"""`mil2onnx convert`."""

from __future__ import annotations

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import mil2onnx
from mil2onnx.limits import size_text
from mil2onnx.options import FOLDER_TARGETS, PathLike

from .many import Done, one_or_many, work_through
from .options import PLACE, conversion_options
from .output import Verdict, progress_bar, reporting, say, say_json, tell
from .sections import SectionedCommand
from .verify import print_verification

if TYPE_CHECKING:
    from mil2onnx.evaluation.verification import Verification
    from mil2onnx.output.publishing import Report
    from mil2onnx.sources.collection import Member


@click.command(cls=SectionedCommand)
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
@conversion_options
def convert(
    sources: tuple[str, ...],
    output: str | None,
    all_functions: bool,
    verify: bool,
    conversion: dict[str, Any],
    as_json: bool,
) -> None:
    """Convert Core ML models to ONNX.

    A SOURCE is a .mlmodelc, a .mlpackage, a .mlmodel, MIL text, an archive or folder that holds any number
    of those, or hf://owner/repo/path.
    """
    if all_functions and "function" in conversion:
        raise click.UsageError("--function and --all-functions exclude each other")
    request = _Request(all_functions, verify, conversion, as_json)
    one_or_many(
        sources,
        conversion,
        lambda source: _convert_one(source, output, request),
        lambda members: _convert_many(members, Path(output or "."), request),
    )


@dataclass(frozen=True)
class _Request:
    all_functions: bool
    verify: bool
    conversion: dict[str, Any]
    as_json: bool

    def carry_out(
        self, source: PathLike, output: PathLike | None
    ) -> tuple[Report | None, list[Verification]]:
        """There is no report if the verification failed."""
        with progress_bar() as progress:
            if not self.verify:
                options = {"all_functions": self.all_functions, "progress": progress, **self.conversion}
                return mil2onnx.convert(source, output, **options), []
            from mil2onnx.evaluation.verification import VerificationError, convert_verified

            try:
                return convert_verified(source, output, self.all_functions, progress, **self.conversion)
            except VerificationError as error:
                return None, error.verifications


def _json_fields(report: Report | None, checks: list[Verification]) -> dict[str, Any]:
    return (asdict(report) if report else {"error": "the verification failed"}) | {"verifications": checks}


def _convert_one(source: str, output: str | None, request: _Request) -> None:
    report, checks = request.carry_out(source, output)
    for notice in report.notices if report else ():
        tell(notice, "notice")
    if request.as_json:
        say_json(_json_fields(report, checks))
    else:
        for check in checks:
            print_verification(check)
        if report:
            _print_report(report)
    if report is None:
        tell("the verification failed, so nothing was written", "error")
        sys.exit(1)


def _print_report(report: Report) -> None:
    for model in report.models:
        made = f"target {model.interface.target}, precision {model.interface.precision}"
        say(f"{model.path}: {model.nodes} nodes, {made}")
    if report.data_path:
        say(f"{report.data_path}: the weights; keep this file beside the model")
    say(f"{size_text(report.size)} written and checked in {report.seconds:.1f} s")


def _convert_many(members: list[Member], folder: Path, request: _Request) -> None:
    from mil2onnx.disk.staging import require_outside
    from mil2onnx.sources.collection import output_names

    if folder.is_file() or (folder.suffix.lower() == ".onnx" and not folder.is_dir()):
        raise click.UsageError(f"there are several models, so -o must name a folder, and not {folder}")
    require_outside([member.path for member in members if not member.problem], folder)
    suffix = "" if request.conversion.get("target") in FOLDER_TARGETS else ".onnx"
    outputs = {
        member.label: folder / f"{name}{suffix}" for member, name in zip(members, output_names(members))
    }

    def job(member: Member) -> Done:
        if not request.as_json:
            tell(f"converting {member.label}")
        report, checks = request.carry_out(member.path, outputs[member.label])
        for notice in report.notices if report else ():
            tell(f"{member.label}: {notice}", "notice")
        if not request.as_json and report is None:
            for check in checks:
                print_verification(check)
        return Done(_json_fields(report, checks), _cells(report, folder, bool(checks)) if report else ())

    work_through(members, job, ("result", "size", "written"), request.as_json)


def _cells(report: Report, folder: Path, is_verified: bool) -> tuple[Verdict, str, str]:
    others = len(report.models) - 1 + bool(report.data_path)
    files = str(report.path.relative_to(folder)) + (f" and {others} more" if others else "")
    return Verdict("verified" if is_verified else "converted", True), size_text(report.size), files
