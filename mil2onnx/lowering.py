"""Lowers a whole model, stage by stage, to one graph and the interface that describes it."""

from dataclasses import replace

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, ElementType, Graph, Origin, Tensor
from mil2onnx.graph.usage import safe_integer
from mil2onnx.inputs import Input, model_inputs, stage_function
from mil2onnx.interface import STATE_SUFFIX, Interface, Port
from mil2onnx.mil.int16 import without_int16_detours
from mil2onnx.mil.model import Feature, Model, ProgramStage
from mil2onnx.mil.program import Function, Variable
from mil2onnx.mil.types import DictType, StateType, TensorType
from mil2onnx.opsets import Builder
from mil2onnx.opsets.problems import require_lowerings
from mil2onnx.opsets.results import conform, held_type
from mil2onnx.opsets.suppression_stage import suppress
from mil2onnx.opsets.values import State, Value
from mil2onnx.options import Options

Features = dict[str, tuple[Tensor, ElementType]]  # Each with the element type that it leaves the model in.


def choose_function(model: Model, wanted: str | None) -> str:
    name = model.default_function if wanted is None else wanted
    if name is None:
        raise Mil2OnnxError(
            f"the model has the functions {listing(model.functions)} and no default: "
            "choose one with --function NAME, or take --all-functions"
        )
    if name not in model.functions:
        raise Mil2OnnxError(
            f"there is no function '{printable(name)}'; the model has {listing(model.functions)}"
        )
    return name


def lower_model(model: Model, function: str, options: Options) -> tuple[Graph, Interface]:
    require_lowerings(stage_function(model, stage, function) for stage in model.programs())
    b = Builder(keeps_fp16=options.chosen_precision == "source")
    inputs = model_inputs(model, function, options.shapes)
    parameters = [b.input(_parameter_type(b, each), each.shape, each.port.name) for each in inputs]
    features: Features = {}
    for each, tensor in zip(inputs, parameters):
        if each.is_state:
            b.states[each.port.name] = tensor
        else:
            features[each.port.name] = tensor, tensor.dtype
    produced: Features = {}
    for stage in model.stages:
        if isinstance(stage, ProgramStage):
            produced = _run_program(b, stage, stage_function(model, stage, function), features)
        else:
            produced = suppress(b, stage, features)
        features |= produced

    described = {feature.name: feature for feature in model.description.signature(function).outputs}
    names = (
        list(described)
        if described and (model.is_pipeline or described.keys() == produced.keys())
        else list(produced)
    )
    if missing := [name for name in names if name not in features]:
        raise Mil2OnnxError(f"no stage of the pipeline gives its output {listing(missing)}")
    symbols = {size: label for each in inputs for size, label in zip(each.shape, each.port.shape)}
    results, ports = [], []
    for name in names:
        tensor, dtype = features[name]
        b.origin = Origin(f"{name}/output", "cast")
        results.append(b.cast(b.reshape(tensor, [1]) if b.roles.get(name) == "label" else tensor, dtype))
        ports.append(
            _output_port(described.get(name) or Feature(name), results[-1], b.roles.get(name), symbols)
        )
    graph = b.finish(parameters, results + list(b.states.values()))

    interface = Interface(
        tuple(_input_port(each, x, graph) for each, x in zip(inputs, parameters) if not each.is_state),
        tuple(ports),
        tuple(replace(each.port, dtype=x.dtype.name) for each, x in zip(inputs, parameters) if each.is_state),
        _required_sizes(inputs),
        tuple(b.labels),
        function,
        options.target,
        options.chosen_precision,
        options.synthetic_weights
        and any(any(stage_function(model, s, function).body.blobs()) for s in model.programs()),
        model.description.about,
        model.description.user_metadata,
    )
    _check_names(graph, interface)
    model.notices += [notice for notice in b.notices if notice not in model.notices]
    return graph, interface


def _parameter_type(b: Builder, each: Input) -> ElementType:
    return b.compute_type(each.dtype) if each.is_state else each.dtype.numpy


def _run_program(b: Builder, stage: ProgramStage, function: Function, features: Features) -> Features:
    arguments = [_argument(b, variable, features) for variable in function.body.inputs]
    results = b.lower_function(without_int16_detours(function), stage.weights, arguments)
    if not results and not b.states:
        raise Mil2OnnxError(f"function '{printable(function.name)}' returns nothing")
    variables = function.body.inputs + [
        v for operation in function.body.operations for v in operation.outputs
    ]
    declared = {variable.name: variable.type for variable in variables}
    return {
        name: (tensor, F32 if isinstance(declared[name], DictType) else held_type(declared[name]).dtype.numpy)
        for name, tensor in zip(function.body.outputs, results)
    }


def _argument(b: Builder, variable: Variable, features: Features) -> Value:
    if isinstance(variable.type, StateType):
        return State(variable.name)
    if not isinstance(variable.type, TensorType) or variable.name not in features:
        raise Mil2OnnxError(f"a stage's input '{printable(variable.name)}' cannot be a {variable.type}")
    b.origin = Origin(f"{variable.name}/input", "cast")
    dtype = b.compute_type(variable.type.dtype)
    return conform(b, b.cast(features[variable.name][0], dtype), variable, dtype)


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
        feature.name,
        tensor.dtype.name,
        shape,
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
