"""A compiled network's weights, or stand-ins for them.

Evidence:
- Pairs for fp32 and fp16. Two pairs with a scale and a bias for each channel (`W_U8`) agree bit for bit.
- Apple's YOLOv3TinyInt8LUT compiles to one table of 256 values (`lut_to_float32`). Its weights could not be
  had, so the codes are taken to lie as those of `W_U8` do.
- A published decoder of Neural Engine binaries checks this reading of `quantization_ranges_blob` against
  those binaries, bit for bit.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.types import Array
from mil2onnx.readers.espresso.records import Cursor, Record
from mil2onnx.readers.folder import Folder, read_file
from mil2onnx.readers.weight_choice import WeightChoice

_FILE = "model.espresso.weights"
_LEVELS = 256


class WeightBlobs:
    """The numbered blobs that layers name. Without a file, each is made up when it is read."""

    def __init__(self, blobs: dict[int, memoryview] | None) -> None:
        self._blobs, self.is_synthetic = blobs, blobs is None
        self._bytes_read = 0

    def floats(self, record: Record, key: str, count: int, centre: float = 0, spread: float = 0.05) -> Array:
        """The values that a key names, in fp32, or in fp16 if the key has the suffix `_f16`.

        Stand-ins have the mean `centre` and the standard deviation `spread`.
        """
        key, dtype = (f"{key}_f16", "<f2") if f"{key}_f16" in record else (key, "<f4")
        levels = centre + spread * math.sqrt(3) * np.linspace(-1, 1, _LEVELS)
        return self._read(record, key, count, levels.astype(dtype))

    def codes(self, record: Record, key: str, count: int) -> Array:
        """The 8-bit codes that a key names."""
        return self._read(record, key, count, np.arange(_LEVELS, dtype=np.uint8))

    def _read(self, record: Record, key: str, count: int, levels: Array) -> Array:
        """The values of the blob that a key names. `levels` gives their type, and the stand-ins' values."""
        number, size = record.integer(key), count * levels.itemsize
        if key not in record or (self._blobs is not None and number not in self._blobs):
            raise Mil2OnnxError(f"{key} is missing, or is not in the weights file")
        if self._blobs is None:
            self._count(size)
            return levels[np.frombuffer(np.random.default_rng(number).bytes(count), np.uint8)]
        blob = self._blobs[number]
        self._count(len(blob))
        if len(blob) < size or np.frombuffer(blob[size:], np.uint8).any():  # Some are padded with zeros.
            raise Mil2OnnxError(f"{key} has {len(blob):,} bytes, and the layer needs {size:,}")
        return np.frombuffer(blob, levels.dtype, count)

    def _count(self, size: int) -> None:
        """Counts bytes read against the limit, as any number of layers can name one blob."""
        self._bytes_read += size
        if self._bytes_read > limits.PROTOBUF_BYTES:
            raise Mil2OnnxError(f"the weights take {limits.excess(self._bytes_read, limits.PROTOBUF_BYTES)}")


def open_weights(folder: Folder, choice: WeightChoice) -> WeightBlobs:
    if choice.synthetic:
        return WeightBlobs(None)
    try:
        return WeightBlobs(choice.stored(folder).read(_FILE, _blobs_in))
    except Mil2OnnxError as error:
        if not choice.may_lack:
            raise
        choice.problems.append(str(error))
        return WeightBlobs(None)


def _blobs_in(path: Path) -> dict[int, memoryview]:
    """A weights file's blobs by number. It has a table of numbers and sizes, then the blobs end to end."""
    cursor = Cursor(read_file(path, limits.PROTOBUF_BYTES), str(path))
    sizes = [(cursor.count(), cursor.count()) for _ in range(cursor.count())]
    return {number: cursor.take(size) for number, size in sizes}


def store(target: Any, values: Array) -> None:
    """Fills a WeightParams message with floats."""
    if values.dtype == np.float16:
        target.float16Value = values.tobytes()
    else:  # On the wire, packed floats in field 1 are the same as bytes there. Python's floats are slow.
        target.MergeFromString(BytesValue(value=values.astype("<f4").tobytes()).SerializeToString())


def store_quantized(target: Any, codes: Array, scales: Array, biases: Array) -> None:
    """Fills a WeightParams message with 8-bit codes, which have a scale and a bias for each channel."""
    target.rawValue = codes.tobytes()
    target.quantization.numberOfBits = 8
    target.quantization.linearQuantization.scale.extend(scales.tolist())
    target.quantization.linearQuantization.bias.extend(biases.tolist())


def store_palettized(target: Any, codes: Array, table: Array) -> None:
    """Fills a WeightParams message with 8-bit codes, which index one table."""
    target.rawValue = codes.tobytes()
    target.quantization.numberOfBits = 8
    target.quantization.lookupTableQuantization.floatValue.extend(table.tolist())
