"""A function for each type of Espresso layer, which adds the NeuralNetwork layers that it stands for."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.mil.types import Array
from mil2onnx.readers.espresso.records import Record, WeightBlobs


class BlobShape(NamedTuple):
    seq: int
    n: int
    k: int
    h: int
    w: int


class Layer(Record):
    """An Espresso layer, while it is translated."""

    def __init__(
        self, value: Any, network: Any, weights: WeightBlobs, shapes: Mapping[str, BlobShape]
    ) -> None:
        super().__init__(value, "it")
        self.type, self.name, self.top = self.text("type"), self.text("name"), self.text("top")
        self.bottoms = self.text("bottom").split(",") if self.text("bottom") else []
        self._network, self._weights, self._shapes = network, weights, shapes
        self._sources = self.bottoms
        self.ignore("debug_info", "hint_fallback_from_metal")

    def add(self, kind: str, **fields: Any) -> Any:
        """Appends a NeuralNetwork layer, and gives its parameters. A second takes the first's result."""
        layer = self._network.layers.add(
            name=self.name, input=self._sources, output=[self.top], **{kind: fields}
        )
        self._sources = [self.top]
        return getattr(layer, kind)

    def values(self, key: str, count: int) -> Array:
        return self._weights.read(self, key, count)

    def translate(self) -> None:
        if self.type not in _TRANSLATIONS:
            raise Mil2OnnxError("this type of layer is not understood")
        for blob in (*self.bottoms, self.top):
            if blob not in self._shapes:
                raise Mil2OnnxError(f"the .shape file has no blob '{printable(blob)}'")
        _TRANSLATIONS[self.type](self)
        attributes = Record(self.take("attributes", {}), "attributes")
        attributes.ignore("is_output")
        attributes.require_all_read()
        self.require_all_read()


def _store(target: Any, values: Array) -> None:
    """Fills a WeightParams message."""
    if values.dtype == np.float16:
        target.float16Value = values.tobytes()
    else:  # On the wire, packed floats in field 1 are the same as bytes there. Python's floats are slow.
        target.MergeFromString(BytesValue(value=values.astype("<f4").tobytes()).SerializeToString())


def _weights_and_bias(layer: Layer, params: Any, outputs: int, per_output: int) -> None:
    _store(params.weights, layer.values("blob_weights", outputs * per_output))
    params.hasBias = layer.flag("has_biases")
    if params.hasBias:
        _store(params.bias, layer.values("blob_biases", outputs))


def _fused_relu(layer: Layer, key: str = "fused_relu") -> None:
    if layer.flag(key):
        layer.add("activation", ReLU={})


def _strides(layer: Layer) -> list[int]:
    return [layer.integer(key, default=1, least=1) for key in ("stride_y", "stride_x")]


def _borders(layer: Layer) -> list[dict[str, int]]:
    sides = ("pad_t", "pad_b"), ("pad_l", "pad_r")
    return [
        {"startEdgeSize": layer.integer(start), "endEdgeSize": layer.integer(end)} for start, end in sides
    ]


def _padding(layer: Layer) -> dict[str, Any]:
    mode = layer.choice("pad_mode", 0, 1, 2, 4)
    if mode in (0, 2):
        return {"valid": {"paddingAmounts": {"borderAmounts": _borders(layer)}}}
    return {"same": {"asymmetryMode": "BOTTOM_RIGHT_HEAVY" if mode == 1 else "TOP_LEFT_HEAVY"}}


