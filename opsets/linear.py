"""Matrix products and attention."""

import math

from mil2onnx.graph.nodes import BOOL, F32, Tensor

from .builder import Builder
from .registry import lowers


def _in_one_type(b: Builder, *operands: Tensor) -> list[Tensor]:
    """From ios17 on, integer and float operands may be mixed."""
    return [b.cast(x, F32) if len({x.dtype for x in operands}) > 1 else x for x in operands]


@lowers("linear")
def linear(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    values = b.value(bias) if bias and bias.shape == weight.shape[:1] else None
    is_zero = (
        values is not None and not values.any()
    )  # coremltools writes zeros where the source had no bias.
    operands = [x, weight] if bias is None or is_zero else [x, weight, bias]
    return b.cast(b.Linear(*_in_one_type(b, *operands)), x.dtype)


@lowers("matmul")
def matmul(b: Builder, x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    is_mixed = x.dtype != y.dtype
    x, y = _in_one_type(b, x, y)
    x = b.move_axis(x, -1, -2) if transpose_x else x
    if y.is_constant and y.rank == 2:
        product = b.Linear(x, y if transpose_y else b.transpose(y, [1, 0]))
    else:
        product = b.MatMul(x, b.move_axis(y, -1, -2) if transpose_y else y)
    return b.cast(product, b.result_dtype()) if is_mixed else product


@lowers("scaled_dot_product_attention", since="ios18", limits="A row that is wholly masked gives NaN.")
def scaled_dot_product_attention(
    b: Builder, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    if attn_mask and attn_mask.dtype == BOOL:
        attn_mask = b.Where(attn_mask, b.tensor(0, query.dtype), -math.inf)
    depth = next((size for size in (query.shape[-1], key.shape[-1]) if isinstance(size, int)), None)
    if depth is None:
        query = b.Div(query, b.Sqrt(b.tensor(query.shape[-1], query.dtype)))
    return b.Attention(query, key, value, attn_mask, scale=depth**-0.5 if depth else 1.0)
