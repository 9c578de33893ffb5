"""Matrix products and attention."""

import math

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import BOOL, F32, Tensor

from .builder import Builder
from .registry import lowers

_MIXED = "Integer operands that are mixed with floats are computed in fp32."
_EQUATIONS = ("nchw,nwhu->nchu", "chw,whr->chr")


def _in_one_type(b: Builder, *operands: Tensor) -> list[Tensor]:
    """The operands, in fp32 if their types differ: from ios17 on, integers and floats may be mixed."""
    return [b.cast(x, F32) if len({x.dtype for x in operands}) > 1 else x for x in operands]


def _transposed(b: Builder, x: Tensor) -> Tensor:
    return b.move_axis(x, -1, -2) if x.rank > 1 else x


@lowers("linear", limits=_MIXED)
def linear(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    values = b.value(bias) if bias and bias.shape == weight.shape[:1] else None
    # coremltools writes zeros where the source had no bias.
    is_zero = values is not None and not values.any()
    operands = [x, weight] if bias is None or is_zero else [x, weight, bias]
    return b.cast(b.Linear(*_in_one_type(b, *operands)), x.dtype)


@lowers("matmul", limits=_MIXED)
def matmul(b: Builder, x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    is_mixed = x.dtype != y.dtype
    x, y = _in_one_type(b, x, y)
    x = _transposed(b, x) if transpose_x else x
    if y.is_constant and y.rank == 2:
        product = b.Linear(x, y if transpose_y else b.transpose(y, [1, 0]))
    else:
        product = b.MatMul(x, _transposed(b, y) if transpose_y else y)
    return b.cast(product, b.result_dtype()) if is_mixed else product


def _pattern(equation: str) -> list[int | str]:
    """A key that is the same for equations that differ only in their choice of letters."""
    equation = equation.replace(" ", "")
    return [equation.index(symbol) if symbol.isalpha() else symbol for symbol in equation]


@lowers("einsum")
def einsum(b: Builder, values: list[Tensor], equation: str) -> Tensor:
    # MIL has two equations, and both are matrix products over axes -3 and -1.
    if _pattern(equation) not in map(_pattern, _EQUATIONS):
        raise Mil2OnnxError(f"the equation must have the form {' or '.join(_EQUATIONS)}, not {equation!r}")
    rank = equation.replace(" ", "").index(",")
    if [value.rank for value in values] != [rank, rank]:
        raise Mil2OnnxError(f"{equation!r} takes two values of rank {rank}")
    x, y = (b.move_axis(value, -3, -2) for value in values)
    return b.move_axis(b.MatMul(x, y), -2, -3)


@lowers("scaled_dot_product_attention", since="ios18", limits="A row that is wholly masked gives NaN.")
def scaled_dot_product_attention(
    b: Builder, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    if min(query.rank, key.rank, value.rank) < 2:
        raise Mil2OnnxError("query, key and value need a rank of at least 2")
    if attn_mask and attn_mask.dtype == BOOL:
        attn_mask = b.Where(attn_mask, b.tensor(0, query.dtype), -math.inf)
    depth = next((size for size in (query.shape[-1], key.shape[-1]) if isinstance(size, int)), None)
    if depth is None:
        query = b.Div(query, b.Sqrt(b.tensor(query.shape[-1], query.dtype)))
    return b.Attention(query, key, value, attn_mask, scale=depth**-0.5 if depth else 1.0)
