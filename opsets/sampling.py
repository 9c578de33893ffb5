"""Random ops. They draw in fp32, the only type besides fp64 that ONNX Runtime draws in."""

import zlib

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, I32, Tensor

from .builder import Builder
from .generators import RANK_LIMITS, requested_shape
from .registry import lowers

_NO_SEED = -1
_SEED_LIMITS = "With a seed, every session draws the same sequence, but not the one that Core ML draws"
_LIMITS = f"{RANK_LIMITS}. {_SEED_LIMITS}"


def _onnx_seed(seed: int) -> float | None:
    """MIL's seed, hashed: a float holds 24 bits, and the first draw from a small seed is near 0."""
    return None if seed == _NO_SEED else float(zlib.crc32(str(seed).encode()) >> 8)


def _draw(b: Builder, op: str, shape: Tensor, seed: int, **parameters: float) -> Tensor:
    sizes = tuple(requested_shape(b, shape))
    attributes = {"dtype": F32, "seed": _onnx_seed(seed), **parameters}
    if sizes and dims.static(sizes) is not None:
        return b.emit(op, [], {"shape": sizes, **attributes}, [(F32, sizes)])[0]
    return b.emit(f"{op}Like", [b.full(sizes, 0, F32)], attributes, [(F32, sizes)])[0]


@lowers("random_uniform", limits=f"{_LIMITS}. Rounding to fp16 can give `high` itself.")
def random_uniform(
    b: Builder, shape: Tensor, low: float = 0.0, high: float = 1.0, seed: int = _NO_SEED
) -> Tensor:
    if not low <= high:
        raise Mil2OnnxError(f"low, {low}, is above high, {high}")
    return _draw(b, "RandomUniform", shape, seed, low=low, high=high)


@lowers("random_normal", limits=f"{_LIMITS}.")
def random_normal(
    b: Builder, shape: Tensor, mean: float = 0.0, stddev: float = 1.0, seed: int = _NO_SEED
) -> Tensor:
    if stddev == 0:
        return b.full(requested_shape(b, shape), mean, F32)
    return _draw(b, "RandomNormal", shape, seed, mean=mean, scale=abs(stddev))


@lowers("random_bernoulli", limits=f"{_LIMITS}.")
def random_bernoulli(b: Builder, shape: Tensor, prob: float = 0.5, seed: int = _NO_SEED) -> Tensor:
    return b.cast(b.Less(_draw(b, "RandomUniform", shape, seed), prob), b.result_dtype())


@lowers("random_categorical", limits=f"{_SEED_LIMITS}.")
def random_categorical(
    b: Builder, x: Tensor, mode: str = "logits", size: int = 1, seed: int = _NO_SEED
) -> Tensor:
    if mode not in ("logits", "probs"):
        raise Mil2OnnxError(f"unknown mode '{printable(mode)}' (known: logits, probs)")
    if size < 1 or not x.rank:
        raise Mil2OnnxError(f"cannot draw {size} samples from {x}")
    *batch, classes = x.shape
    rows = b.reshape(b.cast(x, F32), [dims.product(batch), classes])
    (drawn,) = b.emit(
        "Multinomial",
        [b.Log(rows) if mode == "probs" else rows],
        {"sample_size": size, "seed": _onnx_seed(seed)},
        [(I32, (rows.shape[0], size))],
    )
    return b.cast(b.reshape(drawn, [*batch, size]), x.dtype)
