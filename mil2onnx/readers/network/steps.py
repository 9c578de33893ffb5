"""A network's layers as steps that read and write named blobs, with `break` and `continue` rewritten away.

A jump sets flags instead, and the steps that it would have skipped go into a branch on them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, TypeAlias

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.mil.network import BRANCH, LAYER_PREFIX, LOOP
from mil2onnx.mil.program import Arguments, Literal, literal
from mil2onnx.mil.types import DType
from mil2onnx.readers.custom import custom_op


@dataclass(frozen=True, eq=False)
class Flag:
    """A blob of our own, which no name in a model can clash with."""

    name: str


BlobName: TypeAlias = str | Flag
_TRUE, _FALSE = literal([1], DType.fp32), literal([0], DType.fp32)


@dataclass
class Step:
    kind: str | None  # None for a step that only gives its input another name, and needs no op.
    inputs: dict[str, list[BlobName | Literal]]  # By argument.
    outputs: list[BlobName]
    bodies: list[list[Step]] = field(default_factory=list)
    _: KW_ONLY
    name: str = ""
    place: str = ""
    params: Any = None
    constants: Arguments = field(default_factory=dict)

    def reads(self) -> Iterator[BlobName]:
        return (x for given in self.inputs.values() for x in given if not isinstance(x, Literal))


class _Loop(NamedTuple):
    goes_on: Flag  # Cleared by a break, or by the condition.
    in_turn: Flag  # Cleared by a break or a continue.


def _set(target: BlobName, value: BlobName | Literal) -> Step:
    return Step(None, {"x": [value]}, [target])


def _only_if(flag: Flag, steps: list[Step], place: str) -> Step:
    return Step(BRANCH, {"condition": [flag]}, [], [steps, []], name=flag.name, place=place)


def written(steps: Iterable[Step]) -> dict[BlobName, None]:
    """The blobs that these steps may write, in order."""
    found: dict[BlobName, None] = {}
    for step in steps:
        found |= dict.fromkeys(step.outputs)
        for body in step.bodies:
            found |= written(body)
    return found


class StepReader:
    def __init__(self, filename: str) -> None:
        self._filename = filename
        self._numbers = itertools.count(1)
        self._open_loops = 0

    def steps(self, network: Any, loop: _Loop | None = None, depth: int = 0) -> list[Step]:
        """A network's layers as steps. `loop` is the one that a jump in this network refers to."""
        if depth > limits.NESTING:
            raise Mil2OnnxError(f"{self._filename}: networks are nested over the limit of {limits.NESTING}")
        if depth and network.preprocessing:
            raise Mil2OnnxError(f"{self._filename}: the network of a branch or loop has preprocessing")
        steps: list[Step] = []
        following = steps  # Where the next layer goes.
        for layer in network.layers:
            place = f"{self._filename}, layer {next(self._numbers)}"
            added = self._layer(layer, place, loop, depth)
            following += added
            if loop and loop.in_turn in written(added):
                following = []
                steps.append(_only_if(loop.in_turn, following, place))
        return steps

    def _layer(self, layer: Any, place: str, loop: _Loop | None, depth: int) -> list[Step]:
        def refusal(reason: str) -> Mil2OnnxError:
            return Mil2OnnxError(f"'{printable(layer.name)}' at {place}: {reason}")

        kind, inputs, outputs = layer.WhichOneof("layer"), list(layer.input), list(layer.output)
        if kind is None:
            raise refusal("it has no type, or one that is newer than this mil2onnx")
        params = getattr(layer, kind)
        if kind in ("loopBreak", "loopContinue"):
            if loop is None:
                raise refusal(f"a {kind} must lie in the body of a loop")
            return [_set(flag, _FALSE) for flag in (loop if kind == "loopBreak" else [loop.in_turn])]
        if kind == "branch":
            if len(inputs) != 1 or outputs:
                raise refusal("a branch takes one input, and has no outputs")
            bodies = [self.steps(each, loop, depth + 1) for each in (params.ifBranch, params.elseBranch)]
            return [Step(BRANCH, {"condition": inputs}, [], bodies, name=layer.name, place=place)]
        if kind == "loop":
            if len(inputs) > 1 or outputs:
                raise refusal("a loop takes one input at most, and has no outputs")
            if params.conditionNetwork.layers and not params.conditionVar:
                raise refusal("it has a conditionNetwork, but no conditionVar")
            return self._loop(layer, place, depth + 1)
        if kind == "custom":
            kind, constants = custom_op(params, params.weights, refusal)
            place = place.replace(", layer ", ", custom layer ")
            given = {"x": inputs} if inputs else {}
            return [Step(kind, given, outputs, name=layer.name, place=place, constants=constants)]
        given = {"inputs": inputs} if inputs else {}
        return [Step(LAYER_PREFIX + kind, given, outputs, name=layer.name, place=place, params=params)]

    def _loop(self, layer: Any, place: str, depth: int) -> list[Step]:
        """A loop's steps. ONNX tests after the body, so the test comes both before it and at its end."""
        params, loop = layer.loop, _Loop(Flag(f"{layer.name}/goes_on"), Flag(f"{layer.name}/in_turn"))
        self._open_loops += 1
        if self._open_loops > limits.LOOP_NESTING:
            raise Mil2OnnxError(f"{place}: loops are nested over the limit of {limits.LOOP_NESTING}")
        test = [_set(loop.goes_on, _TRUE)]
        if params.conditionVar:
            test = [
                *self.steps(params.conditionNetwork, None, depth),
                _set(loop.goes_on, params.conditionVar),
            ]
        body = self.steps(params.bodyNetwork, loop, depth)
        self._open_loops -= 1
        if params.conditionVar:
            body += [_only_if(loop.goes_on, test, place)] if loop.goes_on in written(body) else test
        inputs: dict[str, list[BlobName | Literal]] = {"blobs": [loop.goes_on]}
        if layer.input:
            inputs["count"] = [layer.input[0]]
        elif params.maxLoopIterations or not params.conditionVar:
            inputs["count"] = [literal([min(params.maxLoopIterations, 2**63 - 1)], DType.int64)]
        body = [_set(loop.in_turn, _TRUE), *body]
        return [*test, Step(LOOP, inputs, [], [body], name=layer.name, place=place)]
