"""`convert`: read, lower, tune for the target, write, check."""

import gc
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from mil2onnx.errors import Mil2OnnxError, system_errors
from mil2onnx.graph.nodes import Graph
from mil2onnx.interface import SYNTHETIC_WARNING, Interface
from mil2onnx.lowering import choose_function, lower_model
from mil2onnx.mil.model import Model
from mil2onnx.options import Options, PathLike
from mil2onnx.output.staging import staged
from mil2onnx.output.writer import Progress, write_models
from mil2onnx.readers.sources import find_source, local_path
from mil2onnx.readers.weight_choice import WeightChoice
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


@dataclass(frozen=True)
class OpenModel:
    model: Model
    name: str
    _paths: list[Path]
    _weights: WeightChoice

    @property
    def paths(self) -> list[Path]:
        """The files and folders that are the source, so far as it has been read."""
        return self._paths + self._weights.opened


@contextmanager
def open_model(source: PathLike, options: Options) -> Iterator[OpenModel]:
    elsewhere = None if options.weights is None else local_path(options.weights)
    weights, given = WeightChoice(elsewhere, options.synthetic_weights), local_path(source)
    with system_errors(), _without_cycle_collection(), find_source(given) as found:
        path = found.path.absolute()
        name = path.parent.name if found.kind == "text" and path.name == "model.mil" else path.name
        paths = [found.path, *([] if given.is_dir() else [given])]
        yield OpenModel(found.read(weights), Path(name).stem or "model", paths, weights)


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Collections would walk the growing graph over and over, and find nothing to free."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def build(model: Model, function: str, options: Options, plain: bool = False) -> tuple[Graph, Interface]:
    """`plain` leaves out every rewrite that the graph can run without."""
    graph, interface = lower_model(model, function, options)
    return tune(graph, options, plain), interface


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
        target, precision, function, shapes or {}, weights, synthetic_weights, external_data, expand_weights, arch, int8_activations
    )  # fmt: skip
    return write_conversion(source, output, options, all_functions, progress)


def write_conversion(
    source: PathLike,
    output: PathLike | None,
    options: Options,
    all_functions: bool = False,
    progress: Progress | None = None,
    plain: bool = False,
) -> Report:
    started, progress = time.perf_counter(), progress or (lambda *_: None)
    if all_functions and options.function is not None:
        raise Mil2OnnxError("--function and --all-functions exclude each other")
    progress("Reading", 0, 1)
    with open_model(source, options) as opened:
        path = _output_path(output, opened.name)
        stem = path.name.removesuffix(".onnx")
        if all_functions:
            functions = _file_names(stem, opened.model.functions)
        else:
            functions = {path.name: choose_function(opened.model, options.function)}
        models = {}
        for index, (name, function) in enumerate(functions.items()):
            progress("Converting", index, len(functions))
            models[name] = build(opened.model, function, options, plain)
        paths = [path.with_name(name) for name in models]
        own_data = path.with_name(f"{path.name}.data")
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
    data_path = path.with_name(data) if data else None
    return Report(converted, data_path, size, time.perf_counter() - started, opened.model.notices + synthetic)


def _output_path(output: PathLike | None, name: str) -> Path:
    if output is None or Path(output).is_dir() or os.fspath(output).endswith(("/", os.sep)):
        return Path(output or ".", f"{name}.onnx")
    return Path(output)


def _file_names(stem: str, functions: Sequence[str]) -> dict[str, str]:
    """A function's name comes from the model, so it must not steer where its file goes."""
    names: dict[str, str] = {}
    for function in functions:
        safe = re.sub(r"[^\w-]", "_", function)[:64]
        while f"{stem}.{safe}.onnx".casefold() in map(str.casefold, names):
            safe += "_"
        names[f"{stem}.{safe}.onnx"] = function
    return names


def require_outside(sources: Sequence[Path], *outputs: Path) -> None:
    for output in outputs:
        places = {Path(os.path.realpath(output)), Path(os.path.realpath(output.parent), output.name)}
        for source in sources:
            if any(place.is_relative_to(os.path.realpath(source)) for place in places):
                raise Mil2OnnxError(
                    f"{output} would be written into the source, {source}: choose another place with -o"
                )
