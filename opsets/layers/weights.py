"""A layer's weights. They are read only when needed, and quantised ones stay so in the graph."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import F16, F32, I8, I32, U8, ElementType, Tensor
from mil2onnx.mil.network import LAYER_PREFIX, float_values
from mil2onnx.mil.program import Block
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array

from ..builder import Builder
from .fields import Params, check_fields, one_of, set_fields

_FORMS = ("floatValue", "float16Value", "rawValue", "int8RawValue")


def layer_weight_sizes(block: Block) -> Counter[str]:
    """The bytes of the weights that a network's layers hold, by element type."""
    sizes: Counter[str] = Counter()
    for operation in block.walk():
        if operation.kind.startswith(LAYER_PREFIX) and operation.params is not None:
            for name, size in _stored_sizes(operation.params):
                sizes[name] += size
    return sizes


def _stored_sizes(message: Params) -> Iterator[tuple[str, int]]:
    if message.DESCRIPTOR.name == "WeightParams":
        names = "fp32", "fp16", f"uint{message.quantization.numberOfBits or 8}", "int8"
        sizes = (len(getattr(message, form)) * (4 if form == "floatValue" else 1) for form in _FORMS)
        yield from ((name, size) for name, size in zip(names, sizes) if size)
        return
    for field, values in set_fields(message):
        if field.message_type:
            for value in values:
                yield from _stored_sizes(value)


def weight_count(stored: Params, expected: int) -> int:
    """The length of a parameter that has one value or one for each channel: 1, or else `expected`."""
    if stored.rawValue:
        # Codes are padded to a byte, so a single byte may hold all of a few channels.
        fits_all = (expected * stored.quantization.numberOfBits + 7) // 8 == len(stored.rawValue)
        return expected if fits_all or len(stored.rawValue) > 1 else 1
    count = len(stored.floatValue) or len(stored.float16Value) // 2 or len(stored.int8RawValue)
    return 1 if count == 1 else expected


def weight(b: Builder, params: Params, field: str, shape: Sequence[int], channel_axis: int = 0) -> Tensor:
    """The WeightParams `field` in fp32. Linear quantisation may have a scale for each output channel."""
    if len(shape) > limits.RANK or min(shape, default=1) < 1:
        raise Mil2OnnxError(f"{field} cannot have the shape {shape_text(shape[: limits.RANK + 1])}")
    name = f"{b.operation.label}/{field}"
    try:
        return _decoded(b, getattr(params, field), tuple(shape), channel_axis, name)
    except Mil2OnnxError as error:
        raise Mil2OnnxError(f"{field}: {error}") from None


def bias_if_any(b: Builder, params: Params, channels: int) -> Tensor | None:
    return weight(b, params, "bias", [channels]) if params.hasBias else None


def _decoded(b: Builder, stored: Params, shape: tuple[int, ...], channel_axis: int, name: str) -> Tensor:
    lengths = {form: length for form in _FORMS if (length := len(getattr(stored, form)))}
    if len(lengths) != 1:
        raise Mil2OnnxError(f"it must have values of one type, and has {' and '.join(lengths) or 'none'}")
    ((form, length),) = lengths.items()
    count, bits = math.prod(shape), stored.quantization.numberOfBits

    def tensor(dtype: ElementType, sizes: tuple[int, ...], needed: int, load: Callable[[], Array]) -> Tensor:
        if length != needed:
            raise Mil2OnnxError(
                f"its {form} has a length of {length}, but the shape {shape_text(shape)} needs {needed}"
            )
        result = b.stored(dtype, sizes, lambda: load().reshape(sizes))
        result.name = name
        return result

    if form == "floatValue":
        return tensor(F32, shape, count, lambda: float_values(stored, form))
    if form == "float16Value":
        return b.cast(tensor(F16, shape, 2 * count, lambda: np.frombuffer(stored.float16Value, F16)), F32)
    check_fields(stored.quantization)
    if not 1 <= bits <= 8 or (form == "int8RawValue" and bits != 8):
        raise Mil2OnnxError(f"its {form} cannot have {bits} bits")
    if bits == 8:
        dtype = U8 if form == "rawValue" else I8
        codes = tensor(dtype, shape, count, lambda: np.frombuffer(getattr(stored, form), dtype))
    else:
        packed = tensor(
            U8, (length,), (count * bits + 7) // 8, lambda: _repacked(stored.rawValue, bits, count)
        )
        codes = b.Unpack(packed, bits=bits, signed=False, shape=shape)
    if one_of(stored.quantization, "QuantizationType") == "linearQuantization":
        return _scaled(b, codes, stored.quantization.linearQuantization, channel_axis)
    table = float_values(stored.quantization.lookupTableQuantization, "floatValue")
    if table.size != 1 << bits or codes.dtype == I8:
        raise Mil2OnnxError(f"a look-up table of {table.size} entries does not suit its {bits}-bit {form}")
    return b.Gather(table, b.cast(codes, I32))


def _repacked(data: bytes, bits: int, count: int) -> Array:
    """Repacks codes from a network's order, most significant bit first, to the graph's, least first."""
    codes = np.unpackbits(np.frombuffer(data, U8), count=count * bits).reshape(count, bits)
    return np.packbits(codes[:, ::-1], bitorder="little")


def _scaled(b: Builder, codes: Tensor, linear: Params, channel_axis: int) -> Tensor:
    """code * scale + bias. The bias is no zero point, as it need not be a multiple of the scale."""

    def per_channel(field: str) -> Array:
        values, channels = float_values(linear, field), codes.shape[channel_axis]
        if values.size not in (1, channels):
            raise Mil2OnnxError(f"its quantisation {field} has {values.size} values for {channels} channels")
        return values.reshape([-1 if axis == channel_axis else 1 for axis in range(codes.rank)])

    scaled = b.Dequantize(codes, b.constant(per_channel("scale")), declared_half=False)
    return b.Add(scaled, per_channel("bias")) if any(linear.bias) else scaled
