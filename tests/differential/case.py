"""A program with the inputs of a few runs and the options to convert it with."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mil2onnx.mil.program import Block, Function, Literal, Program, Variable
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import DType, StateType, TensorType
from models.printer import WeightWriter, print_program
from tests.differential.interpreter import Interpreter, widened
from tests.differential.ranges import MILD, Ranges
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
    ranges: Ranges = MILD
    engine: str = "plain"
    keeps_state: bool = False  # If so, only the first run is fed its states.

    FLOAT_TYPES = (DType.fp16, DType.fp32)

    @classmethod
    def require_holds(cls, operation, interpreter):
        """Raises `InvalidError` for an op that this kind of model has no form for. A program has all."""

    def is_valid(self):
        return bool(self.exact)

    @property
    def keeps_fp16(self):
        return self.options["precision"] == "source"

    @property
    def states(self):
        return [feed.variable.name for feed in self.feeds if feed.is_state]

    @property
    def outputs(self):
        return self.body.outputs + ([] if self.engine == "genai" else self.states)

    def interpret(self, run, rounding=None):
        """The finished interpreter of one run."""
        runs = self.runs[: self.runs.index(run) + 1] if self.keeps_state and self.states else [run]
        left = {}
        for each in runs:
            interpreter = Interpreter(self.ranges, rounding)
            for feed in self.feeds:
                define = interpreter.define_state if feed.is_state else interpreter.define
                define(feed.variable, left.get(feed.variable.name, widened(feed.arrays[each])))
            interpreter.run_block(self.body)
            left = {name: interpreter.values[name] for name in self.states}
        return interpreter

    @cached_property
    def exact(self):
        """The finished interpreter of each run. Raises `InvalidError` if there is no defined result."""
        interpreters = {run: self.interpret(run) for run in self.runs}
        for interpreter in interpreters.values():
            for name in self.outputs:
                array = interpreter.values[name]
                require(array.size and not self.ranges.is_mask(array, interpreter.dtypes[name]))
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
        return DType.fp32 if name in self.states and dtype == DType.fp16 and not self.keeps_fp16 else dtype

    def onnx_feeds(self, run):
        is_first = run == self.runs[0] or not self.keeps_state
        arrays = {
            feed.variable.name: feed.arrays[run] for feed in self.feeds if is_first or not feed.is_state
        }
        return {name: np.array(x, self.onnx_dtype(name).numpy, order="C") for name, x in arrays.items()}

    def onnx_outputs(self, interpreter):
        """The results of a run by name, in the shapes that the ONNX file gives them."""
        return {name: interpreter.values[name] for name in self.outputs}

    def files(self):
        """The model's files, by their paths."""
        weights = WeightWriter()
        text = self.text(weights)
        return {
            "random.mlmodelc/model.mil": text.encode(),
            "random.mlmodelc/weights/weight.bin": weights.to_bytes(),
        }

    def text(self, weights=None):
        """As MIL. The long constants go to `weights`."""
        weights = weights or WeightWriter()
        inputs, flexible = [], {}
        for feed in self.feeds:
            name = feed.variable.name
            declared = TensorType(feed.variable.type.dtype, common_shape(self.shapes[name]))
            inputs.append(Variable(name, StateType(declared) if feed.is_state else declared))
            if None in declared.shape and self.flexibility != "undeclared":
                flexible[name] = self._flexible_shape([feed.arrays[run].shape for run in self.runs])
        body = replace(self._declared(self.body, weights), inputs=inputs)
        return print_program(Program({"main": Function("main", 18, body, flexible)}))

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
