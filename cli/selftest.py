"""`mil2onnx selftest`."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING

import click

import mil2onnx
from mil2onnx.display import counted

from .options import eps_flag
from .output import Verdict, progress_bar, reporting, say, say_json, say_table, say_verdict

if TYPE_CHECKING:
    from mil2onnx.selftesting import ProviderTest, SelfTest
    from mil2onnx.selftesting.trials import Trial


@click.command()
@eps_flag("A provider to test; repeat it for several. Default: all that are present.")
@reporting
def selftest(eps: tuple[str, ...], as_json: bool) -> None:
    """Check that this machine gives right results.

    It runs the bundled examples on each provider, and compares them with stored results. Paste what it
    prints into a bug report.
    """
    with progress_bar() as progress:
        result = mil2onnx.selftest(eps, progress=progress)
    say_json(result) if as_json else _print_result(result)
    if not result.passed:
        sys.exit(1)


def _print_result(result: SelfTest) -> None:
    machine = result.machine
    about = [
        ("system", machine.system),
        ("processor", machine.processor),
        *(("accelerator", name) for name in machine.accelerators),
        ("versions", ", ".join(f"{name} {version}" for name, version in machine.versions.items())),
    ]
    say_table(about, indent="")
    for test in result.providers:
        say()
        _print_provider(test)
    say()
    trials = [trial for test in result.providers for trial in test.trials]
    count = f"{sum(trial.passed for trial in trials)} of {counted(len(trials), 'run')} were right"
    unstarted = "".join(f"; {test.provider} cannot start" for test in result.providers if test.problem)
    say_verdict(Verdict("passed" if result.passed else "FAILED", result.passed), f": {count}{unstarted}")


def _print_provider(test: ProviderTest) -> None:
    if test.problem:
        return say(f"{'skipped' if test.passed is None else 'failed'}: {test.problem}")
    precisions = dict.fromkeys(trial.precision for trial in test.trials)
    headings = [test.provider, *(cell for precision in precisions for cell in (precision, "SNR", "nodes"))]
    rows: dict[str, list[object]] = {}
    for trial in test.trials:
        rows.setdefault(trial.example, [trial.example]).extend(_cells(trial, test.provider))
    say_table([headings, *rows.values()], indent="")
    for trial in test.trials:
        if trial.problem:
            say(f"{trial.example} at {trial.precision} precision: {trial.problem}")


def _cells(trial: Trial, provider: str) -> list[object]:
    snr = "" if trial.snr_db is None else "exact" if trial.snr_db == math.inf else f"{trial.snr_db:.0f} dB"
    total = sum(trial.placement.values())
    nodes = f"{trial.placement.get(provider, 0)} of {total}" if total else ""
    return [Verdict("ok" if trial.passed else "FAIL", trial.passed), snr, nodes]
