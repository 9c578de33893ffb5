"""Lowers a whole model, stage by stage, to one graph and the interface that describes it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph.nodes import F32, F64, ElementType, Graph, Origin, Tensor
from mil2onnx.interface import SAMPLE_RATE_KEY, STATE_SUFFIX, Interface
from mil2onnx.lowering import ports, sequences
from mil2onnx.lowering.declared_types import conform
from mil2onnx.lowering.dictionaries import Keys, with_keys_of
from mil2onnx.lowering.interpreter import Interpreter
from mil2onnx.lowering.last_token import last_position
from mil2onnx.lowering.problems import refuse_opaque_stages, require_lowerings
from mil2onnx.lowering.signature import Input, model_inputs
from mil2onnx.lowering.state_writes import state_writes
from mil2onnx.lowering.values import Value
from mil2onnx.mil.cutting import Step, cut_at, declared_labels
from mil2onnx.mil.int16 import without_int16_detours
from mil2onnx.mil.model import Feature, Model, Stage, uses_weight_file
from mil2onnx.mil.program import Function, Variable
from mil2onnx.mil.types import DictType, StateType, TensorType, Type, Undeclared, held_type
from mil2onnx.opsets.builder import Builder, StateHandle
from mil2onnx.options import Options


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
    described: Feature | None = None  # As the stage that gives it describes it.
    step: tuple[int, ...] = ()  # As in `Port`.


def lower_model(
    model: Model, function: str, options: Options, precision: str, single_rows: Collection[str] = ()
) -> Lowered:
    """Lowers one function of a model. The inputs in `single_rows` get 1 for their flexible first size."""
    steps = model.steps(function)
    steps = cut_at(steps, list(options.outputs)) if options.outputs else steps
    refuse_opaque_stages(model, steps)
    require_lowerings(operation for _, chosen in steps for operation in chosen.body.walk())
    lower = partial(_lowered, model, function, steps, options, precision)
    if options.batch is None and (names := sequences.sequence_names(model, function, options.shapes)):
        others = {name: shape for name, shape in options.shapes.items() if name not in names}
        one_step = model_inputs(model, function, others)
        lowered, notices = sequences.lower_with_steps(lower, one_step, names, options.shapes)
        return replace(lowered, notices=lowered.notices + notices)
    inputs = model_inputs(model, function, options.shapes)
    return lower([_with_one_row(each) if each.port.name in single_rows else each for each in inputs])


def _lowered(
    model: Model, function: str, steps: list[Step], options: Options, precision: str, inputs: list[Input]
) -> Lowered:
    all_steps = model.steps(function)
    b = Builder(keeps_fp16=precision == "source")
    features: dict[str, _Produced] = {}
    parameters = [_parameter(b, each, features, options.io_type) for each in inputs]
    last_results: dict[str, _Produced] = {}
    for stage, chosen in steps:
        last_results = _lower_stage(b, stage, chosen, features)
        features |= last_results

    outputs = _output_features(model, function, list(last_results), list(options.outputs))
    if missing := [feature.name for feature in outputs if feature.name not in features]:
        raise Mil2OnnxError(f"no stage of the pipeline gives its output {listing(missing)}")
    if any(each.port.step for each in inputs):
        features |= {
            feature.name: _with_steps_joined(b, feature, features[feature.name]) for feature in outputs
        }
    results = [(feature.name, features[feature.name]) for feature in outputs]
    if options.last_token:
        results = _at_last_position(b, results)
    results += [(name + STATE_SUFFIX, _Produced(x, x.dtype)) for name, x in b.states.items()]
    graph = b.finish(parameters, [_output(b, *each, options.io_type) for each in results], len(b.states))

    labels = b.labels or (declared_labels(all_steps) if options.outputs else [])
    symbols = {size: label for each in inputs for size, label in zip(each.shape, each.port.shape)}
    interface = Interface(
        inputs=ports.of_inputs(inputs, graph),
        outputs=tuple(
            ports.of_output(_as_given(f, features[f.name], options), y, b.roles.get(f.name), symbols)
            for f, y in zip(outputs, graph.outputs)
        ),
        states=ports.of_states(inputs, graph),
        required_sizes=ports.required_sizes(inputs),
        state_writes=state_writes(graph),
        labels=tuple(labels),
        function=function,
        precision=precision,
        synthetic_weights=any(
            stage.weights.is_synthetic and uses_weight_file(stage.weights, f) for stage, f in steps
        ),
        about=model.description.about,
        user_metadata=model.description.user_metadata | _sample_rate(inputs),
    )
    _, last_function = all_steps[-1]
    if options.outputs and not options.outputs.keys() >= set(last_function.body.outputs):
        graph, interface = ports.without_unread_inputs(graph, interface)
    interface = ports.with_defaults(interface, options.default)
    ports.check_names(graph, interface)
    return Lowered(graph, interface, list(dict.fromkeys(b.notices)))


def _sample_rate(inputs: list[Input]) -> dict[str, str]:
    """The metadata that tells `run` which rate a recording must have."""
    rates = [each.feature.sample_rate for each in inputs if each.feature.sample_rate]
    return {SAMPLE_RATE_KEY: str(rates[0])} if rates else {}


def _at_last_position(b: Builder, results: list[tuple[str, _Produced]]) -> list[tuple[str, _Produced]]:
    if others := [name for name, each in results if each.tensor.rank != 3]:
        raise Mil2OnnxError(
            f"`last_token` needs outputs of [batch, tokens, width], "
            f"unlike {listing(others)}: choose `outputs`"
        )
    return [(name, replace(each, tensor=last_position(b, each.tensor))) for name, each in results]


def _with_one_row(each: Input) -> Input:
    port = replace(each.port, shape=(1, *each.port.shape[1:]), flexible=each.port.flexible.with_first(1))
    return replace(each, port=port, shape=(1, *each.shape[1:]))


def _port_type(declared: ElementType, io_type: str | None) -> ElementType:
    return np.dtype(io_type) if io_type and declared.kind == "f" else declared


def _parameter(b: Builder, each: Input, features: dict[str, _Produced], io_type: str | None) -> Tensor:
    """Adds an input of the graph, and makes it known as a state or among the `features`."""
    name = each.port.name
    declared = b.compute_type(each.dtype) if each.is_state else each.dtype.numpy
    tensor = b.input(_port_type(declared, io_type), each.shape, name)
    b.origin = Origin(f"{name}/input", "cast")
    if each.is_state:
        b.states[name] = b.cast(tensor, declared)
    else:
        # What reads doubles still gets them. What reads fp16 rounds only if the precision says so.
        widest = b.cast(tensor, declared) if declared == F64 else tensor
        given = sequences.parted(b, widest, each.port.step) if each.port.step else widest
        features[name] = _Produced(given, given.dtype, Keys.of(each.port, is_input=True))
    return tensor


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
            tensor,
            _leaving_type(tensor, declared[name], described.get(name)),
            Keys.of(described.get(name)),
            described.get(name),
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
    tensor = _handed_on(b, features[name])
    if wanted.keys:
        tensor = with_keys_of(b, wanted, tensor, features[name].keys)
    if isinstance(declared, TensorType):
        tensor = b.cast(tensor, b.compute_type(declared.dtype))
    return conform(b, tensor, variable)


def _handed_on(b: Builder, produced: _Produced) -> Tensor:
    """What the next stage gets: only values that an 8-bit image, or an array of integers, can hold."""
    tensor = produced.tensor
    if tensor.is_float and produced.described and produced.described.has_8_bit_pixels:
        return b.Round(b.Clip(tensor, 0, 255))
    return b.cast(tensor, produced.dtype) if produced.dtype.kind == "i" else tensor


def _leaving_type(tensor: Tensor, declared: Type, described: Feature | None) -> ElementType:
    if isinstance(declared, Undeclared):
        return described.dtype.numpy if described and described.dtype else tensor.dtype
    return F32 if isinstance(declared, DictType) else held_type(declared).dtype.numpy


def _output_features(
    model: Model, function: str, last_results: list[str], chosen: list[str]
) -> list[Feature]:
    """The model's outputs: those chosen, or else those described, unless a lone program has others."""
    described = {feature.name: feature for feature in model.description.signature(function).outputs}
    if described and not chosen and (model.is_pipeline or described.keys() == set(last_results)):
        return list(described.values())
    return [described.get(name) or Feature(name) for name in chosen or last_results]


def _with_steps_joined(b: Builder, feature: Feature, produced: _Produced) -> _Produced:
    if step := sequences.output_step(produced.tensor, feature):
        return replace(produced, tensor=sequences.joined(b, feature.name, produced.tensor, step), step=step)
    return produced


def _output(b: Builder, name: str, produced: _Produced, io_type: str | None) -> Tensor:
    b.origin = Origin(f"{name}/output", "cast")
    tensor = b.reshape(produced.tensor, [-1]) if b.roles.get(name) == "label" else produced.tensor
    return b.cast(tensor, _port_type(produced.dtype, io_type))


def _as_given(feature: Feature, produced: _Produced, options: Options) -> Feature:
    """An output under its new name, with the keys of the stage that gives it."""
    name, keys = options.outputs.get(feature.name, feature.name), produced.keys
    return replace(feature, name=name, keys=keys.names, absent_is_nan=keys.absent_is_nan, step=produced.step)
