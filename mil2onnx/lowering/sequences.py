"""Lets a rank-5 network that declares one step take a sequence of any length.

An ONNX input has one rank. So the steps lie end to end along the declared shape's first axis, and a
single step has just the declared shape. Outputs with a value for each step are joined in the same way.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias, TypeVar

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import Origin, Tensor
from mil2onnx.lowering.signature import Input
from mil2onnx.mil.model import Feature, Model
from mil2onnx.mil.shapes import FlexibleShape, shape_text
from mil2onnx.mil.types import held_type
from mil2onnx.opsets.builder import Builder
from mil2onnx.opsets.layers.features import without_ones

Shapes: TypeAlias = Mapping[str, Sequence[int]]
_Result = TypeVar("_Result")


def sequence_names(model: Model, function: str, pinned: Shapes) -> list[str]:
    """The inputs that take joined steps. None does if a shape is pinned with axes for steps or a batch."""
    if len(model.stages) > 1:  # The next stage would take the joined steps for one.
        return []
    ((stage, chosen),) = model.steps(function)
    described = {feature.name: feature for feature in model.description.signature(function).inputs}
    names = []
    for variable, feature in stage.inputs(chosen, described):
        if feature.takes_sequences:
            declared = held_type(variable.type).shape
            if len(pinned.get(variable.name, declared)) != len(declared):
                return []
            if feature.is_sequence and None not in declared:
                names.append(variable.name)
    return names


def lower_with_steps(
    lower: Callable[[list[Input]], _Result], one_step: list[Input], names: list[str], pinned: Shapes
) -> tuple[_Result, list[str]]:
    """What `lower` gives, and notices. The inputs in `names` take as many steps as the weights allow."""

    def of_shapes(shapes: Shapes) -> list[Input]:
        return [
            _with_joined_steps(each, shapes.get(each.port.name)) if each.port.name in names else each
            for each in one_step
        ]

    inputs = of_shapes(pinned)
    try:
        lowered = lower(inputs)
        if required := _required_shapes(inputs):
            lowered = lower(of_shapes({**pinned, **required}))
    except Mil2OnnxError as error:
        if not pinned.keys().isdisjoint(names):
            raise
        cure = f"give the steps, the batch and the declared sizes of {listing(names)} in `shapes`"
        with suppress(Mil2OnnxError):  # Some layers need fixed sizes.
            return lower(one_step), [f"the file takes one step; for a sequence, {cure}"]
        raise Mil2OnnxError(f"{error}\nif the network needs a sequence of one length, {cure}") from None
    return lowered, []


def _with_joined_steps(each: Input, pinned: Sequence[int] | None) -> Input:
    """An input of one step as an input of any number of them, or of as many as `pinned` holds."""
    step = dims.static(each.shape)
    assert step is not None
    name, (first, *rest) = each.port.name, step
    ranges = ((first, None), *((size, size) for size in rest))
    port = replace(each.port, shape=(f"{name}_dim0", *rest), flexible=FlexibleShape(step, ranges), step=step)
    if pinned is None:
        length = dims.unknown(first, limits.DIMENSION, "input", f"{name}_dim0")
        return replace(each, port=port, shape=(length, *rest))
    shape = tuple(pinned)
    if objection := port.objection(shape):
        raise Mil2OnnxError(f"'{printable(name)}' cannot have the shape {shape_text(shape)}: {objection}")
    if shape == step:
        return each
    return replace(each, port=replace(port, shape=shape, flexible=FlexibleShape()), shape=shape)


def _required_shapes(inputs: Sequence[Input]) -> dict[str, tuple[int, ...]]:
    """Once the inputs have been lowered: the shapes of those whose number of steps the weights fix."""
    found = {}
    for each in inputs:
        if step := each.port.step:
            for atom in dims.atoms(each.shape[0] // step[0]):
                if atom.required is not None:
                    found[each.port.name] = (atom.required * step[0], *step[1:])
    return found


def parted(b: Builder, x: Tensor, step: tuple[int, ...]) -> Tensor:
    """Joined steps as the network takes them: [steps, 1, *step]. Part of a step fails the run here."""
    return b.Reshape(x, b.ints([x.shape[0] // step[0], 1, *step]))


def output_step(x: Tensor, feature: Feature) -> tuple[int, ...]:
    """The declared shape, if the blob has that for each step. Otherwise nothing."""
    declared = feature.shape.default or ()
    if x.rank != 5 or x.shape[1] != 1 or len(declared) not in (1, 3) or feature.color:
        return ()
    return declared if without_ones(x.shape[2:]) == without_ones(declared) else ()


def joined(b: Builder, name: str, x: Tensor, step: tuple[int, ...]) -> Tensor:
    b.origin = Origin(f"{name}/output", "reshape")
    return b.reshape(x, [x.shape[0] * step[0], *step[1:]])
