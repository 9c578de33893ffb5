"""What the reader of a NeuralNetwork and the lowerings of its layers agree on."""

from typing import Any

import numpy as np

from mil2onnx.mil.types import Array

# The kinds of the ops that stand for a network. A layer's is this prefix, then Apple's name for its type.
LAYER_PREFIX = "layer."
BRANCH = "layer.branch"
LOOP = "layer.loop"
INPUT = "network.input"
PREPROCESS = "network.preprocess"
OUTPUT = "network.output"
CLASSIFY = "network.classify"


def float_values(message: Any, field: str) -> Array:
    """A repeated float field of a protobuf message."""
    values = getattr(message, field)
    if message.DESCRIPTOR.fields_by_name[field].number != 1 or not values:
        return np.array(values, np.float32)
    # Going through Python's floats takes seconds for a large layer. The first field is written first,
    # as a byte for its tag, its length in 7 bits to a byte, and then the floats as they are.
    header = 1 + -(-(4 * len(values)).bit_length() // 7)
    return np.frombuffer(message.SerializeToString(), "<f4", len(values), header).copy()
