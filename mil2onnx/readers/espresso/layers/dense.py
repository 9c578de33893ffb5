"""Matrix products, embeddings and constants.

Evidence:
- `inner_product`: pairs for the last axis at ranks 1 to 3, and for ReLU. The probe for tanh. Shapes for the
  last axis or the last three at higher ranks.
- An embedding (`is_lookup`) has a column for each token. With a row for each, the real model of
  `recurrent.py` gets only 47% of 200 reviews right.
- `batch_matmul`: the probe. RLX's reader of Apple's translation models has `transpose_y`.
- `load_constant` is channel first, as a real SSD's anchors are then its grid. The port agrees.
"""

import math

from mil2onnx.readers.espresso.blobs import FULL_RANK
from mil2onnx.readers.espresso.layer import Layer, translates
from mil2onnx.readers.espresso.weights import store

from .common import fill_weights, fused_activations


@translates("inner_product")
def inner_product(layer: Layer) -> None:
    """A linear layer or embedding on the last axis or, above rank 3, on three if its result shows so."""
    layer.require_inputs(1)
    inputs, outputs = layer.integer("nB", least=1), layer.integer("nC", least=1)
    takes_last_axis = layer.axis_count <= 3 or layer.output_shape[2:] != (outputs, 1, 1)
    if not takes_last_axis:
        layer.widen(4)
    is_embedding = layer.flag("is_lookup")
    if is_embedding and takes_last_axis:
        params = layer.add("embeddingND", vocabSize=inputs, embeddingSize=outputs)
    elif is_embedding:
        params = layer.add("embedding", inputDim=inputs, outputChannels=outputs)
    elif takes_last_axis and layer.rank > 3:
        params = layer.add(
            "batchedMatmul", weightMatrixFirstDimension=inputs, weightMatrixSecondDimension=outputs
        )
    else:
        params = layer.add("innerProduct", inputChannels=inputs, outputChannels=outputs)
    fill_weights(layer, params, outputs, inputs, may_be_scaled=not is_embedding)
    fused_activations(layer, "has_")


@translates("batch_matmul")
def batch_matmul(layer: Layer) -> None:
    layer.require_inputs(2)
    layer.add(
        "batchedMatmul",
        rank=max(layer.rank, 2),
        transposeA=layer.flag("transpose_x"),
        transposeB=layer.flag("transpose_y"),
    )


@translates("load_constant")
def load_constant(layer: Layer) -> None:
    layer.require_inputs(0)
    shape = [1, *(layer.integer(axis, default=1, least=1) for axis in "nkhw")]
    rank = layer.choice("nd_rank", *range(FULL_RANK + 1)) or layer.blobs.constant_rank
    # Ones stand in, as a constant may be a divisor, an exponent or an index.
    values = layer.weights.floats(layer, "constant_blob", math.prod(shape), centre=1, spread=0)
    store(layer.add("loadConstantND", rank=rank, shape=shape[-rank:]).data, values)
