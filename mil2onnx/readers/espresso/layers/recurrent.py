"""LSTMs.

The evidence is a real sentiment model, on 2,000 of the IMDB reviews that it was trained on. It gets right:

- 92% under this reading, and also with the input and output gates swapped;
- 35% to 65% with the block input in another place;
- 79% with a plain sigmoid for `internal_nonlinearity_type` 3;
- 50% with 1 added for `lstm_forget_bias`.

The order of MIL's `lstm` settles the input and output gates, and so does training: when the network is
trained again in PyTorch, the input gate's weights spread least, as the first gate's do in the file. Type 2 is
the plain sigmoid because a network from PyTorch has it, and PyTorch has no other.

The mode numbers or the layout of weights are unknown for other recurrent layers.
"""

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
    """An LSTM, whose inputs and outputs after the first are the states h and c."""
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
