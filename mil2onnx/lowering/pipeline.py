"""Lowers a whole model, stage by stage, to one graph and the interface that describes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, ElementType, Graph, Origin, Tensor
from mil2onnx.graph.usage import safe_integer
from mil2onnx.interface import STATE_SUFFIX, Interface, Port
from mil2onnx.lowering.declared_types import conform
from mil2onnx.lowering.interpreter import Interpreter
from mil2onnx.lowering.problems import require_lowerings
from mil2onnx.lowering.signature import Input, model_inputs
from mil2onnx.lowering.state_writes import state_writes
from mil2onnx.lowering.values import Value
from mil2onnx.mil.int16 import without_int16_detours
from mil2onnx.mil.model import Feature, Model, Stage
from mil2onnx.mil.program import Function, Variable
from mil2onnx.mil.types import DictType, StateType, TensorType, Type, Undeclared, held_type
from mil2onnx.opsets.builder import Builder, StateHandle


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    interface: Interface
    notices: list[str]


@dataclass(frozen=True)
class _Produced:
    """A model's input or a stage's output."""

    tensor: Tensor
    dtype: ElementType  # The type that it leaves the model in, whatever it is computed in.


def lower_model(model: Model, function: str, shapes: Mapping[str, Sequence[int]], precision: str) -> Lowered:
    require_lowerings(model.operations(function))
    b = Builder(keeps_fp16=precision == "source")
    inputs = model_inputs(model, function, shapes)
    parameters = [b.input(_parameter_type(b, each), each.shape, each.port.name) for each in inputs]
    features: dict[str, _Produced] = {}
    for each, tensor in zip(inputs, parameters):
        if each.is_state:
            b.states[each.port.name] = tensor
        else:
            features[each.port.name] = _Produced(tensor, tensor.dtype)
    steps, last_results = model.steps(function), {}
    for stage, chosen in steps:
        last_results = _lower_stage(b, stage, chosen, features)
        features |= last_results

    outputs = _output_features(model, function, list(last_results))
    if missing := [feature.name for feature in outputs if feature.name not in features]:
        raise Mil2OnnxError(f"no stage of the pipeline gives its output {listing(missing)}")
    results = [_output(b, feature.name, features[feature.name]) for feature in outputs]
    graph = b.finish(parameters, results + list(b.states.values()), len(b.states))

    symbols = {size: label for each in inputs for size, label in zip(each.shape, each.port.shape)}
    given = list(zip(inputs, parameters))
    interface = Interface(
        inputs=tuple(_input_port(each, x, graph) for each, x in given if not each.is_state),
        outputs=tuple(_output_port(f, y, b.roles.get(f.name), symbols) for f, y in zip(outputs, results)),
        states=tuple(replace(each.port, dtype=x.dtype.name) for each, x in given if each.is_state),
        required_sizes=_required_sizes(inputs),
        state_writes=state_writes(graph),
        labels=tuple(b.labels),
        function=function,
        precision=precision,
        synthetic_weights=any(stage.weights.is_synthetic and any(f.body.blobs()) for stage, f in steps),
        about=model.description.about,
        user_metadata=model.description.user_metadata,
    )
    _check_names(graph, interface)
    return Lowered(graph, interface, list(dict.fromkeys(b.notices)))


def _parameter_type(b: Builder, each: Input) -> ElementType:
    return b.compute_type(each.dtype) if each.is_state else each.dtype.numpy


def _lower_stage(
    b: Builder, stage: Stage, function: Function, features: Mapping[str, _Produced]
) -> dict[str, _Produced]:
    signature = stage.description.signature(function.name)
    defaults = {feature.name: feature.default for feature in signature.inputs if feature.optional}
    arguments = [_argument(b, variable, features, defaults) for variable in function.body.inputs]
    results = Interpreter(b, without_int16_detours(function), stage.weights).run(arguments)
    if not results and not b.states:
        raise Mil2OnnxError(f"function '{printable(function.name)}' returns nothing")
    declared = {variable.name: variable.type for variable in function.body.inputs}
    declared |= {v.name: v.type for operation in function.body.operations for v in operation.outputs}
    described = {feature.name: feature for feature in signature.outputs}
    return {
        name: _Produced(tensor, _leaving_type(tensor, declared[name], described.get(name)))
        for name, tensor in zip(function.body.outputs, results)
    }


def _argument(
    b: Builder, variable: Variable, features: Mapping[str, _Produced], defaults: Mapping[str, float]
) -> Value:
    name, declared = variable.name, variable.type
    if isinstance(declared, StateType):
        return StateHandle(name)
    if name not in features and name in defaults:  # An optional input that the pipeline does not offer.
        return b.tensor([defaults[name]], F32)
    if name not in features or not isinstance(declared, TensorType | Undeclared):
        raise Mil2OnnxError(f"a stage's input '{printable(name)}' cannot be a {declared}")
    b.origin = Origin(f"{name}/input", "cast")
    tensor = features[name].tensor
    if isinstance(declared, TensorType):
        tensor = b.cast(tensor, b.compute_type(declared.dtype))
    return conform(b, tensor, variable)


def _leaving_type(tensor: Tensor, declared: Type, described: Feature | None) -> ElementType:
    if isinstance(declared, Undeclared):
        return described.dtype.numpy if described and described.dtype else tensor.dtype
    return F32 if isinstance(declared, DictType) else held_type(declared).dtype.numpy


def _output_features(model: Model, function: str, last_results: list[str]) -> list[Feature]:
    """As the description orders them, unless it disagrees with a lone program on what they are."""
    described = {feature.name: feature for feature in model.description.signature(function).outputs}
    if described and (model.is_pipeline or described.keys() == set(last_results)):
        return list(described.values())
    return [described.get(name) or Feature(name) for name in last_results]


def _output(b: Builder, name: str, produced: _Produced) -> Tensor:
    b.origin = Origin(f"{name}/output", "cast")
    tensor = b.reshape(produced.tensor, [1]) if b.roles.get(name) == "label" else produced.tensor
    return b.cast(tensor, produced.dtype)


def _input_port(each: Input, tensor: Tensor, graph: Graph) -> Port:
    return (
        replace(each.port, safe_integer=safe_integer(graph, tensor))
        if tensor.dtype.kind in "iu"
        else each.port
    )


def _output_port(feature: Feature, tensor: Tensor, role: str | None, symbols: dict[Dim, int | str]) -> Port:
    shape = tuple(
        size if isinstance(size, int) else symbols.setdefault(size, f"{feature.name}_dim{axis}")
        for axis, size in enumerate(tensor.shape)
    )
    return Port(
        name=feature.name,
        dtype=tensor.dtype.name,
        shape=shape,
        color=feature.color,
        role=role,
        description=feature.description,
    )


def _required_sizes(inputs: list[Input]) -> dict[str, int]:
    atoms = (atom for each in inputs for size in each.shape for atom in dims.atoms(size))
    return {atom.name: atom.required for atom in atoms if atom.required is not None}


def _check_names(graph: Graph, interface: Interface) -> None:
    """ONNX has one namespace for inputs and outputs."""
    owners = dict(zip((port.name for port in (*interface.inputs, *interface.states)), graph.inputs))
    outputs = [port.name for port in interface.outputs] + [
        port.name + STATE_SUFFIX for port in interface.states
    ]
    for name, tensor in zip(outputs, graph.outputs):
        if owners.setdefault(name, tensor) is not tensor:
            raise Mil2OnnxError(
                f"'{printable(name)}' names two of the model's inputs and outputs, which ONNX forbids"
            )
