"""Runs examples on one provider. `selftest` does so in a process of its own, as a driver may crash."""

import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.evaluation.comparison import HALF_PRECISION_DB, SAME_PRECISION_DB, compare
from mil2onnx.runtime import providers
from mil2onnx.runtime.providers import ProviderError
from mil2onnx.selftesting import examples
from mil2onnx.session import Session


@dataclass(frozen=True, kw_only=True)
class Trial:
    example: str
    precision: str
    passed: bool
    snr_db: float | None = None  # The worst output's.
    min_snr: float | None = None
    placement: Mapping[str, int] = field(default_factory=dict)
    problem: str | None = None

    @classmethod
    def failed(cls, example: str, precision: str, problem: str) -> Self:
        return cls(example=example, precision=precision, passed=False, problem=problem)


def run_trial(ep: str, example: str, precision: str, folder: Path) -> Trial:
    """Runs it as `run` would, so with the first-run check, whose error names the op that diverges."""
    source, calls = examples.load(example, folder)
    is_exact = precision == "fp32" and not providers.find(ep).may_lower_precision
    floor = SAME_PRECISION_DB if is_exact else HALF_PRECISION_DB
    try:
        session = Session(source, ep, precision=precision)
        results = [session.run(call.inputs) for call in calls]
    except Mil2OnnxError as error:
        # The session adds advice about options that `selftest` does not have.
        problem = str(error.__cause__ if isinstance(error.__cause__, ProviderError) else error)
        # The report is made to be shared. The folder's path may name the user, and CUDA names the host.
        problem = re.sub(r"hostname=\S+ ; ", "", problem.replace(f"{folder}{os.sep}", ""))
        return Trial.failed(example, precision, problem)
    comparisons = [
        compare(name, outputs[name], expected, floor)
        for call, outputs in zip(calls, results)
        for name, expected in call.expected.items()
    ]
    problems = [
        f"'{printable(each.name)}' is wrong ({each.note or f'{each.snr_db:.1f} dB, under {floor:g}'})"
        for each in comparisons
        if not each.passed
    ]
    return Trial(
        example=example,
        precision=precision,
        passed=not problems,
        snr_db=min((each.snr_db for each in comparisons if each.snr_db is not None), default=None),
        min_snr=floor,
        placement=session.placement,
        problem=next(iter(problems), None),
    )


def main() -> None:
    """Reads a job on stdin, and writes a line of JSON as soon as each trial ends."""
    job = json.load(sys.stdin)
    with Path(job["results"]).open("w", encoding="ascii") as results:
        for example, precision in job["planned"]:
            trial = run_trial(job["ep"], example, precision, Path(job["folder"]))
            print(json.dumps(asdict(trial)), file=results, flush=True)
