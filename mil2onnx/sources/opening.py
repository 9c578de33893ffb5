"""Opens a source as a `Model`, for as long as its files are needed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.custom_layers import as_named_op
from mil2onnx.mil.cutting import from_stage
from mil2onnx.mil.model import Model
from mil2onnx.options import Options, PathLike
from mil2onnx.readers import compiled, package
from mil2onnx.readers.folder import Folder
from mil2onnx.readers.weight_choice import WeightChoice
from mil2onnx.sources import preprocessing, search
from mil2onnx.sources.coremltools_objects import SavedSpecification
from mil2onnx.sources.finding import Source, find_source, local_path, model_name


@dataclass(frozen=True)
class OpenModel:
    model: Model
    source: Source
    weights: WeightChoice
    lowerings: dict[Any, Any] = field(default_factory=dict)  # What `build` has made of it so far.

    @property
    def op_kinds(self) -> set[str]:
        return {as_named_op(op).kind for name in self.model.functions for op in self.model.operations(name)}

    @property
    def name(self) -> str:
        return model_name(self.source.path)

    @property
    def paths(self) -> list[Path]:
        """The user's files and folders that make up the model, so far as it has been read."""
        if self.source.archive is None:
            return [self.source.path, *self.weights.opened]
        return [self.source.archive, *(self.weights.opened if self.weights.elsewhere else ())]


@contextmanager
def open_model(source: PathLike, options: Options, weights_may_lack: bool = False) -> Iterator[OpenModel]:
    """Reads a source. With `weights_may_lack`, stand-ins take the place of weights that cannot be read."""
    elsewhere = None if options.weights is None else local_path(options.weights)
    weights = WeightChoice(
        elsewhere=elsewhere or (source.weights if isinstance(source, SavedSpecification) else None),
        synthetic=options.synthetic_weights,
        may_lack=weights_may_lack and elsewhere is None,
    )
    lowerings: dict[Any, Any] = {}
    with find_source(local_path(source)) as found:
        try:
            with _without_cycle_collection():
                model = read_model(found, weights)
            if options.from_stage:
                model = from_stage(model, options.from_stage)
            if isinstance(source, SavedSpecification) and not (weights.elsewhere or weights.synthetic):
                _check_needs_no_weights(model, weights)
            if not isinstance(source, SavedSpecification):
                model = preprocessing.with_preprocessing(model, _configuration_files(found))
            yield OpenModel(model, found, weights, lowerings)
        finally:
            lowerings.clear()  # Their graphs hold views of the weights.
            weights.release()


def _configuration_files(source: Source) -> list[Path]:
    return [
        file for path in (source.path, source.archive) if path for file in search.configuration_files(path)
    ]


def read_model(source: Source, weights: WeightChoice) -> Model:
    path = source.path
    if source.kind == "compiled":
        return compiled.read_compiled(Folder(path), weights)
    if source.kind == "text":
        return compiled.read_text(path, Folder(path.parent), weights)
    if source.kind == "package":
        return package.read_specification(package.specification_path(Folder(path)), path, weights)
    return package.read_specification(path, path.parent, weights)


def _check_needs_no_weights(model: Model, weights: WeightChoice) -> None:
    """Refuses a specification in memory that needs weights, as it has no folder to look for them in."""
    if any(any(function.body.blobs()) for stage in model.stages for function in stage.functions.values()):
        problem = "a spec does not hold its weights: give the MLModel itself, or weights=model.weights_dir"
        if not weights.may_lack:
            raise Mil2OnnxError(problem)
        weights.problems[:] = [problem]


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Pauses the garbage collector, which would walk the growing program again and again for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
