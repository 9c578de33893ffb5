"""Compressed weights. They stay as they are in the file; the runtime expands them once, as it loads it."""

import math
from collections.abc import Sequence

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import BOOL, I32, U8, Tensor
from mil2onnx.mil.types import DType

from .builder import Builder
from .quantization import along_axis
from .registry import lowers

_INDEX_BITS = {1 << bits: bits for bits in (1, 2, 3, 4, 6, 8)}


def _unpacked(b: Builder, packed: Tensor, bits: int, shape: Sequence[int]) -> Tensor:
    """The sub-byte values in `packed`. ios16 has no such types, and stores their bits as plain bytes."""
    if packed.dtype != U8 or packed.size != (math.prod(shape) * bits + 7) // 8 or min(shape, default=0) < 0:
        raise Mil2OnnxError(f"{packed} does not hold {math.prod(shape)} values of {bits} bits")
    return b.reshape(packed, shape) if bits == 8 else b.Unpack(packed, bits=bits, signed=False, shape=shape)


def _index_bits(entries: Dim) -> int:
    if not isinstance(entries, int) or entries not in _INDEX_BITS:
        raise Mil2OnnxError(f"a palette has 2, 4, 8, 16, 64 or 256 entries, not {entries}")
    return _INDEX_BITS[entries]


def _require_blocks(data: Tensor, counts: Sequence[Dim]) -> None:
    if len(counts) != data.rank or any(
        count == 0 or size % count != 0 for size, count in zip(data.shape, counts)
    ):
        raise Mil2OnnxError(f"{data} cannot be divided into {list(counts)} blocks")


