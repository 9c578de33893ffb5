"""Activation layers."""

from mil2onnx.graph.nodes import Tensor
from mil2onnx.mil.enums import enum_name

from .. import activations
from ..builder import Builder
from .fields import Params, one_of
from .images import require_rank, within_images
from .registry import layer
from .weights import weight, weight_count

_SAME_IN_ONNX = {
    "ReLU": "Relu",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "softsign": "Softsign",
    "softplus": "Softplus",
}


def affine(b: Builder, x: Tensor, scale: float, shift: float) -> Tensor:
    """x * scale + shift, without the steps that do nothing, as converters write copies this way."""
    if scale != 1:
        x = b.Neg(x) if scale == -1 else b.Mul(x, scale)
    return b.Add(x, shift) if shift else x


def _per_channel(b: Builder, params: Params, field: str, x: Tensor) -> Tensor:
    require_rank(x, 3)
    stored, channels = getattr(params, field), x.shape[-3]
    if not isinstance(channels, int):
        channels = len(stored.floatValue) or len(stored.float16Value) // 2 or len(stored.rawValue)
    return weight(b, params, field, [weight_count(stored, channels), 1, 1])


@layer("activation")
@within_images
def activation(b: Builder, params: Params, x: Tensor) -> Tensor:
    kind = one_of(params, "NonlinearityType")
    chosen = getattr(params, kind)
    match kind:
        case "linear":
            return affine(b, x, chosen.alpha, chosen.beta)
        case "leakyReLU":
            return activations.leaky_relu(b, x, chosen.alpha)
        case "thresholdedReLU":
            return activations.thresholded_relu(b, x, chosen.alpha)
        case "ELU":
            return activations.elu(b, x, chosen.alpha)
        case "scaledTanh":
            return activations.scaled_tanh(b, x, chosen.alpha, chosen.beta)
        case "sigmoidHard":
            return activations.sigmoid_hard(b, x, chosen.alpha, chosen.beta)
        case "PReLU":
            return b.PRelu(x, _per_channel(b, chosen, "alpha", x))
        case "parametricSoftplus":
            alpha, beta = (_per_channel(b, chosen, field, x) for field in ("alpha", "beta"))
            return b.Mul(b.Softplus(b.Mul(x, beta)), alpha)
    return b.emit(_SAME_IN_ONNX[kind], [x])[0]


@layer("clampedReLU")
@within_images
def clamped_relu(b: Builder, params: Params, x: Tensor) -> Tensor:
    if params.alpha == 0 and params.beta >= 0:
        return b.Clip(x, 0, params.beta)
    return activations.clamped_relu(b, x, params.alpha, params.beta)


@layer("gelu")
@within_images
def gelu(b: Builder, params: Params, x: Tensor) -> Tensor:
    return activations.gelu(b, x, enum_name(params, "mode"))


@layer("softmax")
@within_images
def softmax(b: Builder, params: Params, x: Tensor) -> Tensor:
    # Create ML's action classifiers give it [batch, classes], which has no axis -3.
    return activations.softmax(b, x, -3 if x.rank >= 3 else -1)


@layer("softmaxND")
def softmax_nd(b: Builder, params: Params, x: Tensor) -> Tensor:
    return activations.softmax(b, x, params.axis)
