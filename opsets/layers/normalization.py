"""Normalisation layers."""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import Tensor

from ..activations import per_channel
from ..builder import Builder
from ..normalization import batch_norm, instance_norm, l2_norm, layer_norm, local_response_norm
from .fields import Params
from .images import on_images, within_images
from .registry import layer
from .weights import weight


@layer("batchnorm")
@on_images
def batchnorm(b: Builder, params: Params, x: Tensor) -> Tensor:
    def parameter(field: str) -> Tensor:
        return weight(b, params, field, [params.channels])

    gamma, beta, epsilon = parameter("gamma"), parameter("beta"), params.epsilon or 1e-5
    if not params.computeMeanVar:
        return batch_norm(b, x, parameter("mean"), parameter("variance"), gamma, beta, epsilon)
    if params.instanceNormalization:
        return instance_norm(b, x, gamma, beta, epsilon)
    normalized = layer_norm(b, x, [0, 2, 3], epsilon=epsilon)
    return b.Add(b.Mul(normalized, per_channel(b, gamma, x)), per_channel(b, beta, x))


@layer("mvn")
@on_images
def mean_variance_normalize(b: Builder, params: Params, x: Tensor) -> Tensor:
    if not params.normalizeVariance:
        return b.Sub(x, b.ReduceMean(x, [1, 2, 3] if params.acrossChannels else [2, 3], keepdims=1))
    epsilon = params.epsilon or 1e-6
    if params.acrossChannels:
        return layer_norm(b, x, [1, 2, 3], epsilon=epsilon)
    return instance_norm(b, x, epsilon=epsilon)


@layer("l2normalize")
@within_images
def l2_normalize(b: Builder, params: Params, x: Tensor) -> Tensor:
    return l2_norm(b, x, params.epsilon or 1e-6)


@layer("lrn")
@on_images
def lrn(b: Builder, params: Params, x: Tensor) -> Tensor:
    return local_response_norm(b, x, params.localSize, params.alpha, params.beta, params.k or 1)


@layer("layerNormalization")
def layer_normalization(b: Builder, params: Params, x: Tensor) -> Tensor:
    shape = list(params.normalizedShape)
    if len(shape) > x.rank:
        raise Mil2OnnxError(f"normalizedShape has more axes than {x}")
    gamma, beta = (weight(b, params, field, shape) for field in ("gamma", "beta"))
    return layer_norm(b, x, range(-len(shape), 0), gamma, beta, params.eps)
