"""Cuts a model down to the ops that some of its values need. What lies beyond them need not convert."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.mil.model import Model, Signature, Stage
from mil2onnx.mil.network import CLASSIFY
from mil2onnx.mil.opaque import OPAQUE_PREFIX
from mil2onnx.mil.program import SUPPRESSION_STAGE, Block, Function, Literal, Operand, Operation
from mil2onnx.mil.types import DictType, TensorType, Undeclared

Step: TypeAlias = tuple[Stage, Function]

_LABEL_ARGUMENTS = {
    "classify": "classes",
    CLASSIFY: "classes",
    f"{OPAQUE_PREFIX}textClassifier": "classes",
    SUPPRESSION_STAGE: "labels",
}


def from_stage(model: Model, number: int) -> Model:
    """The pipeline without the stages before this one, counted from 1. What they gave becomes its inputs."""
    if not 1 <= number <= len(model.stages):
        kinds = listing(f"{index} {stage.kind}" for index, stage in enumerate(model.stages, 1))
        raise Mil2OnnxError(f"the model has no stage {number}, but only: {kinds}")
    if number == 1:
        return model
    bodies = [function.body for _, function in model.steps("main")]
    before = {name for body in bodies[: number - 1] for name in body.outputs}
    after = {name for body in bodies[number - 1 :] for name in body.outputs}
    whole = model.description.signature("")
    signature = Signature(
        # An earlier stage can give a value under the name of its input, and in another shape.
        [feature for feature in whole.inputs if feature.name not in before],
        [feature for feature in whole.outputs if feature.name in after],
    )
    about = replace(model.description, signatures={"": signature})
    return replace(model, stages=model.stages[number - 1 :], description=about, first_stage=number)


def cut_at(steps: Sequence[Step], names: Sequence[str]) -> list[Step]:
    """Steps that give the values `names` and write the same state, and do nothing else."""
    passed_on = {name for _, function in steps for name in _ports(function.body)}
    inner = {name: _step_defining(steps, name) for name in names if name not in passed_on}
    needed = {name for name in names if name in passed_on}
    kept: list[Step] = []
    for index, (stage, function) in reversed(list(enumerate(steps))):
        outputs = [name for name in function.body.outputs if name in needed]
        outputs += [name for name in inner if inner[name] == index]
        body = _giving(function.body, outputs)
        needed = needed.difference(outputs) | {variable.name for variable in body.inputs}
        if body.operations or body.outputs:
            kept.append((stage, replace(function, body=body)))
    return kept[::-1]


def declared_labels(steps: Sequence[Step]) -> list[str] | list[int]:
    """A classifier's or detector's labels, which a cut before its last op would otherwise lose."""
    for _, function in reversed(steps):
        constants: dict[Operand, Operand] = {}
        for operation in function.body.operations:
            if operation.kind == "const" and operation.outputs and operation.arguments.get("val"):
                constants[operation.outputs[0].name] = operation.arguments["val"][0]
            for operand in operation.arguments.get(_LABEL_ARGUMENTS.get(operation.kind, ""), ()):
                if isinstance(labels := constants.get(operand, operand), Literal):
                    return list(np.ravel(labels.data).tolist())
    return []


def _ports(body: Block) -> list[str]:
    inputs = [x.name for x in body.inputs if isinstance(x.type, TensorType | Undeclared)]
    return inputs + body.outputs


def _tensors(operations: Iterable[Operation]) -> list[str]:
    results = (result for operation in operations for result in operation.outputs)
    return [x.name for x in results if isinstance(x.type, TensorType | DictType | Undeclared)]


def _step_defining(steps: Sequence[Step], name: str) -> int:
    bodies = [function.body for _, function in steps]
    found = [index for index, body in enumerate(bodies) if name in _tensors(body.operations)]
    if len(found) == 1:
        return found[0]
    if found:
        reason = f"stages {listing(index + 1 for index in found)} of the pipeline each have such a value"
    elif any(name in _tensors(body.walk()) for body in bodies):
        reason = "that value exists only inside a branch or a loop"
    else:
        known = [each for body in bodies for each in _tensors(body.operations)]
        similar = difflib.get_close_matches(name, known)
        reason = f"the model has no such tensor; its outputs are {listing(bodies[-1].outputs)}"
        reason += f", and similar names are {listing(similar)}" if similar else ""
    raise Mil2OnnxError(f"`outputs` names '{printable(name)}', but {reason}")


def _giving(body: Block, outputs: list[str]) -> Block:
    live, operations = set(outputs), []
    for operation in reversed(body.operations):
        writes_state = any(each.kind == "write_state" for each in Block([], [operation], []).walk())
        if writes_state or any(result.name in live for result in operation.outputs):
            operations.append(operation)
            live |= operation.names_read()
    return Block([variable for variable in body.inputs if variable.name in live], operations[::-1], outputs)