def _dequantized(b: Builder, data: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """Dequantises to the scale's type, and notes whether that was fp16, for a file that stores it dense."""
    declared = b.program.argument_type("scale")
    return b.Dequantize(data, scale, offset, declared_half=bool(declared and declared.dtype == DType.fp16))


@lowers("constexpr_cast", since="ios16")
def constexpr_cast(b: Builder, source_val: Tensor, output_dtype: str) -> Tensor:
    if (declared := b.result_type()) and output_dtype != declared.dtype.name:
        raise Mil2OnnxError(f"a cast to {output_dtype} cannot give the declared {declared}")
    return b.cast(source_val, b.compute_type(DType.named(output_dtype)))


@lowers("constexpr_affine_dequantize", since="ios16")
def constexpr_affine_dequantize(
    b: Builder, quantized_data: Tensor, zero_point: Tensor, scale: Tensor, axis: int
) -> Tensor:
    scale, zero_point = (along_axis(b, values, quantized_data, axis) for values in (scale, zero_point))
    shape = dims.broadcast(scale.shape, zero_point.shape)
    return _dequantized(b, quantized_data, b.Expand(scale, shape), b.Expand(zero_point, shape))


@lowers("constexpr_blockwise_shift_scale", since="ios18")
def constexpr_blockwise_shift_scale(
    b: Builder, data: Tensor, scale: Tensor, offset: Tensor | None = None
) -> Tensor:
    _require_blocks(data, scale.shape)
    if offset and offset.shape != scale.shape:
        raise Mil2OnnxError(f"the offset, {offset}, and the scale, {scale}, differ in shape")
    return _dequantized(b, data, scale, offset)


@lowers("constexpr_lut_to_dense", since="ios16")
def constexpr_lut_to_dense_ios16(b: Builder, indices: Tensor, lut: Tensor, shape: Sequence[int]) -> Tensor:
    return b.Gather(b.reshape(lut, [-1]), b.cast(_unpacked(b, indices, _index_bits(lut.size), shape), I32))


@lowers("constexpr_lut_to_dense", since="ios18")
def constexpr_lut_to_dense(
    b: Builder, indices: Tensor, lut: Tensor, vector_axis: int | None = None
) -> Tensor:
    """Expands a palettised weight. Each block of the indices has a palette, whose entries are vectors."""
    if lut.rank != indices.rank + 2:
        raise Mil2OnnxError(f"the table, {lut}, must have two more axes than the indices, {indices}")
    *groups, entries, width = lut.shape
    _require_blocks(indices, groups)
    declared = b.program.argument_type("indices") or b.program.argument_type("indices_nonzero_data")
    if indices.dtype != U8 or (declared and declared.dtype.bits != _index_bits(entries)):
        index_type = declared.dtype if declared else indices.dtype
        raise Mil2OnnxError(f"{index_type.name} indices do not suit a palette of {entries} entries")
    if width == 1 and dims.product(groups[1:]) == 1 and dims.product(groups) != 1:
        # Usually each palette serves whole rows. Its indices then need no offsets, so loading is faster.
        rows = b.cast(b.reshape(indices, [groups[0], -1]), I32)
        return b.reshape(b.GatherElements(b.reshape(lut, [groups[0], entries]), rows, axis=1), indices.shape)
    blocks = [n for size, count in zip(indices.shape, groups) for n in (count, size // count)]
    positions = b.cast(indices, I32)
    if dims.product(groups) != 1:
        starts = b.Mul(b.cast(b.arange(dims.product(groups)), I32), entries)
        starts = b.reshape(starts, [n for count in groups for n in (count, 1)])
        positions = b.reshape(b.Add(b.reshape(positions, blocks), starts), indices.shape)
    if width == 1:
        return b.Gather(b.reshape(lut, [-1]), positions)
    return _spread(b, b.Gather(b.reshape(lut, [-1, width]), positions), vector_axis)


def _spread(b: Builder, vectors: Tensor, axis: int | None) -> Tensor:
    """Lay the vectors in the last axis end to end along `axis`."""
    if axis is None:
        raise Mil2OnnxError("a palette of vectors needs vector_axis")
    *shape, width = vectors.shape
    axis = axis_index(axis, len(shape))
    shape[axis] *= width
    return b.reshape(b.move_axis(vectors, -1, axis + 1), shape)


@lowers("constexpr_sparse_to_dense", since="ios16")
def constexpr_sparse_to_dense_ios16(
    b: Builder, nonzero_data: Tensor, mask: Tensor, shape: Sequence[int]
) -> Tensor:
    return constexpr_sparse_to_dense(b, nonzero_data, _unpacked(b, mask, 1, shape))


@lowers("constexpr_sparse_to_dense", since="ios18")
def constexpr_sparse_to_dense(b: Builder, nonzero_data: Tensor, mask: Tensor) -> Tensor:
    flags = _flags(b, mask)
    if (packing := nonzero_data.made_by("Compress")) and packing[1] is flags:
        return b.reshape(b.Where(flags, packing[0], 0), mask.shape)
    if (known := b.value(mask)) is not None and nonzero_data.shape != (int(np.count_nonzero(known)),):
        raise Mil2OnnxError(
            f"the mask marks {np.count_nonzero(known)} values, but the data is {nonzero_data}"
        )
    # A running count gives each marked element its value. The others read a zero that is put at index 0.
    positions = b.Where(flags, b.CumSum(b.cast(flags, I32), 0), 0)
    return b.reshape(b.Gather(b.Concat([0], nonzero_data, axis=0), positions), mask.shape)


def _flags(b: Builder, mask: Tensor) -> Tensor:
    return b.cast(b.reshape(mask, [-1]), BOOL)


def _marked(b: Builder, dense: Tensor, mask: Tensor, count: Dim) -> Tensor:
    return b.emit("Compress", [b.reshape(dense, [-1]), _flags(b, mask)], {}, [(dense.dtype, (count,))])[0]


@lowers("constexpr_lut_to_sparse", since="ios18")
def constexpr_lut_to_sparse(
    b: Builder,
    indices_mask: Tensor,
    indices_nonzero_data: Tensor,
    lut: Tensor,
    vector_axis: int | None = None,
) -> list[Tensor]:
    indices = constexpr_sparse_to_dense(b, indices_nonzero_data, indices_mask)
    dense, mask, width = constexpr_lut_to_dense(b, indices, lut, vector_axis), indices_mask, lut.shape[-1]
    if width != 1:
        mask = _spread(b, b.Expand(b.Unsqueeze(mask, [-1]), [*mask.shape, width]), vector_axis)
    return [mask, _marked(b, dense, mask, indices_nonzero_data.size * width)]


@lowers("constexpr_sparse_blockwise_shift_scale", since="ios18")
def constexpr_sparse_blockwise_shift_scale(
    b: Builder, data_mask: Tensor, nonzero_data: Tensor, scale: Tensor, offset: Tensor | None = None
) -> list[Tensor]:
    dense = constexpr_blockwise_shift_scale(
        b, constexpr_sparse_to_dense(b, nonzero_data, data_mask), scale, offset
    )
    return [data_mask, _marked(b, dense, data_mask, nonzero_data.size)]
