"""Runs default files in other runtimes, and prints the table that docs/reference/deployment.md has.

    python -m scripts.check_downstream [VERSION [PYTHON]]

It needs Node, npm and Chromium, which is `chromium` on the PATH or the value of CHROMIUM. VERSION is that of
an old ONNX Runtime, and defaults to 1.15.0, the oldest with a wheel for Python 3.11. 1.14.0, the first with
opset 18, needs a PYTHON of 3.10 or older.
"""

import os
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from scripts.downstream import runtimes
from scripts.downstream.cases import Case, Outcome, all_cases

# The refusals that the manual explains, by runtime and a part of the message. Any other one fails.
KNOWN_REFUSALS = {"opencv": ("unsupported datatype 'STRING'", "only 5D block layout is supported")}


def problem(runtime: runtimes.Runtime, outcome: Outcome) -> str | None:
    is_known = any(part in (outcome.error or "") for part in KNOWN_REFUSALS.get(runtime.key, ()))
    return None if is_known else outcome.wrong or outcome.error


def cell(outcomes: Sequence[Outcome]) -> str:
    if any(each.wrong for each in outcomes):
        return "WRONG"
    if any(each.error for each in outcomes):
        return "refused"
    lowest = min(each.snr_db for each in outcomes)
    return "exact" if lowest == float("inf") else f"{lowest:.0f} dB"


def check(chosen: Sequence[runtimes.Runtime], cases: Sequence[Case]) -> list[str]:
    """Prints the table, and returns the problems."""
    rows: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        rows[case.row].append(case)
    cells: dict[str, list[str]] = defaultdict(list)
    problems = []
    for runtime in chosen:
        runtime.run(cases)
        for row, members in rows.items():
            outcomes = [case.outcome() for case in members]
            cells[row].append(cell(outcomes))
            for case, outcome in zip(members, outcomes):
                if found := problem(runtime, outcome):
                    problems.append(f"{runtime.title}, {case.folder.name}: {found}")
    header = ["Model", *(runtime.title for runtime in chosen)]
    for line in (header, ["---"] * len(header), *([row, *cells[row]] for row in rows)):
        print(f"| {' | '.join(line)} |")
    return problems


def main(version: str = "1.15.0", python: str = sys.executable) -> int:
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if not chromium:
        sys.exit("Chromium was not found: put `chromium` on the PATH, or set CHROMIUM")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        chosen = [
            runtimes.onnxruntime(folder, version, python),
            browser := runtimes.browser(folder, chromium),
            replace(browser, title="The same, with `--target cpu`", target="cpu"),
            runtimes.openvino(folder),
            runtimes.opencv(folder),
        ]
        cases = all_cases(folder / "cases")
        problems = check(chosen, cases)
    print("", *problems, f"{len(cases)} files in {len(chosen)} runtimes, {len(problems)} problems", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
