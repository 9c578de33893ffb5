"""Activations and arithmetic, element by element."""

from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, counted
from mil2onnx.readers.espresso.layer import Layer, translates
from mil2onnx.readers.espresso.weights import store

from .common import NO_EPSILON, fused_activations

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

# By mode: Apple's name for the activation, and the keys that it takes.
_ACTIVATIONS = {
    0: ("ReLU", ()),
    1: ("tanh", ()),
    2: ("leakyReLU", ("alpha",)),
    3: ("sigmoid", ()),
    5: ("scaledTanh", ("alpha", "beta")),
    6: ("linear", ("alpha", "beta")),
    8: ("ELU", ("alpha",)),
    9: ("thresholdedReLU", ("alpha",)),
    10: ("softplus", ()),
    12: ("softsign", ()),
}
_GELUS = {19: "EXACT", 21: "TANH_APPROXIMATION", 22: "SIGMOID_APPROXIMATION"}

# By operation: the type of NeuralNetwork layer.
_OF_MANY = {0: "add", 1: "multiply", 22: "min", 23: "max"}
_OF_TWO = {
    13: "powBroadcastable",
    33: "subtractBroadcastable",
    36: "modBroadcastable",
    100: "equal",
    102: "divideBroadcastable",
    103: "lessThan",
    104: "lessEqual",
    105: "greaterThan",
    106: "greaterEqual",
    107: "notEqual",
    1021: "floorDivBroadcastable",
}
_SELECT = 101
_FUNCTIONS = {
    35: "exp2",
    37: "round",
    38: "sign",
    112: "logicalNot",
    114: "cos",
    115: "sin",
    117: "floor",
    118: "ceil",
    121: "tan",
    122: "cosh",
    123: "sinh",
    124: "tanh",
    125: "acos",
    126: "asin",
    127: "atan",
    128: "acosh",
    129: "asinh",
    130: "atanh",
}
_WITH_ALPHA = {
    0: "add",
    1: "multiply",
    131: "lessThan",
    132: "lessEqual",
    133: "greaterThan",
    134: "greaterEqual",
    135: "notEqual",
    136: "equal",
}
_CLIP = 119
# By operation: the type of Apple's `unary` layer.
_UNARY = {10: "INVERSE", 11: "SQRT", 12: "RSQRT", 24: "ABS", 26: "LOG", 27: "EXP"}
_UNARY_WITH_ALPHA = {13: "POWER", 25: "THRESHOLD"}


@translates("activation")
def activation(layer: Layer) -> None:
    layer.require_inputs(1)
    mode = layer.integer("mode")
    if mode == 2 and (keys := list(layer.named_blobs)):
        _prelu(layer, keys[0])
    elif mode in _ACTIVATIONS:
        name, numbers = _ACTIVATIONS[mode]
        fields: dict[str, Any] = {name: {key: layer.number(key) for key in numbers}}
        layer.add("activation", **fields)
    elif mode in _GELUS:
        layer.add("gelu", mode=_GELUS[mode])
    else:
        _other_activation(layer, mode)


def _prelu(layer: Layer, key: str) -> None:
    layer.widen(3)
    slopes = layer.weights.floats(layer.named_blobs, key, layer.input_shape.k, centre=0.25)
    store(layer.add("activation", PReLU={}).PReLU.alpha, slopes)


def _other_activation(layer: Layer, mode: int) -> None:
    match mode:
        case 7:
            layer.add("activation", sigmoidHard={"alpha": 1})
        case 13:
            layer.add("unary", type="THRESHOLD", alpha=layer.number("alpha"))
        case 14:
            layer.add("fillLike", value=layer.number("alpha"))
        case 16:
            layer.add("activation", ELU={"alpha": _SELU_ALPHA})
            layer.add("multiply", alpha=_SELU_SCALE)
        case 20:
            layer.add("erf")
        case 23:
            layer.add("greaterEqual")
        case 24:
            layer.add("clip", minVal=-np.inf, maxVal=layer.number("alpha"))
        case 25:
            _gated(layer, sigmoid={})
        case 26:
            _gated(layer, sigmoidHard={"alpha": 1 / 6, "beta": 0.5})
        case _:
            raise Mil2OnnxError(f"mode {mode} is not understood")


def _gated(layer: Layer, **gate: Any) -> None:
    """The input times an activation of it."""
    (x,) = layer.values
    layer.add("activation", **gate)
    layer.values.append(x)
    layer.add("multiply")


@translates("elementwise")
def elementwise(layer: Layer) -> None:
    operation, count = layer.integer("operation"), len(layer.bottoms)
    layer.flag("nd_mode")  # Either way, the inputs are aligned at their last axes.
    if count == 1 and operation in _WITH_ALPHA:
        layer.add(_WITH_ALPHA[operation], alpha=layer.number("alpha"))
    elif count == 1 and operation in _UNARY_WITH_ALPHA:
        layer.add("unary", type=_UNARY_WITH_ALPHA[operation], alpha=layer.number("alpha"))
    elif count == 1 and operation == _CLIP:
        layer.add("clip", minVal=layer.number("alpha"), maxVal=layer.number("beta"))
    else:
        _without_constant(layer, operation, count)
        layer.choice("alpha", 1, default=1)
    fused_activations(layer)


def _without_constant(layer: Layer, operation: int, count: int) -> None:
    if count == 1 and operation in _UNARY:
        kind, epsilon = _UNARY[operation], layer.number("eps")
        layer.add("unary", type=kind, epsilon=epsilon or (0 if kind == "LOG" else NO_EPSILON))
    elif count == 1 and operation in _FUNCTIONS:
        layer.add(_FUNCTIONS[operation])
    elif count == 2 and operation in _OF_TWO:
        layer.add(_OF_TWO[operation])
    elif count == 3 and operation == _SELECT:
        layer.add("whereBroadcastable")
    elif count > 1 and operation in _OF_MANY:
        layer.add(_OF_MANY[operation])
    else:
        raise Mil2OnnxError(f"operation {operation} is not understood with {counted(count, 'input')}")


@translates("copy", "cast")
def copy(layer: Layer) -> None:
    layer.add("copy")