def _convolution(layer: Layer) -> None:
    inputs, outputs, *kernel = (layer.integer(key, least=1) for key in ("K", "C", "Ny", "Nx"))
    groups = layer.integer("n_groups", default=1, least=1)
    layer.choice("n_parallel", 1, default=1)
    params = layer.add(
        "convolution",
        outputChannels=outputs,
        kernelChannels=inputs // groups,
        nGroups=groups,
        kernelSize=kernel,
        stride=_strides(layer),
        **_padding(layer),
    )
    _weights_and_bias(layer, params, outputs, inputs // groups * math.prod(kernel))
    _fused_relu(layer)


def _inner_product(layer: Layer) -> None:
    inputs, outputs = layer.integer("nB", least=1), layer.integer("nC", least=1)
    _weights_and_bias(
        layer, layer.add("innerProduct", inputChannels=inputs, outputChannels=outputs), outputs, inputs
    )
    _fused_relu(layer, "has_relu")


def _pool(layer: Layer) -> None:
    kind = "MAX" if layer.flag("avg_or_max") else "AVERAGE"
    rounds_up = layer.choice("top_shape_style", 0, 2) == 2
    if layer.flag("is_global"):
        layer.ignore("size_y", "size_x", "stride_y", "stride_x", "pad_mode", "average_count_exclude_padding")
        layer.add("pooling", type=kind, globalPooling=True, valid={})
        return
    kernel = [layer.integer(key, least=1) for key in ("size_y", "size_x")]
    padding = _padding(layer)
    top, bottom, left, right = (layer.integer(key) for key in ("pad_t", "pad_b", "pad_l", "pad_r"))
    if "same" in padding and (rounds_up or top or bottom or left or right):
        raise Mil2OnnxError("a pad_mode of 1 or 4 is not understood with top_shape_style or pad amounts")
    if rounds_up:
        if (top, left) != (bottom, right):
            raise Mil2OnnxError("top_shape_style 2 is not understood with uneven padding")
        padding = {"includeLastPixel": {"paddingAmounts": [top, left]}}
    if kind == "MAX" or ("valid" in padding and not (top or bottom or left or right)):
        layer.ignore("average_count_exclude_padding")  # It can make no difference.
    layer.add("pooling", type=kind, kernelSize=kernel, stride=_strides(layer), **padding)


def _activation(layer: Layer) -> None:
    mode = layer.choice("mode", 0, 3, 6, 7)
    if mode == 6:
        layer.add("activation", linear={"alpha": layer.number("alpha"), "beta": layer.number("beta")})
    elif mode == 7:
        layer.add("activation", sigmoidHard={"alpha": 1})
    else:
        layer.add("activation", **{"ReLU" if mode == 0 else "sigmoid": {}})


def _elementwise(layer: Layer) -> None:
    operation = layer.choice("operation", 0, 1, 10, 25, 27)
    is_unary = len(layer.bottoms) == 1
    if operation == 25:
        layer.add("unary", type="THRESHOLD", alpha=layer.number("alpha"))
    elif operation in (0, 1) and is_unary:
        layer.add("add" if operation == 0 else "multiply", alpha=layer.number("alpha"))
    else:
        layer.choice("alpha", 1, default=1)
        if operation == 10:  # An epsilon of 0 would mean the default, 1e-6.
            layer.add("unary", type="INVERSE", epsilon=float(np.finfo(np.float32).tiny))
        elif operation == 27:
            layer.add("unary", type="EXP")
        else:
            layer.add("add" if operation == 0 else "multiply")
    _fused_relu(layer)


def _softmax(layer: Layer) -> None:
    layer.choice("C", 2)  # The axis k, and not a size.
    layer.add("softmax")


def _general_padding(layer: Layer) -> None:
    amounts = {"borderAmounts": _borders(layer)}
    layer.add("padding", constant={"value": layer.number("pad_value")}, paddingAmounts=amounts)


def _transpose(layer: Layer) -> None:
    """Espresso counts axes from the last."""
    axes = [
        4 - layer.choice(f"axis_{name}", *range(5), default=4 - axis)
        for axis, name in enumerate(BlobShape._fields)
    ]
    layer.add("transpose", axes=axes)


def _reshape(layer: Layer) -> None:
    layer.choice("mode", 0)
    sequence, *sizes = (layer.integer(f"dst_{name}", least=-1) for name in ("seq", "k", "h", "w"))
    layer.add("reshape", targetShape=[sequence, *sizes] if sequence else sizes)


def _flatten(layer: Layer) -> None:
    layer.add("flatten", mode="CHANNEL_LAST" if layer.flag("mode") else "CHANNEL_FIRST")


def _concat(layer: Layer) -> None:
    layer.add("concat")


def _sequence_concat(layer: Layer) -> None:
    layer.choice("simple_concat", 1)
    layer.add("concat", sequenceConcat=True)


def _reduce(layer: Layer) -> None:
    layer.choice("mode", 0)
    layer.choice("axis_mode", 4)
    layer.choice("use_version", 1, default=1)
    layer.add("reduce", mode="SUM", axis="C")


def _slice(layer: Layer) -> None:
    layer.choice("axis", 2)
    layer.add("slice", startIndex=layer.integer("start"), endIndex=layer.integer("end", least=1), stride=1)


def _load_constant(layer: Layer) -> None:
    layer.choice("n", 1, default=1)
    channels, height, width = shape = [layer.integer(key, least=1) for key in "khw"]
    if channels > 1 and height * width > 1:
        raise Mil2OnnxError("the order of the values is not understood where it has both channels and pixels")
    _store(layer.add("loadConstant", shape=shape).data, layer.values("constant_blob", math.prod(shape)))


def _batchnorm(layer: Layer) -> None:
    channels = layer.integer("C", least=1)
    values = layer.values("blob_batchnorm_params", 4 * channels)
    params = layer.add("scale", shapeScale=[channels], hasBias=True, shapeBias=[channels])
    with np.errstate(all="ignore"):
        gamma, beta, mean, deviation = values.astype(float).reshape(channels, 4).T
        _store(params.scale, gamma / deviation)
        _store(params.bias, beta - mean * gamma / deviation)


_TRANSLATIONS: dict[str, Callable[[Layer], None]] = {
    "activation": _activation,
    "batchnorm": _batchnorm,
    "concat": _concat,
    "convolution": _convolution,
    "elementwise": _elementwise,
    "flatten": _flatten,
    "general_padding": _general_padding,
    "inner_product": _inner_product,
    "load_constant": _load_constant,
    "pool": _pool,
    "reduce": _reduce,
    "reshape": _reshape,
    "sequence_concat": _sequence_concat,
    "slice": _slice,
    "softmax": _softmax,
    "transpose": _transpose,
}
