"""What `verify` compares with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.evaluation import apple
from mil2onnx.evaluation.fp64.budget import OutOfReachError
from mil2onnx.evaluation.fp64.side import Fp64Side
from mil2onnx.evaluation.sides import Side
from mil2onnx.media import array_files
from mil2onnx.mil.types import Array
from mil2onnx.options import PathLike
from mil2onnx.runnable import Runnable, SourceModel

PLAIN_LOWERING = "a simple fp32 conversion on the CPU"
FP64_LOWERING = "a simple conversion, computed in fp64 by NumPy"


@dataclass(frozen=True)
class Reference:
    name: str
    outputs: dict[str, Array]
    side: Side | None = None  # Where they come from a file that we can look into.
    notes: Sequence[str] = ()

    @property
    def engine(self) -> str | None:
        """What computed it, if we did."""
        if self.side is None:
            return None
        return "numpy" if isinstance(self.side, Fp64Side) else "onnxruntime"


def from_expected(expected: Mapping[str, Any] | PathLike) -> Reference:
    if isinstance(expected, Mapping):
        name, values = "the expected outputs", expected
    else:
        name, values = f"the expected outputs in {expected}", array_files.read_arrays(Path(expected))
    try:
        return Reference(name, {name: np.asarray(value) for name, value in values.items()})
    except ValueError:
        raise Mil2OnnxError("an expected output is not a regular array") from None


def from_model(model: Runnable, ours: Side, feeds: Mapping[str, Array]) -> Reference:
    """An ONNX file as it is, or a source with no rewrites for speed."""
    side = Side.reference(model.reference_file(ours.file.interface.function), ours.settings.threads)
    if not isinstance(model, SourceModel):
        return Reference(f"{model.path} on the CPU", side.run(feeds), side)
    notes = []
    if drawn := side.drawn_values(ours):
        side = side.giving(side.probe(feeds, drawn))
        notes.append(f"not compared, as both sides were given the same random values: {listing(drawn)}")
    try:
        exact = Fp64Side.like(side)
        return Reference(FP64_LOWERING, exact.run(feeds), exact, notes)
    except OutOfReachError as error:
        notes.append(f"fp64 was not used, so a fault of ONNX Runtime's kernels would not show: {error}")
    return Reference(PLAIN_LOWERING, side.run(feeds), side, notes)


def from_source(model: Runnable, against: str, ours: Side, feeds: Mapping[str, Array]) -> Reference:
    """Core ML itself where it can run and is wanted, and otherwise the plain lowering."""
    if not isinstance(model, SourceModel):
        raise Mil2OnnxError(
            f"{model.path} is converted already: give `against` its source or another .onnx, or `expected`"
        )
    obstacle = apple.obstacle(model.opened)
    if model.options.outputs:
        obstacle = "it gives only the model's own outputs, and `outputs` changes them"
    if against == "coreml" and obstacle:
        raise Mil2OnnxError(f"cannot compare with Core ML: {obstacle}")
    if against == "lowering" or obstacle:
        return from_model(model, ours, feeds)
    return Reference("Core ML on this Mac's CPU", apple.predict(model.opened, ours.file.interface, feeds))
