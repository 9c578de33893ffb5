"""`bench`: each provider in a process of its own, so that its peak memory is its own."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable, system_errors
from mil2onnx.evaluation import trial
from mil2onnx.evaluation.profiles import OpTime, op_times
from mil2onnx.options import PathLike, Progress
from mil2onnx.readers.sources import local_path
from mil2onnx.runtime import files, onnx_file, providers


@dataclass(frozen=True)
class Benchmark:
    provider: str
    target: str | None
    precision: str | None
    synthetic_weights: bool
    shapes: Mapping[str, tuple[int, ...]]
    placement: Mapping[str, int]
    load_ms: float
    first_run_ms: float
    runs: int
    latency_ms: Mapping[str, float]  # "min", "p50", "p90" and "p99".
    peak_memory: int  # Bytes of the process's own memory, which leaves out a GPU's.
    slowest_ops: list[OpTime]


def bench(
    model: PathLike,
    eps: Sequence[str] | str = (),
    *,
    inputs: Mapping[str, Any] | None = None,
    seed: int = 0,
    runs: int | None = None,
    top: int = 10,
    ep_options: Mapping[str, str] | None = None,
    threads: int | None = None,
    device: int | None = None,
    compute_units: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> list[Benchmark]:
    """Time a model on these providers, or on all that are present. The options are `convert`'s."""
    if runs is not None and runs < 1:
        raise Mil2OnnxError("there must be at least one run")
    named = [eps] if isinstance(eps, str) else eps or providers.present()
    chosen = list(dict.fromkeys(providers.RunSettings(ep).candidates()[0] for ep in named))
    for ep in chosen:
        providers.require_present(ep)
    path, results = local_path(model), []
    for index, ep in enumerate(chosen):
        if progress:
            progress(f"Timing {ep}", index, len(chosen))
        own = device if ep == "cuda" else None, compute_units if ep == "coreml" else None
        settings = providers.RunSettings(ep, dict(ep_options or {}) if index == 0 else {}, threads, *own)
        results.append(_measure(trial.plan(path, ep, options, inputs, seed), settings, runs, top))
    return results


def _measure(run: trial.Trial, settings: providers.RunSettings, runs: int | None, top: int) -> Benchmark:
    with system_errors(), run.onnx() as path, tempfile.TemporaryDirectory(prefix="mil2onnx-") as folder:
        files.write_npz(
            Path(folder, "inputs.npz"),
            {k: v.astype(str) if v.dtype == object else v for k, v in run.feeds.items()},
        )
        job = {"model": str(path), "folder": folder, "settings": asdict(settings), "runs": runs}
        # -P: the current folder, which may be a download, is no place to import from.
        command = [sys.executable, "-P", "-m", "mil2onnx.evaluation.stopwatch"]
        done = subprocess.run(command, input=json.dumps(job).encode(), capture_output=True, check=False)
        if not Path(folder, "result.json").exists():
            last = printable(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
            raise Mil2OnnxError(f"the benchmark on {settings.ep} ended with status {done.returncode}: {last}")
        result = json.loads(Path(folder, "result.json").read_bytes())
        if "error" in result:
            raise Mil2OnnxError(result["error"])
        events = json.loads(
            Path(result["profile"]).read_text(encoding="utf-8", errors="replace"), strict=False
        )
        ops = op_times(events, onnx_file.read_onnx(path))[:top]
    first, *times = result["times"]
    return Benchmark(
        settings.ep,
        run.interface.target,
        run.interface.precision,
        run.interface.synthetic_weights,
        {name: array.shape for name, array in run.feeds.items()},
        result["placement"],
        result["load"],
        first,
        len(times),
        dict(zip(("min", "p50", "p90", "p99"), np.percentile(times, [0, 50, 90, 99]).tolist())),
        result["peak_memory"],
        ops,
    )
