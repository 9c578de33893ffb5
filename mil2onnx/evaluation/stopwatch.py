"""The process that `bench` starts. It reads its job on stdin and leaves result.json in the job's folder."""

import json
import re
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.media import array_files
from mil2onnx.options import ProviderOptions
from mil2onnx.runtime import feeds, providers, random_inputs
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.state_buffers import StateBuffers

_LEAST_RUNS, _MOST_RUNS, _BUDGET_MS = 10, 1000, 2000
_PROFILED_RUNS = 4


def peak_memory() -> int:
    if sys.platform == "linux":  # getrusage would start from the parent's peak.
        found = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
        return int(found[1]) * 1024 if found else int(psutil.Process().memory_info().rss)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _milliseconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000


def measure(path: Path, folder: Path, ep: str, settings: ProviderOptions, runs: int | None) -> dict[str, Any]:
    file, provider = OnnxFile.at(path), providers.find(ep)
    arrays = feeds.fit_all(file.interface, array_files.read_arrays(folder / "inputs.npz"))
    state = StateBuffers(file.interface.states)
    engines: list[Engine] = []
    load = _milliseconds(lambda: engines.append(Engine(file, provider, settings)))
    with random_inputs.advising(True):
        times = [_milliseconds(lambda: engines[0].run(arrays, state))]
    while len(times) <= (runs or _LEAST_RUNS) or (
        not runs and len(times) <= _MOST_RUNS and sum(times) < _BUDGET_MS
    ):
        times.append(_milliseconds(lambda: engines[0].run(arrays, state)))
    placement = engines.pop().placement
    result = {"load": load, "times": times, "placement": placement, "peak_memory": peak_memory()}
    # Profiling slows every node down, so it gets runs of its own.
    profiled = Engine(file, provider, replace(settings, profile_prefix=folder / "profile"))
    for _ in range(_PROFILED_RUNS):
        profiled.run(arrays, state)
    return result | {"profile": profiled.session.end_profiling()}


if __name__ == "__main__":
    job = json.load(sys.stdin)
    try:
        outcome = measure(
            Path(job["model"]),
            Path(job["folder"]),
            job["ep"],
            ProviderOptions(**job["settings"]),
            job["runs"],
        )
    except Mil2OnnxError as error:
        outcome = {"error": str(error)}
    Path(job["folder"], "result.json").write_text(json.dumps(outcome), encoding="utf-8")
