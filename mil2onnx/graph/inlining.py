"""Adds the body of an ONNX function through a builder, so that inference, folding and rules apply to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import onnx

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Shape
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.inference import TensorInfo
from mil2onnx.graph.nodes import BOOL, I64, ElementType, Graph, Tensor
from mil2onnx.graph.schemas import OPSET, plain, schema

_Scope: TypeAlias = dict[str, Tensor | None]  # None is an optional input that was left out.
_Callees: TypeAlias = Mapping[tuple[str, str], "Function"]  # By domain and name.


@dataclass(frozen=True)
class _Step:
    """A node, read out of its protobuf once for all the uses of its function."""

    op: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    references: dict[str, str]  # Attributes that take their value from one of the function's.
    callee: Function | None


@dataclass(frozen=True)
class _Body:
    inputs: list[str]
    steps: list[_Step]
    outputs: list[str]


class Function:
    """An ONNX function, ready to be inlined. `defaults` are those of its attributes."""

    def __init__(self, proto: onnx.FunctionProto, defaults: Mapping[str, Any], callees: _Callees) -> None:
        self.inputs, self._defaults, self._callees = list(proto.input), defaults, callees
        self._opset = next((each.version for each in proto.opset_import if not each.domain), OPSET)
        self._body = _Body(self.inputs, [self._step(node) for node in proto.node], list(proto.output))

    def inline(
        self, b: GraphBuilder, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any]
    ) -> list[Tensor]:
        left_out = dict.fromkeys(["", *self.inputs])
        return _Call(b, {**self._defaults, **attributes}).results(self._body, inputs, left_out)

    def _step(self, node: onnx.NodeProto) -> _Step:
        callee = self._callees.get((node.domain, node.op_type))
        if callee is None:
            _require_op(node.domain, node.op_type, self._opset)
        attributes = {each.name: self._value(each) for each in node.attribute if not each.ref_attr_name}
        references = {each.name: each.ref_attr_name for each in node.attribute if each.ref_attr_name}
        return _Step(node.op_type, list(node.input), list(node.output), attributes, references, callee)

    def _value(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.type != onnx.AttributeProto.GRAPH:
            return plain(onnx.helper.get_attribute_value(attribute))
        graph = attribute.g
        constants = [onnx.helper.make_node("Constant", [], [x.name], value=x) for x in graph.initializer]
        steps = [self._step(node) for node in (*constants, *graph.node)]
        return _Body([x.name for x in graph.input], steps, [y.name for y in graph.output])


@cache
def _require_op(domain: str, op: str, opset: int) -> None:
    """Refuses an op that cannot be inlined. One of another opset must have our inputs and defaults."""
    if domain:
        raise Mil2OnnxError(f"{domain}.{op} is not a standard op, so the type of its result is unknown")
    if op in ("Scan", "SequenceMap"):
        raise Mil2OnnxError(f"{op} is not supported; a loop is")
    if op == "Gelu":  # Our composite is the op of opset 20.
        return
    ours, theirs = schema(op), onnx.defs.get_schema(op, opset)
    same_inputs = [each.name for each in ours.inputs] == [each.name for each in theirs.inputs]
    same_defaults = all(
        ours.attributes[name].default_value == theirs.attributes[name].default_value
        for name in ours.attributes.keys() & theirs.attributes.keys()
    )
    if not (same_inputs and same_defaults):
        raise Mil2OnnxError(f"{op} of opset {opset} differs from that of opset {OPSET}, which is needed")


@dataclass(frozen=True)
class _Call:
    """One use of a function."""

    b: GraphBuilder
    attributes: Mapping[str, Any]

    def results(self, body: _Body, arguments: Sequence[Tensor | None], outer: _Scope) -> list[Tensor]:
        scope = outer | dict(zip(body.inputs, arguments))
        for step in body.steps:
            results = self._step_results(step, scope)
            scope.update((name, result) for name, result in zip(step.outputs, results) if name)
        return [_given(scope[name]) for name in body.outputs]

    def _step_results(self, step: _Step, scope: _Scope) -> list[Tensor]:
        inputs = [scope[name] for name in step.inputs]
        passed_on = {name: self.attributes.get(outer) for name, outer in step.references.items()}
        attributes = step.attributes | {name: x for name, x in passed_on.items() if x is not None}
        if step.callee:
            return step.callee.inline(self.b, inputs, attributes)
        match step.op:
            case "If":
                branches = attributes["then_branch"], attributes["else_branch"]
                return self._branch(_given(inputs[0]), branches, scope)
            case "Loop":
                return self._loop(attributes["body"], inputs, scope)
            case "OptionalHasElement":
                return [self.b.constant(any(inputs))]
            case "OptionalGetElement":
                return [_given(inputs[0])]
        return self.b.emit(step.op, inputs, attributes, len(step.outputs))

    def _scalar(self, x: Tensor, dtype: ElementType) -> Tensor:
        return self.b.reshape(self.b.cast(x, dtype), [])

    def _branch(self, condition: Tensor, bodies: tuple[_Body, _Body], scope: _Scope) -> list[Tensor]:
        condition = self._scalar(condition, BOOL)
        if (known := condition.scalar()) is not None:
            return self.results(bodies[0] if known else bodies[1], [], scope)
        graphs = {}
        for name, body in zip(("then_branch", "else_branch"), bodies):
            with self.b.subgraph() as graphs[name]:
                graphs[name].outputs = self.results(body, [], scope)
        pairs = zip(graphs["then_branch"].outputs, graphs["else_branch"].outputs)
        types = [(x.dtype, _shape_of_both(x, y)) for x, y in pairs]
        return self.b.emit("If", [condition], graphs, types)

    def _loop(self, body: _Body, inputs: Sequence[Tensor | None], scope: _Scope) -> list[Tensor]:
        count = self._scalar(inputs[0], I64) if inputs[0] else None
        # Without a first condition, ONNX lets a runtime ignore the later ones, which are how `break` works.
        enters = self._scalar(inputs[1], BOOL) if len(inputs) > 1 and inputs[1] else self.b.constant(True)
        first = [_given(x) for x in inputs[2:]]
        # A size that one turn changes becomes unknown, which may change others. So repeat until none does.
        changing: set[tuple[int, int]] = set()
        while True:
            turn = self._turn(body, _loop_types(first, changing), scope)
            changed = {
                (index, axis)
                for index, (x, y) in enumerate(zip(turn.inputs[2:], turn.outputs[1:]))
                for axis, size in enumerate(_shape_of_both(x, y))
                if size != x.shape[axis]
            }
            if changed <= changing:
                break
            changing |= changed
        types = _loop_types(first, changing)
        for stacked in turn.outputs[1 + len(first) :]:
            sizes = (size if isinstance(size, int) else dims.unknown() for size in stacked.shape)
            types.append((stacked.dtype, (dims.unknown(), *sizes)))
        return self.b.emit("Loop", [count, enters, *first], {"body": turn}, types)

    def _turn(self, body: _Body, carried: Sequence[TensorInfo], scope: _Scope) -> Graph:
        b = self.b
        with b.subgraph() as turn:
            turn.inputs = [b.input(I64, ()), b.input(BOOL, ()), *(b.input(*each) for each in carried)]
            goes_on, *results = self.results(body, turn.inputs, scope)
            turn.outputs = [self._scalar(goes_on, BOOL), *results]
        return turn


def _given(x: Tensor | None) -> Tensor:
    if x is None:
        raise Mil2OnnxError("an optional input is used, but was left out")
    return x


def _shape_of_both(x: Tensor, y: Tensor) -> Shape:
    """The sizes that both have, and new unknown ones for the rest."""
    if (x.dtype, x.rank) != (y.dtype, y.rank):
        raise Mil2OnnxError(f"a branch or a loop makes one value both {x} and {y}")
    return tuple(size if size == other else dims.unknown() for size, other in zip(x.shape, y.shape))


def _loop_types(first: Sequence[Tensor], changing: set[tuple[int, int]]) -> list[TensorInfo]:
    """The types of a loop's variables. `changing` has the index and the axis of each size that varies."""
    return [
        (x.dtype, tuple(dims.unknown() if (index, axis) in changing else n for axis, n in enumerate(x.shape)))
        for index, x in enumerate(first)
    ]
