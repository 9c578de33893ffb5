"""`convert`: read, lower, tune for the target, write, check."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import Graph
from mil2onnx.interface import SYNTHETIC_WARNING, Interface
from mil2onnx.lowering.pipeline import lower_model
from mil2onnx.mil.model import Model
from mil2onnx.options import Options, PathLike, Progress
from mil2onnx.output.staging import file_names, require_outside, staged
from mil2onnx.output.writer import write_models
from mil2onnx.readers.opening import OpenModel, open_model
from mil2onnx.targets import tune


@dataclass(frozen=True)
class ConvertedModel:
    path: Path
    interface: Interface
    nodes: int


@dataclass(frozen=True)
class Report:
    models: list[ConvertedModel]  # One for each function that was converted.
    data_path: Path | None  # The weights, where they are in a file of their own.
    size: int  # Bytes, of all the files.
    seconds: float
    notices: list[str] = field(default_factory=list)

    @property
    def path(self) -> Path:
        return self.models[0].path


def build(model: Model, function: str, options: Options, plain: bool = False) -> tuple[Graph, Interface]:
    """`plain` leaves out every rewrite that the graph can run without."""
    lowered = lower_model(model, function, options.shapes, options.chosen_precision)
    model.notices += [notice for notice in lowered.notices if notice not in model.notices]
    interface = replace(lowered.interface, target=options.target)
    return tune(lowered.graph, options, bool(interface.states), plain), interface


def convert(
    source: PathLike,
    output: PathLike | None = None,
    *,
    target: str = "portable",
    precision: str | None = None,
    function: str | None = None,
    all_functions: bool = False,
    shapes: Mapping[str, Sequence[int]] | None = None,
    weights: PathLike | None = None,
    synthetic_weights: bool = False,
    external_data: bool | None = None,
    expand_weights: bool = False,
    arch: str | None = None,
    int8_activations: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Convert a Core ML model to a checked ONNX file. The options are those of `mil2onnx convert`."""
    options = Options(
        target, precision, function, shapes or {}, weights, synthetic_weights,
        external_data, expand_weights, arch, int8_activations,
    )  # fmt: skip
    if all_functions and function is not None:
        raise Mil2OnnxError("--function and --all-functions exclude each other")
    with open_model(source, options) as opened:
        return write_conversion(opened, output, options, all_functions, progress)


def source_interface(source: PathLike, options: Options) -> Interface:
    """The interface that a conversion would have, with nothing written."""
    with open_model(source, options) as opened:
        return build(opened.model, opened.model.choose_function(options.function), options)[1]


def write_conversion(
    opened: OpenModel,
    output: PathLike | None,
    options: Options,
    all_functions: bool = False,
    progress: Progress | None = None,
    plain: bool = False,
) -> Report:
    progress = progress or (lambda *_: None)
    path = _output_path(output, opened.name)
    stem = path.name.removesuffix(".onnx")
    if all_functions:
        functions = file_names(stem, opened.model.functions, ".onnx")
    else:
        functions = {path.name: opened.model.choose_function(options.function)}
    models = {}
    for index, (name, function) in enumerate(functions.items()):
        progress("Converting", index, len(functions))
        models[name] = build(opened.model, function, options, plain)
    paths, own_data = [path.with_name(name) for name in models], path.with_name(f"{path.name}.data")
    require_outside(opened.paths, *paths, own_data)
    with staged(*paths, own_data) as staging:
        data = write_models(models, staging.folder, options, progress, stem if all_functions else None)
        size = sum(file.stat().st_size for file in staging.folder.iterdir())
        leaves_data = not data and not all_functions and path.exists() and own_data.exists()
        staging.publish(list(models), data, [own_data.name] if leaves_data else [])
    converted = [
        ConvertedModel(path, interface, sum(1 for _ in graph.walk()))
        for path, (graph, interface) in zip(paths, models.values())
    ]
    synthetic = [SYNTHETIC_WARNING] if any(each.interface.synthetic_weights for each in converted) else []
    seconds = time.perf_counter() - opened.started
    return Report(
        converted, path.with_name(data) if data else None, size, seconds, opened.model.notices + synthetic
    )


def _output_path(output: PathLike | None, name: str) -> Path:
    if output is None or Path(output).is_dir() or os.fspath(output).endswith(("/", os.sep)):
        return Path(output or ".", f"{name}.onnx")
    return Path(output)
