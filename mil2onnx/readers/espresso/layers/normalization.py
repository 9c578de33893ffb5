"""Normalisation layers and softmax."""

import math

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.readers.espresso.layer import Layer, translates
from mil2onnx.readers.espresso.weights import store

from .common import NO_EPSILON


@translates("batchnorm")
def batchnorm(layer: Layer) -> None:
    channels = layer.integer("C", least=1)
    values = layer.weights.floats(layer, "blob_batchnorm_params", 4 * channels, centre=1)
    gamma, beta, mean, deviation = values.reshape(channels, 4).T
    layer.widen(3)
    if layer.flag("training_instancenorm"):
        layer.choice("training", 1, default=1)
        layer.ignore("training_momentum")
        epsilon = layer.number("training_eps") or NO_EPSILON
        params = layer.add(
            "batchnorm", channels=channels, computeMeanVar=True, instanceNormalization=True, epsilon=epsilon
        )
        store(params.gamma, gamma)
        store(params.beta, beta)
        return
    params = layer.add("scale", shapeScale=[channels], hasBias=True, shapeBias=[channels])
    with np.errstate(all="ignore"):
        scale = gamma.astype(float) / deviation
        store(params.scale, scale)
        store(params.bias, beta - mean * scale)


@translates("lrn")
def local_response_norm(layer: Layer) -> None:
    size = layer.integer("local_size", least=1)
    layer.widen(3)
    layer.add("lrn", alpha=layer.number("alpha"), beta=layer.number("beta"), localSize=size)


@translates("l2_normalize")
def l2_normalize(layer: Layer) -> None:
    if layer.blobs.are_flexible or math.prod(layer.input_shape) != max(layer.input_shape[2:]):
        raise Mil2OnnxError("it is understood only for a vector of a fixed size")
    layer.widen(3)
    layer.add("l2normalize", epsilon=layer.number("eps") or NO_EPSILON)


@translates("softmax")
def softmax(layer: Layer) -> None:
    layer.choice("C", 2)  # The axis k, and not a size.
    layer.add("softmax")


@translates("softmax_nd")
def softmax_nd(layer: Layer) -> None:
    layer.add("softmaxND", axis=layer.axis("nd_axis"))
