"""Puts the recovered types, and the opset, back into the program."""

import re
from itertools import pairwise

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.mil.program import Blob, Block, Function, Literal, Operand, Operation, Program, Variable
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import DType, TensorType
from mil2onnx.readers.stripped.elements import ElementTypes, Records
from mil2onnx.readers.stripped.network import Call, Network, Value, refusal
from mil2onnx.readers.stripped.parser import StrippedParser
from mil2onnx.readers.stripped.rules import RULES
from mil2onnx.readers.stripped.shape_constraints import ByteRanges, Shapes
from mil2onnx.readers.stripped.solver import Exhausted
from mil2onnx.readers.weights import ALIGNMENT

_VERSION_1_0 = re.compile(r"program\s*+\(\s*+1\.0\b")


def recover_program(text: str, filename: str, record: Records | None) -> tuple[Program, list[str]]:
    """The typed program, and what was assumed. `record` describes a blob, if there is a weight file."""
    parser = StrippedParser(text, filename)
    least_opset = 15 if parser.scanner.peek(_VERSION_1_0) else 18
    functions = parser.program().functions
    _check_ops([operation for function in functions.values() for operation in function.body.walk()])
    blobs = {(blob.path, blob.offset) for function in functions.values() for blob in function.body.blobs()}
    recovery = _Recovery(filename, record, _byte_ranges(sorted(blobs), record), least_opset)
    recovered = {name: recovery.function(function) for name, function in functions.items()}
    assumed = [phrase for _, phrases in recovered.values() for phrase in phrases]
    if blobs and not record:
        assumed.append("weights fill the gaps between their offsets")
    program = Program({name: function for name, (function, _) in recovered.items()})
    return program, list(dict.fromkeys(assumed))


def _check_ops(operations: list[Operation]) -> None:
    if outside := [operation for operation in operations if operation.kind not in RULES]:
        kinds = listing(dict.fromkeys(operation.kind for operation in outside))
        raise refusal(
            outside[0].place, f"types cannot be recovered for {kinds} (first at '{outside[0].label}')"
        )


def _byte_ranges(blobs: list[tuple[str, int]], record: Records | None) -> ByteRanges:
    if record:
        sizes = {blob: record(*blob).size for blob in blobs}
        return {blob: (size, size) for blob, size in sizes.items()}
    ranges = dict.fromkeys(blobs, (1, limits.TENSOR_BYTES))
    for (path, offset), (next_path, next_offset) in pairwise(blobs):
        if path == next_path:
            padded = next_offset - offset - ALIGNMENT
            ranges[path, offset] = padded - ALIGNMENT + 1, min(padded, limits.TENSOR_BYTES)
    return ranges


class _Recovery:
    def __init__(self, filename: str, record: Records | None, ranges: ByteRanges, least_opset: int) -> None:
        self._filename, self._record, self._ranges, self._least_opset = filename, record, ranges, least_opset
        self._remedy = "" if record else ", or see whether its weight file settles this (`weights`)"

    def function(self, stripped: Function) -> tuple[Function, list[str]]:
        weight = ElementTypes(Network(stripped, self._filename), self._record).open_weight
        if weight is None:
            return self._attempt(stripped, DType.fp32)
        # Only the sizes can tell the weights' type now.
        results, errors = [], []
        for dtype in DType.fp32, DType.fp16:
            try:
                function, assumed = self._attempt(stripped, dtype)
                results.append((function, [*assumed, f"{dtype.name} weights"]))
            except Mil2OnnxError as error:
                errors.append(error)
        if len(results) == 2:
            raise refusal(weight.place, f"'{weight.name}' may be fp16 or fp32", self._remedy)
        if not results:
            raise errors[0]
        return results[0]

    def _attempt(self, stripped: Function, weight_type: DType) -> tuple[Function, list[str]]:
        network = Network(stripped, self._filename)
        guessed = ElementTypes(network, self._record).assign(weight_type)
        solver = Shapes(network, self._ranges, self._remedy)
        try:
            shapes = solver.solve()
        except Exhausted:
            raise refusal(self._filename, f"the shapes in '{stripped.name}' do not settle") from None
        types = {value: TensorType(value.dtype, shape) for value, shape in shapes.items()}
        opset = max([self._least_opset, *(_least_opset(call, types) for call in network.calls)])
        if any(value.dtype is DType.fp16 for value in network.inputs):
            opset = max(opset, 16)
        inputs = [Variable(value.name, types[value]) for value in network.inputs]
        body = Block(inputs, [_typed(call, types) for call in network.calls], stripped.body.outputs)
        assumed = [f"opset ios{opset}"]
        for value in network.inputs:
            shape = "" if value.name in stripped.flexible_shapes else f" {shape_text(shapes[value])}"
            if shape or value in guessed:
                assumed.append(f"'{value.name}' is {value.dtype.name}{shape}")
        return Function(stripped.name, opset, body, stripped.flexible_shapes), [*assumed, *solver.assumed]


def _least_opset(call: Call, types: dict[Value, TensorType]) -> int:
    """The earliest opset that accepts the call. Later ones accept more, but compute the same."""
    if call.kind == "scaled_dot_product_attention":
        return 18
    dtypes = {value.dtype for value in (*call.operands, *call.outputs)}
    is_mixed = call.kind != "cast" and dtypes >= {DType.fp16, DType.fp32}
    is_narrow = any(dtype.numpy.kind in "iu" and dtype.bits < 32 for dtype in dtypes)
    if is_mixed or is_narrow or "validate_indices" in call.arguments:
        return 17
    if call.kind == "reshape" and isinstance(sizes := call.one("shape").constant, Literal):
        changes_rank = sizes.data.size != len(types[call.one("x")].shape)
        return 17 if changes_rank and 0 in sizes.data else 15
    is_lower = "pad_type" in call.arguments and call.literal("pad_type", "O") == "same_lower"
    return 16 if is_lower or "batch_dims" in call.arguments else 15


def _typed(call: Call, types: dict[Value, TensorType]) -> Operation:
    def operand(written: Operand, value: Value) -> Operand:
        if isinstance(written, Literal):
            with np.errstate(over="ignore"):
                return Literal(types[value], written.data.astype(value.dtype.numpy))
        return Blob(types[value], written.path, written.offset) if isinstance(written, Blob) else written

    stripped = call.operation
    arguments = {
        name: tuple(map(operand, operands, call.arguments[name]))
        for name, operands in stripped.arguments.items()
    }
    outputs = [Variable(old.name, types[value]) for old, value in zip(stripped.outputs, call.outputs)]
    return Operation(stripped.kind, arguments, outputs, name=stripped.name, place=stripped.place)
