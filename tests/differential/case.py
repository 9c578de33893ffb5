"""A program with the inputs of a few runs and the options to convert it with."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mil2onnx.mil.program import Block, Function, Literal, Program, Variable
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import DType, StateType, TensorType
from models.printer import WeightWriter, print_program
from tests.differential.interpreter import LARGEST, Interpreter, widened
from tests.differential.reference import require

# How the inputs declare the sizes that differ between runs.
FLEXIBILITIES = ("enumerated", "tight ranges", "wide ranges", "unbounded", "undeclared")
_LONGEST_LITERAL = 12


@dataclass(frozen=True)
class Feed:
    """An input or a state, with its value in each run."""

    variable: Variable
    arrays: list
    is_state: bool = False


def common_shape(shapes):
    """None for each size that the shapes disagree on."""
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))


@dataclass(frozen=True)
class Case:
    """The types in `body` have no shapes yet. They are declared from the shapes that the runs have."""

    feeds: list
    body: Block
    runs: tuple  # Indices into the arrays of the feeds.
    options: dict
    flexibility: str = "tight ranges"
    declares_sizes: bool = True  # If not, each size of each result is `?`.

    @property
    def keeps_fp16(self):
        return self.options["precision"] == "source"

    @property
    def outputs(self):
        return [*self.body.outputs, *(feed.variable.name for feed in self.feeds if feed.is_state)]

    def interpret(self, run, rounding=None):
        interpreter = Interpreter(rounding)
        for feed in self.feeds:
            define = interpreter.define_state if feed.is_state else interpreter.define
            define(feed.variable, widened(feed.arrays[run]))
        interpreter.run_block(self.body)
        return interpreter

    @cached_property
    def exact(self):
        """The finished interpreter of each run. Raises `InvalidError` if there is no defined result."""
        interpreters = {run: self.interpret(run) for run in self.runs}
        for interpreter in interpreters.values():
            outputs = (interpreter.values[name] for name in self.outputs)
            require(all(array.size and array.min() >= -LARGEST for array in outputs))
        return interpreters

    @cached_property
    def shapes(self):
        """All the shapes that each value has in the exact runs."""
        shapes = defaultdict(set)
        for interpreter in self.exact.values():
            for name, seen in interpreter.shapes.items():
                shapes[name] |= seen
        return shapes

    def onnx_dtype(self, name):
        """The element type of an input or output in the ONNX file."""
        dtype = self.exact[self.runs[0]].dtypes[name]
        is_state = any(feed.is_state and feed.variable.name == name for feed in self.feeds)
        return DType.fp32 if is_state and dtype == DType.fp16 and not self.keeps_fp16 else dtype

    def onnx_feeds(self, run):
        arrays = {feed.variable.name: feed.arrays[run] for feed in self.feeds}
        return {name: np.array(x, self.onnx_dtype(name).numpy, order="C") for name, x in arrays.items()}

    def files(self):
        """The text of model.mil and the bytes of weight.bin."""
        weights = WeightWriter()
        inputs, flexible = [], {}
        for feed in self.feeds:
            name = feed.variable.name
            declared = TensorType(feed.variable.type.dtype, common_shape(self.shapes[name]))
            inputs.append(Variable(name, StateType(declared) if feed.is_state else declared))
            if None in declared.shape and self.flexibility != "undeclared":
                flexible[name] = self._flexible_shape([feed.arrays[run].shape for run in self.runs])
        body = replace(self._declared(self.body, weights), inputs=inputs)
        return print_program(Program({"main": Function("main", 18, body, flexible)})), weights.to_bytes()

    def _flexible_shape(self, shapes):
        if self.flexibility == "enumerated":
            return FlexibleShape(shapes[0], enumerated=tuple(shapes))
        ranges = []
        for sizes in zip(*shapes):
            if len(set(sizes)) == 1 or self.flexibility == "tight ranges":
                ranges.append((min(sizes), max(sizes)))
            else:
                ranges.append((1, None if self.flexibility == "unbounded" else 64 * max(sizes)))
        return FlexibleShape(shapes[0], tuple(ranges))

    def _declared(self, block, weights):
        def declared(variable):
            shape = common_shape(self.shapes[variable.name])
            shape = shape if self.declares_sizes else (None,) * len(shape)
            return Variable(variable.name, TensorType(variable.type.dtype, shape))

        def stored(operand):
            is_weight = isinstance(operand, Literal) and (
                operand.type.dtype.bits < 8
                or (operand.data.size > _LONGEST_LITERAL and operand.type.dtype != DType.bool)
            )
            return weights.add(operand.data, operand.type.dtype) if is_weight else operand

        operations = [
            replace(
                operation,
                arguments={name: tuple(map(stored, xs)) for name, xs in operation.arguments.items()},
                outputs=list(map(declared, operation.outputs)),
                blocks=[self._declared(inner, weights) for inner in operation.blocks],
            )
            for operation in block.operations
        ]
        return Block(list(map(declared, block.inputs)), operations, block.outputs)
