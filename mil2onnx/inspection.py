"""`inspect`: what a model holds and whether it will convert, with or without its weights."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mil2onnx.conversion import build
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.evaluation.placement import place
from mil2onnx.interface import Interface, Port
from mil2onnx.lowering.signature import model_inputs
from mil2onnx.mil.model import Model
from mil2onnx.mil.program import Function
from mil2onnx.mil.types import TensorType
from mil2onnx.options import PROVIDERS, Options, PathLike
from mil2onnx.readers.opening import open_model
from mil2onnx.readers.sources import local_path
from mil2onnx.runtime import onnx_file
from mil2onnx.targets.forecast import Placement


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Inspection:
    format: str  # "package", "compiled", "specification", "text" or "onnx".
    functions: list[FunctionSummary]
    default_function: str | None
    weights: Mapping[str, int]  # Bytes, by storage type.
    about: Mapping[str, str]
    stages: list[str] = field(default_factory=list)  # Of a pipeline.
    weights_problem: str | None = None
    notices: list[str] = field(default_factory=list)
    placement: Placement | None = None


def inspect(model: PathLike, ep: str | None = None, **options: Any) -> Inspection:
    """Describe a source or an ONNX file, and where `ep` puts its nodes. The options are `convert`'s."""
    path = local_path(model)
    if onnx_file.is_onnx(path):
        onnx_file.require_no_options(path, options)
        found = _of_onnx(path)
    else:
        chosen = Options.for_provider(ep if ep in PROVIDERS else "portable", options)
        try:
            found = _of_source(path, chosen)
        except Mil2OnnxError as error:
            if chosen.synthetic_weights or chosen.weights is not None:
                raise
            # Any fault but one of the weights comes up again here.
            options["synthetic_weights"] = True
            found = replace(
                _of_source(path, replace(chosen, synthetic_weights=True)), weights_problem=str(error)
            )
    if ep is None or not any(function.converts for function in found.functions):
        return found
    return replace(found, placement=place(path, ep, options, found.notices))


def _of_source(path: Path, options: Options) -> Inspection:
    with open_model(path, options) as opened:
        model = opened.model
        sizes: Counter[str] = Counter()
        for stage in model.stages:
            for blob in {blob for each in stage.functions.values() for blob in each.body.blobs()}:
                sizes[blob.type.dtype.name] += blob.type.nbytes
                if not options.synthetic_weights:
                    stage.weights.open(blob)
        names = model.functions if options.function is None else [model.choose_function(options.function)]
        stages = [stage.kind for stage in model.stages]
        return Inspection(
            opened.source.kind,
            [_summary(model, name, options) for name in names],
            model.default_function,
            dict(sizes.most_common()),
            model.description.about,
            stages if model.is_pipeline else [],
            notices=model.notices,
        )


def _summary(model: Model, name: str, options: Options) -> FunctionSummary:
    functions = [function for _, function in model.steps(name)]
    opset = ", ".join(dict.fromkeys(f"ios{function.opset}" for function in functions))
    ops = (op.kind for function in functions for op in function.body.walk() if op.kind != "const")
    try:
        return _described(build(model, name, options)[1], opset, ops)
    except Mil2OnnxError as error:
        declared = _declared_interface(model, name, functions)
        return replace(_described(declared, opset, ops), converts=False, problem=str(error))


def _described(interface: Interface, opset: str, ops: Iterable[str]) -> FunctionSummary:
    ports = interface.inputs, interface.outputs, interface.states
    return FunctionSummary(
        interface.function, opset, *ports, interface.labels, dict(Counter(ops).most_common())
    )


def _declared_interface(model: Model, name: str, functions: list[Function]) -> Interface:
    """As much as can be told of a function that does not convert."""
    inputs = []
    with suppress(Mil2OnnxError):
        inputs = model_inputs(model, name, {})
    outputs = (
        Port(v.name, v.type.dtype.numpy.name, tuple("?" if size is None else size for size in v.type.shape))
        for function in functions[-1:]
        for operation in function.body.operations
        for v in operation.outputs
        if v.name in function.body.outputs and isinstance(v.type, TensorType)
    )
    plain, states = (tuple(each.port for each in inputs if each.is_state == kind) for kind in (False, True))
    return Interface(plain, tuple(outputs), states, function=name)


def _of_onnx(path: Path) -> Inspection:
    proto = onnx_file.read_onnx(path)
    interface = onnx_file.interface_of(proto)
    opset = ", ".join(f"{each.domain or 'ONNX'} {each.version}" for each in proto.opset_import)
    made = {"target": interface.target, "precision": interface.precision}
    return Inspection(
        "onnx",
        [_described(interface, opset, (node.op_type for node in onnx_file.all_nodes(proto.graph)))],
        interface.function,
        onnx_file.weight_sizes(proto),
        {**interface.about, **{key: value for key, value in made.items() if value}},
        notices=["the weights are synthetic"] * interface.synthetic_weights,
    )
