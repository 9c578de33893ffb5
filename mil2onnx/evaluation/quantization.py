"""`calibrate`: puts a model's convolutions on bytes, and measures what `quantize` costs on other files."""

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from mil2onnx import notices
from mil2onnx.build import build
from mil2onnx.errors import listing
from mil2onnx.evaluation.calibration import Calibration
from mil2onnx.evaluation.comparison import Comparison, compare
from mil2onnx.evaluation.samples import Calls, find_files, read_calls, replayed, spread
from mil2onnx.graph.nodes import Graph
from mil2onnx.interface import Interface
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions, Options, Progress, ProviderOptions, no_progress
from mil2onnx.output.writer import write_models
from mil2onnx.passes.integer_graph import in_integers
from mil2onnx.passes.integer_regions import Regions
from mil2onnx.runtime import providers
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.sources.opening import OpenModel
from mil2onnx.targets import Rewritten

_MOST_FILES = 128
_FILES_PER_TEST = 4  # One file in so many is kept out of the calibration, to measure the error on.
_MOST_TESTS = 256


def calibrated(
    source: OpenModel, options: Options, progress: Progress, model: Rewritten
) -> tuple[Rewritten, list[str]]:
    """One function with its convolutions on bytes, and notices of what stayed in floats and of the error."""
    assert options.calibrate is not None
    reading, regions = options.reading or InputOptions(), Regions(model.graph)
    found = find_files(model.interface, os.fspath(options.calibrate), reading)
    files = spread(found, _MOST_FILES)
    said = [f"`calibrate` read {len(files)} of the {len(found):,} files"] if files != found else []
    tests = spread(files, math.ceil((len(files) - 1) / _FILES_PER_TEST)) if regions.layers else files
    with tempfile.TemporaryDirectory(prefix="mil2onnx-", ignore_cleanup_errors=True) as folder:
        reference = replace(options.for_reference(), function=model.interface.function)
        exact = _engine(OnnxFile.at(build(source, reference, Path(folder, "exact.onnx")).path))
        samples = {}
        for done, path in enumerate(files):
            progress("Reading samples", done, len(files))
            samples[path] = read_calls(exact, path, reading, len(files))
        if regions.layers:
            others = [calls for path in files if path not in tests for calls in samples[path]]
            calibration = Calibration(regions, model.interface, others, partial(_loaded, folder), progress)
            calibration.measure_ranges()
            worst = calibration.worst_layers()
            layers = [layer for layer in regions.layers if layer not in worst]
            model = replace(model, graph=in_integers(regions, layers))
            said.append(notices.about_calibration(layers, worst, len(files) - len(tests)))
        said += notices.about_float_layers(model.graph, options)
        if not tests:
            return model, [*said, "the error of `quantize` is not measured: `calibrate` needs a second file"]
        progress("Measuring the error", 0, 1)
        unseen = spread([calls for path in tests for calls in samples[path]], _MOST_TESTS)
        errors = _errors(_loaded(folder, model.graph, model.interface), exact, unseen)
    return model, [
        *said,
        f"against the exact conversion of {model.interface.function}, on {notices.counted(len(tests), 'file')} "
        f"that it was not calibrated on: {listing(map(_described, errors), 4)}",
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
    calls = list(zip(replayed(ours, samples), replayed(exact, samples)))
    results = [_compared(name, [(got[name], want[name]) for got, want in calls]) for name in calls[0][0]]
    return sorted(results, key=lambda x: (x.passed, math.inf if x.snr_db is None else x.snr_db))


def _compared(name: str, pairs: Sequence[tuple[Array, Array]]) -> Comparison:
    if misfits := sum(got.shape != want.shape for got, want in pairs):
        return Comparison(name=name, passed=False, note=f"another shape in {misfits} of {len(pairs)} calls")
    actual, expected = (np.concatenate([array.ravel() for array in side]) for side in zip(*pairs))
    return compare(name, actual, expected, -math.inf)


def _described(result: Comparison) -> str:
    if result.note or result.snr_db is None:
        return f"{result.name} ({result.note})"
    if result.snr_db == math.inf:
        return f"{result.name} (equal)"
    cosine = "" if result.cosine is None else f" (cosine {result.cosine:.5f})"
    return f"{result.name} {result.snr_db:.1f} dB{cosine}"
