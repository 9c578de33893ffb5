"""Seeded stand-ins for missing weights, scaled by their use so that activations stay finite."""

import math
import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil import bits
from mil2onnx.mil.program import Blob, Literal, Operation, Program
from mil2onnx.mil.types import Array, TensorType

_CHUNK = 1 << 22
_LEVELS = 256
_DIVISORS = {("real_div", "y"), ("floor_div", "y"), ("mod", "y")}
_NEED_POSITIVE = _DIVISORS | {(kind, "x") for kind in ("sqrt", "rsqrt", "log", "pow", "inverse")}


class SyntheticWeights:
    is_synthetic = True

    def __init__(self, program: Program) -> None:
        self._uses: dict[Blob, tuple[Operation, str]] = {}
        self._types: dict[str, TensorType] = {}
        self._opened: set[Blob] = set()
        self._total = 0
        for function in program.functions.values():
            blobs: dict[str, Blob] = {}
            for operation in function.body.walk():
                self._note_uses(operation, blobs)

    def _note_uses(self, operation: Operation, blobs: dict[str, Blob]) -> None:
        self._types.update((v.name, v.type) for v in operation.outputs if isinstance(v.type, TensorType))
        for argument, operands in operation.arguments.items():
            for operand in operands:
                blob = blobs.get(operand) if isinstance(operand, str) else operand
                if not isinstance(blob, Blob):
                    continue
                if operation.kind in ("const", "cast", "constexpr_cast") and operation.outputs:
                    blobs[operation.outputs[0].name] = blob
                else:
                    self._uses.setdefault(blob, (operation, argument))

    def open(self, blob: Blob) -> Callable[[], Array]:
        if blob not in self._opened:
            self._opened.add(blob)
            self._total += blob.type.nbytes
        for size, limit, what in (
            (blob.type.nbytes, limits.SYNTHETIC_TENSOR_BYTES, "one synthetic weight"),
            (self._total, limits.SYNTHETIC_TOTAL_BYTES, "all synthetic weights"),
        ):
            if size > limit:
                raise Mil2OnnxError(f"{what} would take {limits.excess(size, limit)}")
        if blob.type.dtype.numpy.kind not in "iuf":
            raise Mil2OnnxError(f"a weight file cannot hold {blob.type}")
        return partial(self._generate, blob)

    def _generate(self, blob: Blob) -> Array:
        rng = np.random.default_rng([zlib.crc32(blob.path.encode()), blob.offset])
        operation, argument = self._uses.get(blob) or (Operation("", {}, []), "")
        dtype, shape = blob.type.dtype, blob.type.static_shape
        if dtype.numpy.kind == "f":
            centre, spread = self._distribution(blob.type, operation, argument)
            levels = (centre + spread * math.sqrt(3) * np.linspace(-1, 1, _LEVELS)).astype(dtype.numpy)
            values = np.empty(blob.type.size, dtype.numpy)
            for start in range(0, values.size, _CHUNK):
                part = values[start : start + _CHUNK]
                part[:] = levels[np.frombuffer(rng.bytes(part.size), np.uint8)]
            return values.reshape(shape)
        if dtype.bits > 8:  # Usually indices, and 0 is the one that is always in range.
            is_divisor = (operation.kind, argument) in _DIVISORS
            return np.full(shape, 1 if is_divisor else 0, dtype.numpy)
        if argument.endswith("mask") and operation.kind.startswith("constexpr"):
            data = self._mask(blob.type, operation, rng)
        elif argument in ("zero_point", "offset"):
            data = bits.pack(np.full(blob.type.size, (sum(dtype.bounds()) + 1) // 2), dtype.bits)
        else:
            data = np.frombuffer(rng.bytes(blob.type.nbytes), np.uint8)
        return data if dtype.bits < 8 else data.view(dtype.numpy).reshape(shape)

    def _distribution(self, own: TensorType, operation: Operation, argument: str) -> tuple[float, float]:
        """The mean and standard deviation that suit a float weight's use."""
        is_vector = own.size == max(own.static_shape, default=1)
        if argument in ("gamma", "variance") or (operation.kind, argument) in _NEED_POSITIVE:
            return 1.0, 0.05
        if operation.kind == "mul" and is_vector:
            return 1.0, 0.05
        if operation.kind.startswith("constexpr") and operation.outputs:
            dense = operation.outputs[0].type
            spread = _unit_gain(dense) if isinstance(dense, TensorType) else 1.0
            if argument != "scale":
                return 0.0, spread
            data = self._operand_type(operation, "data", "quantized_data", "nonzero_data")
            step = spread * math.sqrt(12) / 2 ** (data.dtype.bits if data else 8)
            return step, step / 10
        if operation.kind == "gather":
            return 0.0, 0.5
        if operation.kind == "matmul" and argument == "y" and len(own.shape) > 1:
            return 0.0, 1 / math.sqrt(max(1, *own.static_shape[-2:]))
        return 0.0, _unit_gain(own)

    def _mask(self, own: TensorType, operation: Operation, rng: np.random.Generator) -> Array:
        """A sparsity mask with one bit set for each stored value."""
        stored = self._operand_type(operation, "nonzero_data", "indices_nonzero_data")
        dense = operation.outputs[0].type if operation.outputs else own
        mask = np.zeros(own.nbytes * 8, np.uint8)
        used = mask[: dense.size if isinstance(dense, TensorType) else None]
        used[: stored.size if stored else 0] = 1
        rng.shuffle(used)
        return np.packbits(mask, bitorder="little")

    def _operand_type(self, operation: Operation, *arguments: str) -> TensorType | None:
        for argument in arguments:
            for operand in operation.arguments.get(argument, ()):
                return operand.type if isinstance(operand, Literal | Blob) else self._types.get(operand)
        return None


def _unit_gain(weight: TensorType) -> float:
    shape = [dim or 1 for dim in weight.shape]
    return 1 / math.sqrt(math.prod(shape[1:])) if math.prod(shape[1:]) > 1 else 0.05
