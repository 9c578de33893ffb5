"""Layers that make a blob: constants, ranges, one-hot vectors and random draws."""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import Tensor

from .. import generators, sampling
from ..builder import Builder
from .fields import Params
from .integers import as_integers, exact_integers
from .registry import layer, layer_type
from .weights import weight

_DISTRIBUTIONS = ("randomNormal", "randomUniform", "randomBernoulli")
_SEEDS = "With a seed, every session draws the same sequence, but not the one that Core ML draws."


@layer("loadConstant")
def load_constant(b: Builder, params: Params) -> Tensor:
    if len(params.shape) != 3:
        raise Mil2OnnxError(f"shape must be 3 numbers, not {len(params.shape)}")
    return weight(b, params, "data", [1, 1, *params.shape], channel_axis=2)


@layer("loadConstantND")
def load_constant_nd(b: Builder, params: Params) -> Tensor:
    return weight(b, params, "data", list(params.shape) or [1])


@layer("fillStatic")
def fill_static(b: Builder, params: Params) -> Tensor:
    return generators.fill(b, b.ints(list(params.targetShape)), b.tensor(params.value))


@layer("fillLike")
def fill_like(b: Builder, params: Params, like: Tensor) -> Tensor:
    return generators.fill_like(b, like, b.tensor(params.value))


@layer("fillDynamic")
def fill_dynamic(b: Builder, params: Params, shape: Tensor) -> Tensor:
    return generators.fill(b, as_integers(b, shape), b.tensor(params.value))


@layer("rangeStatic")
def range_static(b: Builder, params: Params) -> Tensor:
    return range_dynamic(b, params, b.tensor(params.endValue))


@layer("rangeDynamic")
def range_dynamic(
    b: Builder, params: Params, end: Tensor, start: Tensor | None = None, step: Tensor | None = None
) -> Tensor:
    bounds = [start or b.tensor(params.startValue), end, step or b.tensor(params.stepSizeValue)]
    whole = [integers for bound in bounds if (integers := exact_integers(b, bound))]
    return generators.range_1d(b, *(whole if len(whole) == len(bounds) else bounds))


@layer("oneHot")
def one_hot(b: Builder, params: Params, indices: Tensor, size: Tensor | None = None) -> Tensor:
    count = as_integers(b, size) if size else b.tensor(params.oneHotVectorSize)
    on, off = b.tensor(params.onValue), b.tensor(params.offValue)
    return generators.one_hot(b, as_integers(b, indices), count, params.axis, on, off)


def _drawn(b: Builder, params: Params, shape: Tensor) -> Tensor:
    if layer_type(b).startswith("randomNormal"):
        return sampling.random_normal(b, shape, params.mean, params.stdDev, params.seed)
    if layer_type(b).startswith("randomUniform"):
        return sampling.random_uniform(b, shape, params.minVal, params.maxVal, params.seed)
    return sampling.random_bernoulli(b, shape, params.prob, params.seed)


@layer(*(f"{name}Static" for name in _DISTRIBUTIONS), limits=_SEEDS)
def random_static(b: Builder, params: Params) -> Tensor:
    return _drawn(b, params, b.ints(list(params.outputShape)))


@layer(*(f"{name}Like" for name in _DISTRIBUTIONS), limits=_SEEDS)
def random_like(b: Builder, params: Params, like: Tensor) -> Tensor:
    return _drawn(b, params, b.ints(like.shape))


@layer(*(f"{name}Dynamic" for name in _DISTRIBUTIONS), limits=_SEEDS)
def random_dynamic(b: Builder, params: Params, shape: Tensor) -> Tensor:
    return _drawn(b, params, as_integers(b, shape))


@layer("categoricalDistribution", limits=_SEEDS)
def categorical_distribution(b: Builder, params: Params, x: Tensor) -> Tensor:
    logits = x if params.isLogits else b.Log(b.Add(x, params.eps or 1e-10))
    if params.temperature not in (0, 1):
        logits = b.Div(logits, params.temperature)
    return sampling.random_categorical(b, logits, "logits", params.numSamples, params.seed)
