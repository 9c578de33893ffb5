"""A model's inputs, from what its programs declare and what its description adds."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.cutting import declared_labels
from mil2onnx.mil.model import Feature, Model
from mil2onnx.mil.program import Variable
from mil2onnx.mil.shapes import FlexibleShape, combinations, shape_text
from mil2onnx.mil.types import DType, StateType, TensorType


@dataclass(frozen=True)
class Input:
    port: Port
    dtype: DType
    shape: Shape
    feature: Feature
    is_state: bool = False


def model_inputs(model: Model, function: str, pinned: Mapping[str, Sequence[int]]) -> list[Input]:
    """The model's inputs: in the description's order, then the program's, with states last."""
    described = {feature.name: feature for feature in model.description.signature(function).inputs}
    found: dict[str, tuple[Variable, Feature]] = {}
    produced: set[str] = set()
    for stage, chosen in model.steps(function):
        for variable, feature in stage.inputs(chosen, described):
            if variable.name not in produced:
                found.setdefault(variable.name, (variable, feature))
        produced.update(chosen.body.outputs)
    if unknown := pinned.keys() - found.keys():
        raise Mil2OnnxError(f"`shapes` names {listing(sorted(unknown))}, but the inputs are {listing(found)}")
    places = {name: index for index, name in enumerate(described)}
    order = sorted(found, key=lambda name: places.get(name, len(places)))
    shapes = {name: tuple(shape) for name, shape in pinned.items()}
    flexible = {name: feature.shape for name, (_, feature) in found.items()}
    for name, choices in _choices_left(shapes, flexible).items():
        variable, feature = found[name]
        if len(set(choices)) == 1:
            shapes[name] = choices[0]
        else:
            default = feature.shape.default if feature.shape.default in choices else choices[0]
            found[name] = variable, replace(feature, shape=FlexibleShape(default, enumerated=choices))
    shared: dict[tuple[int, ...], tuple[str, Dim]] = {}
    inputs = [_input(*found[name], shapes.get(name), shared) for name in order]
    return sorted(inputs, key=lambda each: each.is_state)


def declared_interface(model: Model, function: str) -> Interface:
    """As much as can be told of a function without lowering it, so also of one that does not convert."""
    inputs = []
    with suppress(Mil2OnnxError):
        inputs = model_inputs(model, function, {})
    _, last = model.steps(function)[-1]
    outputs = []
    for variable in (variable for operation in last.body.operations for variable in operation.outputs):
        if variable.name in last.body.outputs and isinstance(variable.type, TensorType):
            declared = (None,) if variable.type.variadic else variable.type.shape
            shape = tuple("?" if size is None else size for size in declared)
            outputs.append(Port(name=variable.name, dtype=variable.type.dtype.numpy.name, shape=shape))
    return Interface(
        inputs=tuple(each.port for each in inputs if not each.is_state),
        outputs=tuple(outputs),
        states=tuple(each.port for each in inputs if each.is_state),
        labels=tuple(declared_labels(model.steps(function))),
        function=function,
        about=model.description.about,
        user_metadata=model.description.user_metadata,
    )


def _choices_left(
    pinned: Mapping[str, tuple[int, ...]], flexible: Mapping[str, FlexibleShape]
) -> dict[str, tuple[tuple[int, ...], ...]]:
    """The enumerated shapes left to other inputs once some are pinned, as all are chosen together."""
    rows = combinations(flexible)
    given = [name for name in pinned if any(row.get(name) == pinned[name] for row in rows)]
    if not given:
        return {}
    rows = [row for row in rows if all(row[name] == pinned[name] for name in given)]
    if not rows:
        raise Mil2OnnxError(f"the shapes pinned for {listing(given)} are not one of the model's combinations")
    return {name: tuple(row[name] for row in rows) for name in rows[0] if name not in pinned}


def _input(
    variable: Variable,
    feature: Feature,
    pinned: tuple[int, ...] | None,
    shared: dict[tuple[int, ...], tuple[str, Dim]],
) -> Input:
    name, is_state = variable.name, isinstance(variable.type, StateType)
    declared = variable.type.wrapped if isinstance(variable.type, StateType) else variable.type
    if not isinstance(declared, TensorType) or declared.variadic or declared.dtype.bits < 8:
        raise Mil2OnnxError(f"input '{printable(name)}' has the type {declared}, which ONNX cannot take")
    is_flexible = None in declared.shape and feature.shape.has_rank(len(declared.shape))
    flexible = feature.shape if is_flexible else FlexibleShape()
    if pinned is not None:
        own = _without_sequence(name, pinned, len(declared.shape)) if feature.takes_sequences else pinned
        _check_pinned(name, declared, flexible, own)
        declared, flexible = TensorType(declared.dtype, pinned), FlexibleShape()
    if is_state and (None in declared.shape or declared.nbytes > limits.STATE_BYTES):
        raise Mil2OnnxError(
            f"state '{printable(name)}' is {declared}: it needs a fixed shape, "
            f"within the limit of {limits.size_text(limits.STATE_BYTES)}"
        )
    is_ids = declared.dtype.numpy.kind == "i"
    sizes = [
        (size, size)
        if size is not None
        else _flexible_size(f"{name}_dim{axis}", flexible, axis, shared, is_ids)
        for axis, size in enumerate(declared.shape)
    ]
    port = Port(
        name=name,
        dtype=declared.dtype.numpy.name,
        shape=tuple(size if isinstance(size, int) else label for label, size in sizes),
        flexible=flexible,
        color=feature.color,
        default=feature.default if feature.optional else None,
        description=feature.description,
        keys=feature.keys,
        absent_is_nan=feature.absent_is_nan,
        categories=feature.categories,
    )
    return Input(port, declared.dtype, tuple(size for _, size in sizes), feature, is_state)


def _flexible_size(
    name: str,
    flexible: FlexibleShape,
    axis: int,
    shared: dict[tuple[int, ...], tuple[str, Dim]],
    is_ids: bool,
) -> tuple[int | str, Dim]:
    low, high = flexible.bounds(axis)
    if low < 0 or (high is not None and high < low):
        raise Mil2OnnxError(f"{printable(name)} has the empty range {low} to {high}")
    if is_ids and flexible.enumerated and low != high:
        low = min(
            low, 1
        )  # The lengths are only those that text is padded to, and a file takes it unpadded too.
    size = name, dims.unknown(low, limits.DIMENSION if high is None else high, "input", name)
    # Axes that agree in every enumerated shape are one size.
    column = tuple(shape[axis] for shape in flexible.enumerated)
    return shared.setdefault(column, size) if column else size


def _without_sequence(name: str, pinned: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """A NeuralNetwork's pinned shape without its S and B: it may be [S, B, C, H, W], or [S, B, C] for [C]."""
    if 0 in pinned:
        raise Mil2OnnxError(f"'{printable(name)}' cannot have the shape {shape_text(pinned)}, which is empty")
    if rank == 1:
        vector = pinned[:3] if pinned[3:] == (1, 1) else pinned
        return vector[-1:] if len(vector) <= 3 else pinned
    return (1,) * (rank - 3) + pinned[-3:] if 3 < len(pinned) <= 5 else pinned


def _check_pinned(name: str, declared: TensorType, flexible: FlexibleShape, pinned: tuple[int, ...]) -> None:
    fits = len(pinned) == len(declared.shape) and all(d in (None, p) for d, p in zip(declared.shape, pinned))
    objection = flexible.objection(pinned) if fits else f"the input is {shape_text(declared.shape)}"
    if objection:
        raise Mil2OnnxError(f"'{printable(name)}' cannot have the shape {shape_text(pinned)}: {objection}")
