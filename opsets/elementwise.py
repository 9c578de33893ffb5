"""Arithmetic, comparisons and logic, element by element."""

import math

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import BOOL, F16, F32, I64, Tensor
from mil2onnx.mil.program import ROLL_SHIFT
from mil2onnx.mil.types import DType

from .builder import Builder
from .registry import lowers


def same_as_unary(op: str, onnx_op: str) -> None:
    """Register a MIL op that is an ONNX op under another name."""

    @lowers(op)
    def unary(b: Builder, x: Tensor) -> Tensor:
        return b.emit(onnx_op, [x])[0]


def _same_as_binary(op: str, onnx_op: str) -> None:
    @lowers(op)
    def binary(b: Builder, x: Tensor, y: Tensor) -> Tensor:
        return b.emit(onnx_op, [x, y])[0]


def _float_function(op: str) -> None:
    @lowers(op)
    def function(b: Builder, x: Tensor) -> Tensor:
        return b.cast(b.emit(op.capitalize(), [as_float(b, x)])[0], x.dtype)


for _op in ("acos", "asin", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan", "tanh"):
    _float_function(_op)
for _op in ("erf", "exp", "sqrt"):
    _float_function(_op)
for _op, _onnx_op in {"abs": "Abs", "sign": "Sign", "logical_not": "Not"}.items():
    same_as_unary(_op, _onnx_op)
for _op, _onnx_op in {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "real_div": "Div",  # On integers, both round towards zero.
    "pow": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_xor": "Xor",
}.items():
    _same_as_binary(_op, _onnx_op)


def as_float(b: Builder, x: Tensor) -> Tensor:
    return x if x.is_float else b.cast(x, F32)


def wide_enough(b: Builder, x: Tensor, *constants: float) -> Tensor:
    """x, in fp32 where fp16 would overflow a constant, or hold it as a subnormal that hardware drops."""
    least, most = float(np.finfo(np.float16).tiny), float(np.finfo(np.float16).max)
    all_fit = all(least <= abs(value) <= most or abs(value) in (0, math.inf) for value in constants)
    return x if all_fit or x.dtype != F16 else b.cast(x, F32)


def plus_epsilon(b: Builder, x: Tensor, epsilon: float) -> Tensor:
    return b.Add(wide_enough(b, x, epsilon), epsilon) if epsilon else x


@lowers("ceil")
def ceil(b: Builder, x: Tensor) -> Tensor:
    return b.Ceil(x) if x.is_float else x


@lowers("floor")
def floor(b: Builder, x: Tensor) -> Tensor:
    return b.Floor(x) if x.is_float else x


@lowers("round", limits="Halves go to the even neighbour, as on Core ML's CPU.")
def round_(b: Builder, x: Tensor) -> Tensor:
    return b.Round(x) if x.is_float else x


@lowers("exp2")
def exp2(b: Builder, x: Tensor) -> Tensor:
    power = as_float(b, x)
    return b.cast(b.Pow(b.tensor(2, power.dtype), power), x.dtype)


@lowers("square")
def square(b: Builder, x: Tensor) -> Tensor:
    return b.Mul(x, x)


@lowers("inverse")
def inverse(b: Builder, x: Tensor, epsilon: float = 1e-4) -> Tensor:
    return b.Reciprocal(plus_epsilon(b, x, epsilon))


@lowers("log")
def log(b: Builder, x: Tensor, epsilon: float = 1e-45) -> Tensor:
    return b.Log(plus_epsilon(b, x, epsilon))


@lowers("rsqrt")
def rsqrt(b: Builder, x: Tensor, epsilon: float = 1e-12) -> Tensor:
    return b.Reciprocal(b.Sqrt(plus_epsilon(b, x, epsilon)))


@lowers("clip")
def clip(b: Builder, x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return b.Clip(x, b.reshape(alpha, []), b.reshape(beta, []))


@lowers("threshold")
def threshold(b: Builder, x: Tensor, alpha: Tensor) -> Tensor:
    return b.Max(x, alpha)


@lowers("cast", limits="At fp32 precision, a cast to fp16 does not round.")
def cast(b: Builder, x: Tensor, dtype: str) -> Tensor:
    # coremltools saves a cast to a 64-bit type with a 32-bit result.
    target = DType.named({"int64": "int32", "fp64": "fp32"}.get(dtype, dtype))
    declared = result.dtype if (result := b.result_type()) else target
    if declared not in (target, DType.named(dtype)) or target.bits < 8 or target is DType.string:
        raise Mil2OnnxError(f"a cast to {dtype} cannot give the declared {declared.name}")
    return b.cast(x, b.compute_type(declared))


@lowers("not_equal")
def not_equal(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.Not(b.Equal(x, y))


def _is_known_natural(x: Tensor) -> bool:
    return x.items is not None and all(dims.low(item) >= 0 for item in x.items)


@lowers("floor_div", limits="Floats are divided, then floored: 1 / 0.1 gives 10, where Python gives 9.")
def floor_div(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if x.is_float:
        return b.Floor(b.Div(x, y))
    if _is_known_natural(x) and _is_known_natural(y):
        return b.Div(x, y)
    quotient, remainder = b.Div(x, y), b.Mod(x, y)
    rounded_up = b.And(b.cast(remainder, BOOL), b.Xor(b.Less(x, 0), b.Less(y, 0)))
    return b.Sub(quotient, b.cast(rounded_up, x.dtype))


@lowers(
    "mod",
    limits="The result has the sign of `x`, as in Core ML, except [in `torch.roll`](output.md#readings).",
)
def mod(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if _is_known_natural(x) and _is_known_natural(y):
        return b.Mod(x, y)  # Both kinds of remainder agree here, and ONNX defines this one for integers.
    return b.Mod(x, y, fmod=1)


@lowers(ROLL_SHIFT)
def roll_shift(b: Builder, shift: Tensor, size: Tensor) -> Tensor:
    """The shift of a roll, brought into the range from 0 to the size of its axis."""
    if (shift.scalar() or 0) < 0:
        b.notices.append(
            f"mod '{printable(b.operation.label)}' is coremltools' form of torch.roll by a negative shift, "
            "which Core ML gets wrong: it rolls here as in PyTorch"
        )
    if shift.is_float:  # A network holds its sizes as floats.
        return b.cast(b.Mod(b.cast(shift, I64), b.cast(size, I64)), shift.dtype)
    return b.Mod(shift, size)


@lowers("select")
def select(builder: Builder, cond: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype:
        a, b = (builder.cast(x, builder.result_dtype()) for x in (a, b))
    return builder.Where(builder.cast(cond, BOOL), a, b)
