"""Sub-byte elements as Core ML stores them: one bit stream, least significant bit first."""

import numpy as np

from mil2onnx.mil.types import Array


def pack(values: Array, bits: int) -> Array:
    """The low `bits` of each value, as bytes."""
    column = values.astype(np.uint8).reshape(-1, 1)
    return np.packbits(np.unpackbits(column, axis=1, count=bits, bitorder="little"), bitorder="little")


def unpack(data: Array, bits: int, count: int, signed: bool = False) -> Array:
    """The first `count` elements of the stream, as uint8 or int8."""
    period = int(np.lcm(bits, 8))
    width, per_group = period // 8, period // bits
    groups = -(-count // per_group)
    data = data.reshape(-1)[: groups * width]
    if data.size < groups * width:
        data = np.pad(data, (0, groups * width - data.size))
    columns = data.reshape(groups, width)
    values = np.empty((groups, per_group), np.uint8)
    for position in range(per_group):
        byte, shift = divmod(position * bits, 8)
        part = columns[:, byte] >> shift
        if shift + bits > 8:
            part |= columns[:, byte + 1] << (8 - shift)
        values[:, position] = part << (8 - bits)
    # Shifting back down clears the high bits, or fills them with the sign.
    result: Array = values.view(np.int8 if signed else np.uint8).reshape(-1)[:count] >> (8 - bits)
    return result
