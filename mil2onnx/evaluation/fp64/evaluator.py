"""Walks a graph that a conversion wrote, and computes the values that are asked for."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from mil2onnx.errors import printable
from mil2onnx.evaluation.fp64 import budget
from mil2onnx.evaluation.fp64.budget import Budget, OutOfReachError
from mil2onnx.evaluation.fp64.kernels import EXACT, KERNELS
from mil2onnx.graph import schemas
from mil2onnx.limits import size_text
from mil2onnx.mil.types import Array
from mil2onnx.onnx_format.messages import all_nodes
from mil2onnx.runtime.onnx_file import read_onnx

_NOISE_IN_EPSILONS = 2  # About the relative error of a good kernel.


@dataclass(frozen=True)
class _Step:
    node: onnx.NodeProto
    reads: frozenset[str]  # With what its subgraphs read.
    attributes: dict[str, Any]


@dataclass(frozen=True)
class _Body:
    inputs: list[str]
    steps: list[_Step]
    outputs: list[str]


def _body(graph: onnx.GraphProto) -> _Body:
    steps = []
    for node in graph.node:
        inner = [each for attribute in node.attribute for each in all_nodes(attribute.g)]
        reads = frozenset(name for each in (node, *inner) for name in each.input if name)
        steps.append(_Step(node, reads, {each.name: _attribute(each) for each in node.attribute}))
    return _Body([value.name for value in graph.input], steps, [value.name for value in graph.output])


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRINGS:
        return [text.decode() for text in value]
    if attribute.type == attribute.GRAPH:
        return _body(value)
    return value.decode() if isinstance(value, bytes) else value


class Evaluator:
    def __init__(self, path: Path) -> None:
        graph = read_onnx(path).graph
        self._folder, self._steps = path.parent, _body(graph).steps
        self._stored = {tensor.name: tensor for tensor in graph.initializer}

    def values(self, names: Sequence[str], known: Mapping[str, Array], is_noisy: bool) -> dict[str, Array]:
        """Computes only what `names` need and is not `known`: the inputs, and any other values.

        With noise, each op that rounds errs as a good kernel might, which shows how much that matters.
        """
        steps, last_reader, needed = [], dict[str, _Step](), set(names) - known.keys()
        for step in reversed(self._steps):
            if not needed.isdisjoint(step.node.output):
                steps.append(step)
                last_reader |= dict.fromkeys(step.reads - needed - known.keys(), step)
                needed |= step.reads - known.keys()
        call, values = _Call(is_noisy), dict(known)
        held_bytes = 0  # Without the values that are asked for.
        for step in reversed(steps):
            new = {
                name: self._load(name) for name in step.reads if name in self._stored and name not in values
            }
            results = call.results(step, ChainMap(new, values))
            new |= {name: array for name, array in results.items() if name in needed}
            values |= new
            held_bytes += sum(array.nbytes for name, array in new.items() if name in last_reader)
            if held_bytes > budget.MOST_HELD_BYTES:
                raise OutOfReachError(f"it holds over {size_text(budget.MOST_HELD_BYTES)} at once")
            done = [name for name in step.reads if last_reader.get(name) is step and name in values]
            held_bytes -= sum(values.pop(name).nbytes for name in done)
        return {name: values[name] if name in values else self._load(name) for name in names}

    def _load(self, name: str) -> Array:
        tensor = self._stored[name]
        if not (place := {entry.key: entry.value for entry in tensor.external_data}):
            return onnx.numpy_helper.to_array(tensor)
        dtype, offset = schemas.element_type(tensor.data_type), int(place["offset"])
        count = int(place["length"]) // dtype.itemsize
        return np.fromfile(self._folder / place["location"], dtype, count, offset=offset).reshape(tensor.dims)


class _Call:
    """One run of a graph."""

    def __init__(self, is_noisy: bool) -> None:
        self._budget, self._noise = Budget(), np.random.default_rng(0) if is_noisy else None
        self._library_kernels: dict[int, Callable[..., Any]] = {}  # By the step's id, for those in loops.

    def results(self, step: _Step, values: Mapping[str, Array]) -> dict[str, Array]:
        operands: list[Any] = [values[name] if name else None for name in step.node.input]
        if step.node.op_type == "If":
            results = self._run(step.attributes["then_branch" if operands[0] else "else_branch"], [], values)
        elif step.node.op_type == "Loop":
            results = self._loop(step.attributes["body"], values, *operands)
        else:
            results = self._computed(step, operands)
        return dict(zip(step.node.output, results))

    def _run(self, body: _Body, inputs: Sequence[Array], outer: Mapping[str, Array]) -> list[Array]:
        values = ChainMap(dict(zip(body.inputs, inputs)), outer)  # type: ignore[arg-type]
        for step in body.steps:
            values.update(self.results(step, values))
        return [values[name] for name in body.outputs]

    def _loop(
        self,
        body: _Body,
        outer: Mapping[str, Array],
        most: Array | None,
        goes_on: Array | None,
        *first: Array,
    ) -> list[Array]:
        carried, rows = list(first), []
        goes_on = np.array(True) if goes_on is None else goes_on
        for turn in itertools.count() if most is None else range(most.item()):
            if not goes_on:
                break
            goes_on, *results = self._run(body, [np.array(turn, np.int64), goes_on, *carried], outer)
            carried = results[: len(first)]
            rows.append(results[len(first) :])
        if not rows and len(body.outputs) > 1 + len(first):
            raise OutOfReachError("a loop that never runs leaves the shapes of its results unknown")
        return carried + list(map(np.stack, zip(*rows)))

    def _computed(self, step: _Step, operands: list[Any]) -> list[Array]:
        op, shapes = step.node.op_type, list(map(np.shape, operands))
        budget.require_room(op, shapes)
        dtype = operands[0].dtype if operands else None
        if op in EXACT or dtype is None or dtype.kind != "f":
            results = self._apply(step, operands)
        else:
            wide = [x if x is None or x.dtype.kind != "f" else x.astype(np.float64) for x in operands]
            results = self._apply(step, [self._disturbed(wide[0], dtype), *wide[1:]])
            with np.errstate(over="ignore"):
                results = [
                    self._disturbed(y, dtype).astype(dtype) if y.dtype.kind == "f" else y for y in results
                ]
        self._budget.spend(op, shapes, results[0].shape)
        return results

    def _disturbed(self, x: Array, dtype: np.dtype[Any]) -> Array:
        if self._noise is None:
            return x
        size = _NOISE_IN_EPSILONS * float(np.finfo(dtype).eps)
        return np.asarray(x * (1 + size * self._noise.standard_normal(x.shape)))

    def _apply(self, step: _Step, operands: list[Any]) -> list[Array]:
        op = step.node.op_type
        try:
            with np.errstate(all="ignore"):
                kernel = (
                    partial(KERNELS[op], **step.attributes) if op in KERNELS else self._from_library(step)
                )
                results = kernel(*operands)
        except Exception as error:  # A mode that no kernel has, or inputs on which the model fails.
            raise OutOfReachError(f"NumPy failed at the {op} '{printable(step.node.name)}'") from error
        return list(map(np.asarray, results if isinstance(results, tuple) else [results]))

    def _from_library(self, step: _Step) -> Callable[..., Any]:
        if id(step) not in self._library_kernels:
            (kernel,) = ReferenceEvaluator(step.node, opsets={"": schemas.OPSET}).rt_nodes_
            self._library_kernels[id(step)] = kernel.run
        return self._library_kernels[id(step)]
