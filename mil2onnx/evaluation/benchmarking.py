"""`bench`: each provider in a process of its own, so that its peak memory is its own."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mil2onnx.display import json_ready
from mil2onnx.errors import Mil2OnnxError, printable, system_errors
from mil2onnx.evaluation.cases import Case
from mil2onnx.evaluation.converting import convert
from mil2onnx.evaluation.profiles import KindTime, OpTime, kind_times, op_times
from mil2onnx.media import array_files
from mil2onnx.mil.types import Array
from mil2onnx.options import Options, Progress, ProviderOptions
from mil2onnx.runnable import OnnxModel, open_runnable
from mil2onnx.runtime import providers
from mil2onnx.runtime.onnx_file import OnnxFile, read_onnx
from mil2onnx.sources.coremltools_objects import ModelSource
from mil2onnx.stopping import stop_if_asked


@dataclass(frozen=True, kw_only=True)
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
    slowest_kinds: list[KindTime]
    slowest_ops: list[OpTime]


def bench(
    model: "ModelSource | OnnxModel",
    eps: Sequence[str],
    case: Case,
    keywords: Mapping[str, Any],
    runs: int | None,
    top: int,
    progress: Progress,
) -> list[Benchmark]:
    if runs is not None and runs < 1:
        raise Mil2OnnxError("there must be at least one run")
    found = [providers.candidates(ep)[0] for ep in eps] or providers.automatic()
    chosen = list({provider.name: provider for provider in found}.values())
    for provider in chosen:
        provider.require_present()
    results, settings = [], ProviderOptions.from_keywords(keywords)
    with open_runnable(model, Options.from_keywords(keywords), convert) as runnable:
        for index, provider in enumerate(chosen):
            progress(f"Timing {provider.name}", index, len(chosen))
            feeds = case.call(runnable.interface(provider)).feeds
            results.append(
                _measure(runnable.file_for(provider, feeds), feeds, provider.name, settings, runs, top)
            )
            settings = replace(settings, ep_options={})  # One provider's options are errors to another.
    return results


def _measure(
    file: OnnxFile, feeds: Mapping[str, Array], ep: str, settings: ProviderOptions, runs: int | None, top: int
) -> Benchmark:
    stop_if_asked()
    with system_errors(), tempfile.TemporaryDirectory(prefix="mil2onnx-") as folder:
        storable = {name: x.astype(str) if x.dtype == object else x for name, x in feeds.items()}
        array_files.write_npz(Path(folder, "inputs.npz"), storable)
        keywords = {name: getattr(settings, name) for name, *_ in settings.rows()}
        job = {"model": str(file.path), "folder": folder, "ep": ep, "settings": keywords, "runs": runs}
        # -P: the current folder, which may be a download, is no place to import from.
        command = [sys.executable, "-P", "-m", "mil2onnx.evaluation.stopwatch"]
        done = subprocess.run(
            command, input=json.dumps(json_ready(job)).encode(), capture_output=True, check=False
        )
        if not Path(folder, "result.json").exists():
            last = printable(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
            raise Mil2OnnxError(f"the benchmark on {ep} ended with status {done.returncode}: {last}")
        result = json.loads(Path(folder, "result.json").read_bytes())
        if "error" in result:
            raise Mil2OnnxError(result["error"])
        events = json.loads(
            Path(result["profile"]).read_text(encoding="utf-8", errors="replace"), strict=False
        )
        ops = op_times(events, read_onnx(file.path))
    first, *times = result["times"]
    return Benchmark(
        provider=ep,
        target=file.interface.target,
        precision=file.interface.precision,
        synthetic_weights=file.interface.synthetic_weights,
        shapes={name: array.shape for name, array in feeds.items()},
        placement=result["placement"],
        load_ms=result["load"],
        first_run_ms=first,
        runs=len(times),
        latency_ms=dict(zip(("min", "p50", "p90", "p99"), np.percentile(times, [0, 50, 90, 99]).tolist())),
        peak_memory=result["peak_memory"],
        slowest_kinds=kind_times(ops)[:top],
        slowest_ops=ops[:top],
    )
