"""Measures what `--quantize` costs a model, against its exact conversion."""

import math
from pathlib import Path

from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.evaluation.comparison import Comparison, compare
from mil2onnx.evaluation.sides import Side
from mil2onnx.runtime import providers, random_inputs
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers import RunSettings

_ADVICE = "'mil2onnx verify --quantize int8 -i NAME=FILE' measures it on your own"


def measured_error(quantized: Path, exact: Path) -> str:
    """A notice with the error of each output, the worst first."""
    cpu = providers.fallback()
    try:
        ours = Side(OnnxFile.at(quantized), cpu, RunSettings(ep=cpu.name))
        feeds = random_inputs.completed(ours.file.interface, None, seed=0)
        actual, expected = ours.run(feeds), Side.reference(OnnxFile.at(exact)).run(feeds)
    except Mil2OnnxError as error:
        return f"the error of --quantize int8 could not be measured on made-up inputs ({error}); {_ADVICE}"
    interface = ours.file.interface
    names = [port.name for port in interface.outputs] or list(actual)
    results = [compare(name, actual[name], expected[name], -math.inf) for name in names]
    results.sort(key=lambda result: (result.passed, math.inf if result.snr_db is None else result.snr_db))
    return (
        f"--quantize int8, against the exact conversion of {interface.function}: "
        f"{listing(map(_described, results), 4)}. That is on made-up inputs; {_ADVICE}"
    )


def _described(result: Comparison) -> str:
    if result.note or result.snr_db is None:
        return f"{result.name} ({result.note})"
    if result.snr_db == math.inf:
        return f"{result.name} (equal)"
    cosine = "" if result.cosine is None else f" (cosine {result.cosine:.5f})"
    return f"{result.name} {result.snr_db:.1f} dB{cosine}"
