"""Writes a program as the MIL text that Apple's compiler puts in a .mlmodelc."""

import json
import struct
from collections.abc import Iterable, Sequence

import numpy as np

from mil2onnx.mil import bits
from mil2onnx.mil.program import Blob, Block, Function, Operand, Operation, Program, Variable
from mil2onnx.mil.types import Array, DType, TensorType, Type
from mil2onnx.readers.weights import ALIGNMENT, DTYPE_CODES, SENTINEL

_SHAPES = "dict<string, tensor<int32, [?]>>"


def print_program(program: Program) -> str:
    functions = "".join(map(_function, program.functions.values()))
    return (
        f'program(1.3)\n[buildInfo = dict<string, string>({{{{"writer", "mil2onnx"}}}})]\n{{\n{functions}}}\n'
    )


def _function(function: Function) -> str:
    head = f"func {function.name}<ios{function.opset}>({_variables(function.body.inputs)})"
    return f"    {head}{_flexible_shapes(function)} {_block(function.body, 1)};\n"


def _flexible_shapes(function: Function) -> str:
    def table(pairs: Iterable[tuple[str, object]]) -> str:
        rows = (
            f'{{"{name}", {value if isinstance(value, str) else json.dumps(value)}}}' for name, value in pairs
        )
        return "{" + ", ".join(rows) + "}"

    shapes = function.flexible_shapes
    sections = [
        (_SHAPES, "DefaultShapes", [(name, shape.default) for name, shape in shapes.items() if shape.default])
    ]
    ranges = [
        (n, [(low, -1 if high is None else high) for low, high in s.ranges])
        for n, s in shapes.items()
        if s.ranges
    ]
    lists = {name: shape.enumerated for name, shape in shapes.items() if shape.enumerated}
    choices = [(f"choice{i}", table(zip(lists, row))) for i, row in enumerate(zip(*lists.values()))]
    sections += [
        ("dict<string, list<tensor<int32, [2]>, ?>>", "RangeDims", ranges),
        (f"dict<string, {_SHAPES}>", "EnumeratedShapes", choices),
    ]
    sections = [section for section in sections if section[2]]
    types = ", ".join(f"tuple<string, {kind}>" for kind, _, _ in sections)
    values = ", ".join(f'("{name}", {table(rows)})' for _, name, rows in sections)
    return f" [FlexibleShapeInformation = tuple<{types}>(({values}))]" if sections else ""


def _block(block: Block, depth: int) -> str:
    lines = "".join(
        f"{'    ' * (depth + 1)}{_operation(operation, depth + 1)};\n" for operation in block.operations
    )
    return f"{{\n{lines}{'    ' * depth}}} -> ({', '.join(block.outputs)})"


def _operation(operation: Operation, depth: int) -> str:
    arguments = [f"{name} = {_operands(operands)}" for name, operands in sorted(operation.arguments.items())]
    attributes = [f"name = string({_quoted(operation.name)})"] if operation.name else []
    if operation.kind == "const":
        arguments, attributes = [], attributes + arguments
    text = f"{_variables(operation.outputs)} = " if operation.outputs else ""
    text += f"{operation.kind}({', '.join(arguments)})" + (f"[{', '.join(attributes)}]" if attributes else "")
    for block in operation.blocks:
        text += f"\n{'    ' * (depth + 1)}({_variables(block.inputs)}) {_block(block, depth + 1)}"
    return text


def _variables(variables: Sequence[Variable]) -> str:
    return ", ".join(f"{_type(variable.type)} {variable.name}" for variable in variables)


def _type(declared: Type) -> str:
    return declared.dtype.name if isinstance(declared, TensorType) and not declared.shape else str(declared)


def _operands(operands: tuple[Operand, ...]) -> str:
    return _operand(operands[0]) if len(operands) == 1 else f"({', '.join(map(_operand, operands))})"


def _operand(operand: Operand) -> str:
    if isinstance(operand, str):
        return operand
    if isinstance(operand, Blob):
        place = f"path = string({_quoted(operand.path)}), offset = uint64({operand.offset})"
        return f"{_type(operand.type)}(BLOBFILE({place}))"
    return f"{_type(operand.type)}({_elements(operand.data.tolist())})"


def _elements(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_elements, value))}]"
    if isinstance(value, float):
        mantissa, separator, exponent = value.hex().partition("p")
        return mantissa.rstrip("0").rstrip(".") + separator + exponent
    return _quoted(value) if isinstance(value, str) else str(value).lower()


def _quoted(text: str) -> str:
    return (
        '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("\r", "\\r") + '"'
    )


class WeightWriter:
    """Lays arrays out as weight.bin has them."""

    def __init__(self) -> None:
        self._records = bytearray()
        self._count = 0

    def add(self, array: Array, dtype: DType) -> Blob:
        self._records += bytes(-len(self._records) % ALIGNMENT)
        offset = ALIGNMENT + len(self._records)
        data = (bits.pack(array, dtype.bits) if dtype.bits < 8 else np.asarray(array, dtype.numpy)).tobytes()
        code = next(code for code, each in DTYPE_CODES.items() if each is dtype)
        self._records += struct.pack("<IIQQ40x", SENTINEL, code, len(data), offset + ALIGNMENT) + data
        self._count += 1
        return Blob(TensorType(dtype, array.shape), "@model_path/weights/weight.bin", offset)

    def to_bytes(self) -> bytes:
        return struct.pack("<II56x", self._count, 2) + self._records
