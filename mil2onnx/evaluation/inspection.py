"""`inspect`: what a model holds and whether it will convert, with or without its weights."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from mil2onnx import targets
from mil2onnx.build import lower
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.evaluation.converting import convert
from mil2onnx.evaluation.placement import place
from mil2onnx.interface import Interface, Port
from mil2onnx.lowering.signature import declared_interface
from mil2onnx.mil.opaque import opaque_parameter_sizes
from mil2onnx.onnx_format.messages import all_nodes
from mil2onnx.opsets.classic.sizes import classic_parameter_sizes
from mil2onnx.opsets.layers.weights import layer_weight_sizes
from mil2onnx.options import Options
from mil2onnx.placement.forecast import Placement
from mil2onnx.runnable import OnnxModel, Runnable, SourceModel, open_runnable
from mil2onnx.runtime import onnx_file, providers
from mil2onnx.runtime.declared import interface_of
from mil2onnx.sources.coremltools_objects import ModelSource
from mil2onnx.sources.opening import OpenModel
from mil2onnx.targets import Footprints


@dataclass(frozen=True, kw_only=True)
class FunctionSummary:
    name: str
    opset: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    states: tuple[Port, ...]
    labels: tuple[str | int, ...]
    ops: Mapping[str, int]
    converts: bool = True
    problem: str | None = None
    footprints: Footprints | None = None  # What its weights take, in each way of storing them.
    storage: str | None = None  # The way that `convert` would choose.


@dataclass(frozen=True, kw_only=True)
class Inspection:
    format: str  # "package", "compiled", "specification", "text" or "onnx".
    functions: list[FunctionSummary]
    default_function: str | None
    weights: Mapping[str, int]  # Bytes, by storage type.
    about: Mapping[str, str]
    metadata: Mapping[str, str]  # What the model's maker has added under keys of their own.
    stages: list[str] = field(default_factory=list)  # A pipeline's stages.
    weights_problem: str | None = None
    notices: list[str] = field(default_factory=list)
    placement: Placement | None = None
    layout: str | None = None  # Of the whole model that it is, or is a part of.
    task: str | None = None  # The command that runs that layout.
    role: str | None = None  # Which part of it this is.


def inspect(model: "ModelSource | OnnxModel", ep: str | None, options: Options) -> Inspection:
    provider = None if ep is None else providers.candidates(ep)[0]
    with open_runnable(model, options, convert, weights_may_lack=True) as runnable:
        if isinstance(runnable, SourceModel):
            found = _of_source(
                runnable.opened, options.with_default_target(provider.target) if provider else options
            )
        else:
            found = _of_onnx(runnable)
        if provider is None or not any(function.converts for function in found.functions):
            return found
        return replace(found, placement=place(runnable, provider, found.notices))


def _of_source(opened: OpenModel, options: Options) -> Inspection:
    targets.check_options(options)
    model, notices = opened.model, list(opened.model.notices)
    sizes: Counter[str] = Counter()
    for stage in model.stages:
        for blob in {blob for function in stage.functions.values() for blob in function.body.blobs()}:
            stage.weights.open(blob)
            sizes[blob.type.dtype.name] += blob.type.nbytes
        for function in stage.functions.values():
            for measure in (layer_weight_sizes, classic_parameter_sizes, opaque_parameter_sizes):
                sizes += measure(function.body)
    names = model.functions if options.function is None else [model.choose_function(options.function)]
    functions = [_summary(opened, replace(options, function=name), name, notices) for name in names]
    return Inspection(
        format=opened.source.kind,
        functions=functions,
        default_function=model.default_function,
        weights=dict(sizes.most_common()),
        about=model.description.about,
        metadata=model.description.user_metadata,
        stages=[stage.kind for stage in model.stages] if model.is_pipeline else [],
        weights_problem=next(iter(opened.weights.problems), None),
        notices=list(dict.fromkeys(notices)),
    )


def _summary(opened: OpenModel, options: Options, name: str, notices: list[str]) -> FunctionSummary:
    model = opened.model
    opset = ", ".join(dict.fromkeys(f"ios{f.opset}" for _, f in model.steps(name) if f.opset))
    ops = [operation.kind for operation in model.operations(name) if operation.kind != "const"]
    try:
        lowered = lower(opened, options)
        notices += lowered.notices
        result = targets.rewrite_for_target(lowered.graph, lowered.interface, options)
        sizes = result.footprints or targets.footprints(lowered.graph, lowered.interface, options)
        return replace(_described(lowered.interface, opset, ops), footprints=sizes, storage=result.storage)
    except Mil2OnnxError as error:
        declared = _described(declared_interface(model, name), opset, ops)
        return replace(declared, converts=False, problem=str(error))


def _described(interface: Interface, opset: str, ops: Iterable[str]) -> FunctionSummary:
    return FunctionSummary(
        name=interface.function,
        opset=opset,
        inputs=interface.inputs,
        outputs=interface.outputs,
        states=interface.states,
        labels=interface.labels,
        ops=dict(Counter(ops).most_common()),
    )


def _of_onnx(file: Runnable) -> Inspection:
    proto = onnx_file.read_onnx(file.path)
    interface = interface_of(proto)
    opset = ", ".join(f"{each.domain or 'ONNX'} {each.version}" for each in proto.opset_import)
    made = {"target": interface.target, "precision": interface.precision}
    return Inspection(
        format="onnx",
        functions=[_described(interface, opset, (node.op_type for node in all_nodes(proto.graph)))],
        default_function=interface.function,
        weights=onnx_file.weight_sizes(proto),
        about={**interface.about, **{key: value for key, value in made.items() if value}},
        metadata=interface.user_metadata,
        notices=["the weights are synthetic"] if interface.synthetic_weights else [],
    )
