"""Lowers a whole model, stage by stage, to one graph and the interface that describes it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F16, F32, ElementType, Graph, Origin, Tensor
from mil2onnx.graph.usage import safe_integers
from mil2onnx.interface import STATE_SUFFIX, Interface, Port
from mil2onnx.lowering.declared_types import conform
from mil2onnx.lowering.dictionaries import Keys, with_keys_of
from mil2onnx.lowering.interpreter import Interpreter
from mil2onnx.lowering.ports import with_defaults, without_unread_inputs
from mil2onnx.lowering.problems import require_lowerings
from mil2onnx.lowering.signature import Input, model_inputs
from mil2onnx.lowering.state_writes import state_writes
from mil2onnx.lowering.values import Value
from mil2onnx.mil.cutting import cut_at, declared_labels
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
    keys: Keys = field(default_factory=Keys)


def lower_model(
    model: Model,
    function: str,
    shapes: Mapping[str, Sequence[int]],
    precision: str,
    output_names: Mapping[str, str] | None = None,
    io_type: str | None = None,
    defaults: Mapping[str, float] | None = None,
    single_rows: Collection[str] = (),
) -> Lowered:
    """After the precision come the options `outputs`, `io_type` and `default`.

    The inputs named in `single_rows` get 1 for their flexible first size.
    """
    steps = cut_at(model.steps(function), list(output_names)) if output_names else model.steps(function)
    require_lowerings(operation for _, chosen in steps for operation in chosen.body.walk())
    b = Builder(keeps_fp16=precision == "source")
    inputs = model_inputs(model, function, shapes)
    inputs = [_with_one_row(each) if each.port.name in single_rows else each for each in inputs]
    types = [b.compute_type(each.dtype) if each.is_state else each.dtype.numpy for each in inputs]
    parameters = [
        b.input(_port_type(dtype, io_type), x.shape, x.port.name) for x, dtype in zip(inputs, types)
    ]
    features: dict[str, _Produced] = {}
    for each, tensor, dtype in zip(inputs, parameters, types):
        if each.is_state:
            b.origin = Origin(f"{each.port.name}/input", "cast")
            b.states[each.port.name] = b.cast(tensor, dtype)
        else:
            features[each.port.name] = _Produced(tensor, tensor.dtype, Keys.of(each.port, is_input=True))
    last_results: dict[str, _Produced] = {}
    for stage, chosen in steps:
        last_results = _lower_stage(b, stage, chosen, features)
        features |= last_results

    outputs = _output_features(model, function, list(last_results), list(output_names or ()))
    if missing := [feature.name for feature in outputs if feature.name not in features]:
        raise Mil2OnnxError(f"no stage of the pipeline gives its output {listing(missing)}")
    results = [_output(b, feature.name, features[feature.name], io_type) for feature in outputs]
    states = [_output(b, name + STATE_SUFFIX, _Produced(x, x.dtype), io_type) for name, x in b.states.items()]
    graph = b.finish(parameters, results + states, len(states))
    roles = [b.roles.get(feature.name) for feature in outputs]
    keys = [features[feature.name].keys for feature in outputs]
    outputs = [replace(f, keys=k.names, absent_is_nan=k.absent_is_nan) for f, k in zip(outputs, keys)]
    if output_names:
        outputs = [replace(feature, name=output_names[feature.name]) for feature in outputs]

    symbols = {size: label for each in inputs for size, label in zip(each.shape, each.port.shape)}
    given = list(zip(inputs, parameters))
    largest = safe_integers(graph)
    interface = Interface(
        inputs=tuple(_input_port(each, x, largest) for each, x in given if not each.is_state),
        outputs=tuple(_output_port(f, y, role, symbols) for f, y, role in zip(outputs, results, roles)),
        states=tuple(replace(each.port, dtype=x.dtype.name) for each, x in given if each.is_state),
        required_sizes=_required_sizes(inputs),
        state_writes=state_writes(graph),
        labels=tuple(b.labels or declared_labels(model.steps(function))),
        function=function,
        precision=precision,
        synthetic_weights=any(stage.weights.is_synthetic and any(f.body.blobs()) for stage, f in steps),
        about=model.description.about,
        user_metadata=model.description.user_metadata,
    )
    if output_names and not output_names.keys() >= set(model.steps(function)[-1][1].body.outputs):
        graph, interface = without_unread_inputs(graph, interface)
    interface = with_defaults(interface, defaults or {})
    _check_names(graph, interface)
    return Lowered(graph, interface, list(dict.fromkeys(b.notices)))


def _with_one_row(each: Input) -> Input:
    port = replace(each.port, shape=(1, *each.port.shape[1:]), flexible=each.port.flexible.with_first(1))
    return replace(each, port=port, shape=(1, *each.shape[1:]))


def _port_type(declared: ElementType, io_type: str | None) -> ElementType:
    return np.dtype(io_type) if io_type and declared == F16 else declared


def _lower_stage(
    b: Builder, stage: Stage, function: Function, features: Mapping[str, _Produced]
) -> dict[str, _Produced]:
    signature = stage.description.signature(function.name)
    wanted = {feature.name: feature for feature in signature.inputs}
    arguments = [_argument(b, x, features, wanted.get(x.name, Feature(x.name))) for x in function.body.inputs]
    results = Interpreter(b, without_int16_detours(function), stage.weights).run(arguments)
    if not results and not b.states:
        raise Mil2OnnxError(f"function '{printable(function.name)}' returns nothing")
    declared = {variable.name: variable.type for variable in function.body.inputs}
    declared |= {v.name: v.type for operation in function.body.operations for v in operation.outputs}
    described = {feature.name: feature for feature in signature.outputs}
    return {
        name: _Produced(
            tensor, _leaving_type(tensor, declared[name], described.get(name)), Keys.of(described.get(name))
        )
        for name, tensor in zip(function.body.outputs, results)
    }


def _argument(b: Builder, variable: Variable, features: Mapping[str, _Produced], wanted: Feature) -> Value:
    name, declared = variable.name, variable.type
    if isinstance(declared, StateType):
        return StateHandle(name)
    if name not in features and wanted.optional:  # An optional input that the pipeline does not offer.
        return b.tensor([wanted.default], F32)
    if name not in features or not isinstance(declared, TensorType | Undeclared):
        raise Mil2OnnxError(f"a stage's input '{printable(name)}' cannot be a {declared}")
    b.origin = Origin(f"{name}/input", "cast")
    tensor = features[name].tensor
    if wanted.keys:
        tensor = with_keys_of(b, wanted, tensor, features[name].keys)
    if isinstance(declared, TensorType):
        tensor = b.cast(tensor, b.compute_type(declared.dtype))
    return conform(b, tensor, variable)


def _leaving_type(tensor: Tensor, declared: Type, described: Feature | None) -> ElementType:
    if isinstance(declared, Undeclared):
        return described.dtype.numpy if described and described.dtype else tensor.dtype
    return F32 if isinstance(declared, DictType) else held_type(declared).dtype.numpy


def _output_features(
    model: Model, function: str, last_results: list[str], chosen: list[str]
) -> list[Feature]:
    """Those chosen, or else those described, unless a lone program disagrees on what they are."""
    described = {feature.name: feature for feature in model.description.signature(function).outputs}
    if described and not chosen and (model.is_pipeline or described.keys() == set(last_results)):
        return list(described.values())
    return [described.get(name) or Feature(name) for name in chosen or last_results]


def _output(b: Builder, name: str, produced: _Produced, io_type: str | None) -> Tensor:
    b.origin = Origin(f"{name}/output", "cast")
    tensor = b.reshape(produced.tensor, [-1]) if b.roles.get(name) == "label" else produced.tensor
    return b.cast(tensor, _port_type(produced.dtype, io_type))


def _input_port(each: Input, tensor: Tensor, largest: Mapping[Tensor, int]) -> Port:
    float_pixels = each.port.color == "GRAY" and each.port.dtype == "float16"
    port = replace(each.port, dtype=tensor.dtype.name, float_pixels=float_pixels)
    return replace(port, safe_integer=largest[tensor]) if tensor in largest else port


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
        keys=feature.keys,
        absent_is_nan=feature.absent_is_nan,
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
