"""Opens a source as a `Model`, for as long as its files are needed."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mil2onnx.errors import system_errors
from mil2onnx.mil.model import Model
from mil2onnx.options import Options, PathLike
from mil2onnx.readers.sources import Source, find_source, local_path
from mil2onnx.readers.weight_choice import WeightChoice


@dataclass(frozen=True)
class OpenModel:
    model: Model
    source: Source
    weights: WeightChoice
    started: float

    @property
    def name(self) -> str:
        path = self.source.path.absolute()
        return Path(path.parent.name if path.name == "model.mil" else path.name).stem or "model"

    @property
    def paths(self) -> list[Path]:
        """The user's files and folders that make up the model, so far as it has been read."""
        if self.source.archive is None:
            return [self.source.path, *self.weights.opened]
        return [self.source.archive, *(self.weights.opened if self.weights.elsewhere else ())]


@contextmanager
def open_model(source: PathLike, options: Options) -> Iterator[OpenModel]:
    started = time.perf_counter()
    elsewhere = None if options.weights is None else local_path(options.weights)
    weights = WeightChoice(elsewhere, options.synthetic_weights)
    with system_errors(), _without_cycle_collection(), find_source(local_path(source)) as found:
        yield OpenModel(found.read(weights), found, weights, started)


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
