"""Quantising activations, as plain arithmetic: ONNX Runtime fuses its own ops into inexact kernels."""

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import F32, Tensor

from .builder import Builder
from .registry import lowers


def along_axis(b: Builder, values: Tensor, x: Tensor, axis: int | None) -> Tensor:
    """`values`, one or one for each position on `axis`, shaped to broadcast against x."""
    shape: list[Dim] = [1] * x.rank
    if values.size != 1:
        if axis is None:
            raise Mil2OnnxError("several scales or zero points need an axis")
        axis = axis_index(axis, x.rank)
        shape[axis] = dims.same(
            values.size, x.shape[axis], "the number of scales or zero points and the axis"
        )
    return b.reshape(values, shape)


@lowers("quantize", since="ios17")
def quantize(
    b: Builder,
    input: Tensor,
    scale: Tensor,
    output_dtype: str,
    zero_point: Tensor | None = None,
    axis: int | None = None,
) -> Tensor:
    if output_dtype not in ("int8", "uint8"):
        raise Mil2OnnxError(f"output_dtype must be int8 or uint8, not {output_dtype!r}")
    steps = b.Round(b.Div(b.cast(input, F32), b.cast(along_axis(b, scale, input, axis), F32)))
    if zero_point:
        steps = b.Add(steps, b.cast(along_axis(b, zero_point, input, axis), F32))
    return b.cast(
        b.Clip(steps, np.iinfo(output_dtype).min, np.iinfo(output_dtype).max), np.dtype(output_dtype)
    )


@lowers("dequantize", since="ios17")
def dequantize(
    b: Builder, input: Tensor, scale: Tensor, zero_point: Tensor | None = None, axis: int | None = None
) -> Tensor:
    dtype = F32 if input.is_constant else scale.dtype  # Constants are folded on the CPU, which has no fp16.
    steps = b.cast(input, dtype)
    if zero_point:
        steps = b.Sub(steps, b.cast(along_axis(b, zero_point, input, axis), dtype))
    return b.Mul(steps, b.cast(along_axis(b, scale, input, axis), dtype))
