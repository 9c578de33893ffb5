"""`calibrate`: puts a model's convolutions on bytes, and measures what `quantize` costs on other files."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mil2onnx import notices
from mil2onnx.build import build
from mil2onnx.errors import counted, listing
from mil2onnx.evaluation.calibration import Calibration
from mil2onnx.evaluation.comparison import Comparison, compare
from mil2onnx.evaluation.samples import Calls, SampleFiles, read_calls, replayed, spread
from mil2onnx.graph.nodes import Graph
from mil2onnx.interface import Interface
from mil2onnx.mil.types import Array
from mil2onnx.options import Options, Progress, ProviderOptions, no_progress
from mil2onnx.output.writer import write_models
from mil2onnx.passes.integer_graph import in_integers
from mil2onnx.passes.integer_regions import Regions
from mil2onnx.runtime import providers
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.sources.opening import OpenModel
from mil2onnx.targets import Rewritten

_MOST_TESTS = 256
_MOST_VALUES = 1 << 24  # Of all calls together. Larger outputs are compared at random places.


def calibrated(
    source: OpenModel, options: Options, progress: Progress, model: Rewritten
) -> tuple[Rewritten, list[str]]:
    """One function with its convolutions on bytes, and notices of what stayed in floats and of the error."""
    with tempfile.TemporaryDirectory(prefix="mil2onnx-", ignore_cleanup_errors=True) as folder:
        return _calibrated_in(folder, source, options, progress, model)


def _calibrated_in(
    folder: str, source: OpenModel, options: Options, progress: Progress, model: Rewritten
) -> tuple[Rewritten, list[str]]:
    """Calibrates the model. Its engines are gone on return, so Windows lets their files be deleted."""
    regions, files = Regions(model.graph), SampleFiles.of(model.interface, options)
    tests, count = files.held_out if regions.layers else files.used, len(files.used)
    said = [f"`calibrate` read {count} of the {files.found:,} files"] if count < files.found else []
    reference = replace(options.for_reference(), function=model.interface.function)
    exact = _engine(OnnxFile.at(build(source, reference, Path(folder, "exact.onnx")).path))
    seen: list[Calls] = []
    unseen: list[Calls] = []
    for done, path in enumerate(files.used):
        progress("Reading samples", done, count)
        (unseen if path in tests else seen).extend(read_calls(exact, path, files.reading, count))
    if regions.layers:
        calibration = Calibration(regions, model.interface, seen, partial(_loaded, folder), progress)
        calibration.measure_ranges()
        worst = calibration.worst_layers()
        layers = [layer for layer in regions.layers if layer not in worst]
        model = replace(model, graph=in_integers(regions, layers))
        said.append(notices.about_calibration(layers, worst, count - len(tests)))
    said += notices.about_float_layers(model.graph, options)
    if not tests:
        return model, [*said, "the error of `quantize` is not measured: `calibrate` needs a second file"]
    progress("Measuring the error", 0, 1)
    errors = _errors(_loaded(folder, model.graph, model.interface), exact, spread(unseen, _MOST_TESTS))
    return model, [
        *said,
        f"against the exact conversion of {model.interface.function}, on "
        f"{counted(len(tests), 'file')} that it was not calibrated on: "
        f"{listing(map(_described, errors), 4)}",
    ]


def _engine(file: OnnxFile) -> Engine:
    return Engine(file, providers.find("cpu"), ProviderOptions())


def _loaded(parent: str, graph: Graph, interface: Interface) -> Engine:
    """Loads a graph through a file, which goes at once where the system lets it."""
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as name:
        models, folder = {"trial.onnx": (graph, interface)}, Path(name)
        write_models(models, folder, Options(target="cpu"), no_progress, lambda *_: "trial.data", False)
        return _engine(OnnxFile(folder / "trial.onnx", interface))


def _errors(ours: Engine, exact: Engine, samples: Sequence[Calls]) -> list[Comparison]:
    """Each output over all samples, the worst first."""
    most, random = _MOST_VALUES // sum(map(len, samples)), np.random.default_rng(0)
    pairs: dict[str, list[tuple[Array, Array] | None]] = defaultdict(list)
    for actual, expected in zip(replayed(ours, samples), replayed(exact, samples)):
        for name, want in expected.items():
            places = random.integers(0, want.size, most) if want.size > most else np.arange(want.size)
            fits = actual[name].shape == want.shape
            pairs[name].append((actual[name].ravel()[places], want.ravel()[places]) if fits else None)
    results = [_compared(name, each) for name, each in pairs.items()]
    return sorted(results, key=lambda x: (x.passed, math.inf if x.snr_db is None else x.snr_db))


def _compared(name: str, pairs: Sequence[tuple[Array, Array] | None]) -> Comparison:
    """Compares one output of each call. None stands for a call in which the two had different shapes."""
    if misfits := sum(pair is None for pair in pairs):
        return Comparison(name=name, passed=False, note=f"another shape in {misfits} of {len(pairs)} calls")
    actual, expected = map(np.concatenate, zip(*filter(None, pairs)))
    return compare(name, actual, expected, -math.inf)


def _described(result: Comparison) -> str:
    if result.note or result.snr_db is None:
        total = f", of {result.values:,}" if result.values and not result.passed else ""
        return f"{result.name} ({result.note}{total})"
    if result.snr_db == math.inf:
        return f"{result.name} (equal)"
    cosine = "" if result.cosine is None else f" (cosine {result.cosine:.5f})"
    return f"{result.name} {result.snr_db:.1f} dB{cosine}"
