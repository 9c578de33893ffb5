"""Measures what `quantize` costs a model, against its exact conversion."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

from mil2onnx import targets
from mil2onnx.build import build
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.evaluation.comparison import Comparison, compare
from mil2onnx.evaluation.sides import Side
from mil2onnx.options import Options, Progress, ProviderOptions
from mil2onnx.runtime import providers, random_inputs
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.sources.opening import OpenModel

_ADVICE = "verify with `quantize` and your own `inputs` to measure it on those"


def measured_error(source: OpenModel, path: Path, options: Options, progress: Progress) -> str:
    """A notice with the error of each output of the file at `path`, the worst first."""
    progress("Measuring the error", 0, 1)
    with tempfile.TemporaryDirectory(prefix="mil2onnx-", ignore_cleanup_errors=True) as folder:
        if targets.find(options.target).companions:  # Another engine's file has inputs of its own.
            twin = replace(options, target="cpu", tokenizer=None, given=frozenset())
            path = build(source, twin, Path(folder, "twin.onnx")).path
        quantized = OnnxFile.at(path)
        reference = replace(options.for_reference(), function=quantized.interface.function)
        exact = build(source, reference, Path(folder, "exact.onnx")).path
        try:
            results = _compared(quantized, OnnxFile.at(exact))
        except Mil2OnnxError as error:
            return f"the error of `quantize` could not be measured on made-up inputs ({error}); {_ADVICE}"
    results.sort(key=lambda result: (result.passed, math.inf if result.snr_db is None else result.snr_db))
    return (
        f'`quantize="int8"`, against the exact conversion of {quantized.interface.function}: '
        f"{listing(map(_described, results), 4)}. That is on made-up inputs; {_ADVICE}"
    )


def _compared(quantized: OnnxFile, exact: OnnxFile) -> list[Comparison]:
    cpu, feeds = providers.find("cpu"), random_inputs.completed(quantized.interface, None, seed=0)
    actual = Side(quantized, cpu, ProviderOptions()).run(feeds)
    expected = Side.reference(exact).run(feeds)
    names = [port.name for port in quantized.interface.outputs] or list(actual)
    return [compare(name, actual[name], expected[name], -math.inf) for name in names]


def _described(result: Comparison) -> str:
    if result.note or result.snr_db is None:
        return f"{result.name} ({result.note})"
    if result.snr_db == math.inf:
        return f"{result.name} (equal)"
    cosine = "" if result.cosine is None else f" (cosine {result.cosine:.5f})"
    return f"{result.name} {result.snr_db:.1f} dB{cosine}"
