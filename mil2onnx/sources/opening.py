"""Opens a source as a `Model`, for as long as its files are needed."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.model import Model
from mil2onnx.options import Options, PathLike
from mil2onnx.readers.weight_choice import WeightChoice
from mil2onnx.sources.coremltools_objects import SavedSpecification
from mil2onnx.sources.finding import Source, find_source, local_path, model_name


@dataclass(frozen=True)
class OpenModel:
    model: Model
    source: Source
    weights: WeightChoice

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
    """With `weights_may_lack`, stand-ins take the place of weights that are missing or damaged."""
    elsewhere = None if options.weights is None else local_path(options.weights)
    weights = WeightChoice(
        elsewhere=elsewhere or (source.weights if isinstance(source, SavedSpecification) else None),
        synthetic=options.synthetic_weights,
        may_lack=weights_may_lack and elsewhere is None,
    )
    with find_source(local_path(source)) as found:
        try:
            with _without_cycle_collection():
                model = found.read(weights)
            if isinstance(source, SavedSpecification) and not (weights.elsewhere or weights.synthetic):
                _check_needs_no_weights(model, weights)
            yield OpenModel(model, found, weights)
        finally:
            weights.release()


def _check_needs_no_weights(model: Model, weights: WeightChoice) -> None:
    """A specification in memory has no folder in which to look for them."""
    if any(any(function.body.blobs()) for stage in model.stages for function in stage.functions.values()):
        problem = "a spec does not hold its weights: give the MLModel itself, or weights=model.weights_dir"
        if not weights.may_lack:
            raise Mil2OnnxError(problem)
        weights.problems[:] = [problem]


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Collections would walk the growing program over and over, and find nothing to free."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
