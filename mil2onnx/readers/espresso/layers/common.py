"""Keys that several families of layers share."""

import math
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.readers.espresso.layer import Layer
from mil2onnx.readers.espresso.weights import store, store_palettized, store_quantized

NO_EPSILON = float(np.finfo(np.float32).tiny)  # To a NeuralNetwork layer, 0 would mean its default.
_LARGEST_CODE = 255


def borders(layer: Layer, prefix: str = "pad_") -> dict[str, Any]:
    """Apple's BorderAmounts, from the keys for the top, bottom, left and right."""
    edges = [
        {"startEdgeSize": layer.integer(prefix + start), "endEdgeSize": layer.integer(prefix + end)}
        for start, end in ("tb", "lr")
    ]
    return {"borderAmounts": edges}


def unambiguous_axis(layer: Layer) -> int:
    """The key `axis`, where its value leaves no doubt.

    Some layers number axes from the first and some from the last, and for these no file shows which.
    """
    axis, written = layer.axis("axis"), layer.take("axis", 0)
    if written >= 0 and axis != -1 - written:
        raise Mil2OnnxError(f"axis {written} is not understood, as it could count from either end")
    return axis


def fused_activations(layer: Layer, prefix: str = "fused_") -> None:
    if layer.flag(f"{prefix}relu"):
        layer.add("activation", ReLU={})
    elif layer.flag(f"{prefix}tanh"):  # With both, this key stays unread and is refused.
        layer.add("activation", tanh={})


def fill_weights(
    layer: Layer, params: Any, outputs: int, per_output: int, may_be_scaled: bool = True
) -> None:
    """Gives a convolution or a product its weights and its bias.

    `may_be_scaled` is false for layers where no file shows which axis has the scales of 8-bit weights.
    """
    weights, named, count = layer.weights, layer.named_blobs, outputs * per_output
    spread = 1 / math.sqrt(per_output)  # With this, stand-ins keep the scale of the input.
    reach = spread * math.sqrt(3)
    if "lut_to_float32" in named:
        layer.choice("quantization_mode", 0, 1)
        table = weights.floats(named, "lut_to_float32", _LARGEST_CODE + 1, 0, spread)
        store_palettized(params.weights, weights.codes(named, "W_U8", count), table)
    elif may_be_scaled and "W_U8" in named:
        layer.choice("quantization_mode", 0, 1)
        scales = weights.floats(named, "per_ch_qscale", outputs, 2 * reach / _LARGEST_CODE, 0)
        biases = weights.floats(named, "per_ch_qbias", outputs, -reach, 0)
        store_quantized(params.weights, weights.codes(named, "W_U8", count), scales, biases)
    elif may_be_scaled and "quantization_lut_weights_blob" in layer:
        codes = weights.codes(layer, "quantization_lut_weights_blob", count)
        low, high = weights.floats(layer, "quantization_ranges_blob", 2 * outputs, 0, spread).reshape(2, -1)
        with np.errstate(all="ignore"):
            store_quantized(params.weights, codes, (high - low) / _LARGEST_CODE, low)
    else:
        named.require_all_read()  # First, so that the error names an unknown form of weights.
        store(params.weights, weights.floats(layer, "blob_weights", count, 0, spread))
    params.hasBias = layer.flag("has_biases")
    if params.hasBias:
        store(params.bias, weights.floats(layer, "blob_biases", outputs))
