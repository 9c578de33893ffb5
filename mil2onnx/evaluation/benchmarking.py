"""`bench`: each provider in a process of its own, so that its peak memory is its own."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from mil2onnx.arguments import checked
from mil2onnx.conversion import open_runnable
from mil2onnx.errors import Mil2OnnxError, printable, system_errors
from mil2onnx.evaluation.profiles import KindTime, OpTime, kind_times, op_times
from mil2onnx.media import array_files
from mil2onnx.mil.types import Array
from mil2onnx.options import OptionKeywords, Progress
from mil2onnx.runtime import providers, random_inputs
from mil2onnx.runtime.in_memory import OnnxModel
from mil2onnx.runtime.onnx_file import OnnxFile, read_onnx
from mil2onnx.runtime.providers import RunSettings
from mil2onnx.sources.coremltools_objects import ModelSource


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


@checked
def bench(
    model: "ModelSource | OnnxModel",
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
    **options: Unpack[OptionKeywords],
) -> list[Benchmark]:
    """Time a model on these providers, or on all that `auto` may take. The options are `convert`'s."""
    if runs is not None and runs < 1:
        raise Mil2OnnxError("there must be at least one run")
    named = [eps] if isinstance(eps, str) else eps
    found = [providers.candidates(RunSettings(ep=ep))[0] for ep in named] or providers.automatic()
    chosen = list({provider.name: provider for provider in found}.values())
    for provider in chosen:
        provider.require_present()
    special: dict[str, Any] = {"device": device, "compute_units": compute_units}
    results = []
    with closing(open_runnable(model, options)) as runnable:
        for index, provider in enumerate(chosen):
            if progress:
                progress(f"Timing {provider.name}", index, len(chosen))
            settings = RunSettings(
                ep=provider.name,
                ep_options=dict(ep_options or {}) if index == 0 else {},
                threads=threads,
                **{name: special[name] for name in provider.own_settings},
            )
            feeds = random_inputs.completed(runnable.interface(provider), inputs, seed)
            results.append(_measure(runnable.file_for(provider, feeds), feeds, settings, runs, top))
    return results


def _measure(
    file: OnnxFile, feeds: Mapping[str, Array], settings: RunSettings, runs: int | None, top: int
) -> Benchmark:
    with system_errors(), tempfile.TemporaryDirectory(prefix="mil2onnx-") as folder:
        storable = {name: x.astype(str) if x.dtype == object else x for name, x in feeds.items()}
        array_files.write_npz(Path(folder, "inputs.npz"), storable)
        job = {"model": str(file.path), "folder": folder, "settings": asdict(settings), "runs": runs}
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
        ops = op_times(events, read_onnx(file.path))
    first, *times = result["times"]
    return Benchmark(
        provider=settings.ep,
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
