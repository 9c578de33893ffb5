"""Finds out whether one case goes wrong."""

from tests.differential.comparison import may_fail_by_rounding, wrong_value
from tests.differential.worker import Fault


def fault_of(case, worker):
    """Raises `SkippedError` if the case's engine cannot run it."""
    results = worker.run(case.files(), case.options, list(map(case.onnx_feeds, case.runs)), case.engine)
    if isinstance(results, Fault):
        is_excused = results.kind == "failure to run" and may_fail_by_rounding(case)
        return None if is_excused else results
    for run, outputs in zip(case.runs, results, strict=True):
        if detail := wrong_value(case, run, outputs):
            return Fault("wrong value", f"in run {run}, {detail}")
    return None
