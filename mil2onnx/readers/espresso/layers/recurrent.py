"""LSTMs."""

import math

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.readers.espresso.blobs import FULL_RANK
from mil2onnx.readers.espresso.layer import Layer, translates
from mil2onnx.readers.espresso.weights import store

_LSTM = 1
_GATES = ("inputGate", "forgetGate", "outputGate", "blockInput")
_GATE_ACTIVATIONS = {2: "sigmoid", 3: "sigmoidHard"}
# The compiler writes each of these as 1, whatever the activations are.
_UNUSED_FACTORS = ("alpha", "beta", "max_batch_size", "override_eng")


@translates("rnn_arch")
def lstm(layer: Layer) -> None:
    """Its inputs after the first, and its outputs too, are the states h and c."""
    layer.require_inputs(1, 3)
    layer.choice("arch", _LSTM)
    layer.choice("encoder_bidirectional_mode", 0)
    layer.choice("quantization_mode", 0)
    layer.ignore(*(key for key in layer if key.startswith("quantization_scale_") or "_bidir_" in key))
    for key in layer:
        if key in _UNUSED_FACTORS or ("nonlinearity" in key and key.endswith(("_alpha", "_beta"))):
            layer.choice(key, 1)
    inputs, size = layer.integer("input_size", least=1), layer.integer("hidden_size", least=1)
    gate_activation = _GATE_ACTIVATIONS[layer.choice("internal_nonlinearity_type", *_GATE_ACTIVATIONS)]
    has_bias, clip = layer.flag("bias_vector_flag"), layer.number("cell_clip_threshold")
    if clip <= 0:
        raise Mil2OnnxError(f"cell_clip_threshold {clip:g} is not understood")
    layer.widen(FULL_RANK)
    params = layer.add(
        "uniDirectionalLSTM",
        results=min(len(layer.tops), 3),
        inputVectorSize=inputs,
        outputVectorSize=size,
        activations=[{gate_activation: {}}, {"tanh": {}}, {"tanh": {}}],
        params={
            "sequenceOutput": layer.flag("encoder_output_sequence"),
            "hasBiasVectors": has_bias,
            "forgetBias": layer.flag("lstm_forget_bias"),
            "cellClipThreshold": clip,
        },
    )
    parts = [("W_x", "WeightMatrix", inputs), ("W_h", "RecursionMatrix", size), ("b", "BiasVector", 1)]
    for key, suffix, columns in parts if has_bias else parts[:2]:
        count = len(_GATES) * size * columns
        values = layer.weights.floats(layer.named_blobs, key, count, spread=1 / math.sqrt(inputs + size))
        for gate, own in zip(_GATES, values.reshape(len(_GATES), -1)):
            store(getattr(params.weightParams, gate + suffix), own)
