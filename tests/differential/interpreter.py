"""Runs a MIL program with the references, and rejects one whose values leave the safe range."""

from collections import defaultdict

import numpy as np

from mil2onnx.mil.program import Literal
from tests.differential.reference import OPS, InvalidError, require

_MOST_TURNS = 8
_LISTS = ("values", "loop_vars")
# Disturbing their operands alone leaves the centred values summing to 0, which a rounded mean does not.
_CENTRING = ("instance_norm", "layer_norm")


def widened(array):
    """In the type that the references compute in."""
    return array.astype({"f": np.float64, "i": np.int64, "u": np.int64}.get(array.dtype.kind, array.dtype))


class Interpreter:
    """One run. Without `rounding` it is exact, and it checks the values and notes their shapes."""

    def __init__(self, ranges, rounding=None):
        self.values = {}  # By name. A state is one of them.
        self.dtypes = {}
        self.shapes = defaultdict(set)
        self.constants = set()  # Their names.
        self._ranges, self._rounding = ranges, rounding
        self._states = set()

    def define(self, variable, array):
        self.values[variable.name], self.dtypes[variable.name] = array, variable.type.dtype
        self.shapes[variable.name].add(array.shape)

    def define_state(self, variable, array):
        self.define(variable, array)
        self._states.add(variable.name)

    def run_block(self, block, arguments=()):
        for variable, array in zip(block.inputs, arguments, strict=True):
            self.define(variable, array)
        for operation in block.operations:
            self.record(operation, self.compute(operation))
        return [self.values[name] for name in block.outputs]

    def compute(self, operation):
        """The results of an operation, as a list."""
        arguments = {}
        for name, operands in operation.arguments.items():
            arrays = [self._operand(operation.kind, operand) for operand in operands]
            arguments[name] = arrays if name in _LISTS else arrays[0]
        match operation.kind:
            case "cond":
                return self._cond(operation, **arguments)
            case "while_loop":
                return self._while_loop(*operation.blocks, **arguments)
            case "read_state":
                return [arguments["input"]]
            case "write_state":
                require(arguments["data"].shape == arguments["input"].shape)
                self.values[operation.arguments["input"][0]] = arguments["data"]
                return []
        function = OPS[operation.kind]
        if self._rounding and operation.kind in _CENTRING:
            arguments["round_mean"] = lambda mean: self._rounding.result(
                "reduce_mean", mean, *operation.outputs
            )
        try:
            with np.errstate(all="ignore"):
                results = function(**arguments)
        except (ValueError, IndexError, RuntimeError) as error:  # How NumPy and PyTorch reject operands.
            raise InvalidError from error
        return results if isinstance(results, list) else [np.asarray(results)]

    def record(self, operation, results):
        if operation.kind.startswith("const"):
            self.constants.add(operation.outputs[0].name)
        if operation.kind == "scaled_dot_product_attention" and self._rounding is None:
            query, key = (self._operand(operation.kind, operation.arguments[x][0]) for x in ("query", "key"))
            scores = query @ key.swapaxes(-1, -2) / query.shape[-1] ** 0.5
            # The type must hold the scores too, and the distance between any two.
            self._ranges.check(2 * np.abs(scores), operation.outputs[0].type.dtype, ())
        for variable, array in zip(operation.outputs, results, strict=True):
            if self._rounding is None:
                operands = (self._operand(operation.kind, xs[0]) for xs in operation.arguments.values())
                self._ranges.check(array, variable.type.dtype, operands)
            elif array.dtype.kind == "f" and operation.kind in OPS:
                with np.errstate(all="ignore"):
                    array = np.asarray(self._rounding.result(operation.kind, array, variable))
            self.define(variable, array)

    def _operand(self, kind, operand):
        if isinstance(operand, Literal):
            if operand.data.dtype == object:
                return operand.data.item()
            array, dtype = widened(operand.data), operand.type.dtype
        else:
            array, dtype = self.values[operand], self.dtypes[operand]
            require(array.size or kind == "concat")  # Core ML promises little about empty tensors.
        if self._rounding and array.dtype.kind == "f" and kind in OPS:
            return np.asarray(self._rounding.operand(kind, array, dtype))
        return array

    def _rehearse(self, block, arguments=()):
        """Run a block that the program skips. It must be valid too, and its types must be declared."""
        states = {name: self.values[name] for name in self._states}
        results = self.run_block(block, arguments)
        self.values |= states
        return results

    def _cond(self, operation, pred):
        if_true, if_false = operation.blocks
        skipped = self._rehearse(if_false if pred else if_true)
        results = self.run_block(if_true if pred else if_false)
        require([x.ndim for x in skipped] == [x.ndim for x in results])
        for variable, array in zip(operation.outputs, skipped):
            self.define(variable, array)
        return results

    def _while_loop(self, condition, body, loop_vars):
        self._carry(condition, body, self._rehearse(body, loop_vars))
        for _ in range(_MOST_TURNS):
            self._carry(condition, body, loop_vars)
            if not self.run_block(condition, loop_vars)[0]:
                return loop_vars
            loop_vars = self.run_block(body, loop_vars)
        raise InvalidError

    def _carry(self, condition, body, arrays):
        for block in (condition, body):
            for variable, array in zip(block.inputs, arrays, strict=True):
                self.define(variable, array)
                require(len(set(map(len, self.shapes[variable.name]))) == 1)
