"""Finds out whether one case goes wrong."""

from tests.differential.comparison import wrong_value
from tests.differential.worker import Fault


def fault_of(case, worker, optimizes=True):
    results = worker.run(case.files(), case.options, list(map(case.onnx_feeds, case.runs)), optimizes)
    if isinstance(results, Fault):
        return results
    for run, outputs in zip(case.runs, results, strict=True):
        if detail := wrong_value(case, run, outputs):
            return Fault("wrong value", f"in run {run}, {detail}")
    return None
