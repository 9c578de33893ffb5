"""A whole Core ML model: what it computes, and the description that apps see."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Protocol

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.mil.program import Blob, Function, Operation, Program, Variable
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import Array, DType


class Weights(Protocol):
    is_synthetic: bool

    def open(self, blob: Blob) -> Callable[[], Array]:
        """Check the blob, and return what loads it: shaped, or as packed bytes if it is sub-byte."""


class NoWeights:
    """The weights of a stage that has no weight file."""

    is_synthetic = False

    def open(self, blob: Blob) -> Callable[[], Array]:
        raise Mil2OnnxError("this kind of model has no weight file")


class InlinedWeights(NoWeights):
    """The weights of a stage whose reader has put them, or stand-ins for them, into its ops."""

    def __init__(self, is_synthetic: bool) -> None:
        self.is_synthetic = is_synthetic


def uses_weight_file(weights: Weights, function: Function) -> bool:
    return isinstance(weights, InlinedWeights) or any(function.body.blobs())


@dataclass(frozen=True)
class Feature:
    """An input, output or state as the description has it."""

    name: str
    _: KW_ONLY
    dtype: DType | None = None
    shape: FlexibleShape = field(default_factory=FlexibleShape)
    color: str | None = None  # "RGB", "BGR" or "GRAY" for an image.
    has_8_bit_pixels: bool = False  # True of every image but a grey one of fp16 values.
    optional: bool = False
    default: float = 0.0  # What fills an optional input that is left out.
    description: str = ""
    takes_sequences: bool = False  # Whether sizes for a sequence and a batch may come before its own.
    is_sequence: bool = False  # Whether the network also computes across the steps of that sequence.
    sample_rate: int | None = None  # For the samples of a sound, where the stage fixes it.
    keys: tuple[str | int, ...] = ()  # These four are as in `Port`.
    absent_is_nan: bool = False
    categories: tuple[str | int, ...] = ()
    step: tuple[int, ...] = ()


@dataclass
class Signature:
    inputs: list[Feature] = field(default_factory=list)
    outputs: list[Feature] = field(default_factory=list)


@dataclass
class Description:
    signatures: dict[str, Signature] = field(default_factory=dict)  # By function.
    default_function: str | None = None
    about: dict[str, str] = field(default_factory=dict)  # author, license, version, description
    user_metadata: dict[str, str] = field(default_factory=dict)

    def signature(self, function: str) -> Signature:
        return self.signatures.get(function) or self.signatures.get("") or Signature()


class Stage(Protocol):
    """A model, or one step of a pipeline. Each kind presents itself as MIL, so one interpreter serves all."""

    @property
    def kind(self) -> str:
        """What `inspect` calls it."""

    @property
    def functions(self) -> Mapping[str, Function]: ...

    @property
    def weights(self) -> Weights: ...

    @property
    def description(self) -> Description: ...

    def inputs(self, function: Function, described: Mapping[str, Feature]) -> list[tuple[Variable, Feature]]:
        """What it takes from outside, given the inputs that the whole model describes."""


@dataclass(frozen=True)
class ProgramStage:
    program: Program
    weights: Weights
    description: Description
    kind = "program"

    @property
    def functions(self) -> Mapping[str, Function]:
        return self.program.functions

    def inputs(self, function: Function, described: Mapping[str, Feature]) -> list[tuple[Variable, Feature]]:
        own = {feature.name: feature for feature in self.description.signature(function.name).inputs}
        found = []
        for variable in function.body.inputs:
            feature = described.get(variable.name) or own.get(variable.name) or Feature(variable.name)
            shape = function.flexible_shapes.get(variable.name, feature.shape)
            found.append((variable, replace(feature, shape=shape)))
        return found


@dataclass
class Model:
    """A Core ML model: stages that run in order, wired by feature name. Only a pipeline has several."""

    stages: list[Stage]
    description: Description
    is_pipeline: bool = False
    notices: list[str] = field(default_factory=list)
    first_stage: int = 1  # The number that its first stage had before any cut.

    @property
    def functions(self) -> list[str]:
        return ["main"] if self.is_pipeline else list(self.stages[0].functions)

    @property
    def default_function(self) -> str | None:
        """The function that runs by default, or None where there are several and nothing says which."""
        return _default_function(self.functions, self.description)

    def choose_function(self, wanted: str | None) -> str:
        name = self.default_function if wanted is None else wanted
        if name is None:
            raise Mil2OnnxError(
                f"the model has the functions {listing(self.functions)} and no default: "
                "choose one with `function`, or take `all_functions`"
            )
        if name not in self.functions:
            raise Mil2OnnxError(
                f"there is no function '{printable(name)}'; the model has {listing(self.functions)}"
            )
        return name

    def steps(self, function: str) -> list[tuple[Stage, Function]]:
        """Each stage, with the function that it runs for this function of the model."""
        steps = []
        for stage in self.stages:
            name = (
                _default_function(list(stage.functions), stage.description) if self.is_pipeline else function
            )
            if name is None:
                raise Mil2OnnxError(
                    f"a stage has the functions {listing(stage.functions)}, and nothing says which to run"
                )
            steps.append((stage, stage.functions[name]))
        return steps

    def operations(self, function: str) -> Iterator[Operation]:
        return (operation for _, each in self.steps(function) for operation in each.body.walk())


def _default_function(names: list[str], description: Description) -> str | None:
    for name in (description.default_function, "main"):
        if name in names:
            return name
    return names[0] if len(names) == 1 else None
