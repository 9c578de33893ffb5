"""Matrix products, embeddings and constants."""

import math

from mil2onnx.readers.espresso.blobs import FULL_RANK
from mil2onnx.readers.espresso.layer import Layer, translates
from mil2onnx.readers.espresso.weights import store

from .common import fill_weights, fused_activations


@translates("inner_product")
def inner_product(layer: Layer) -> None:
    """Works on the last axis up to rank 3. Above that, the result's shape shows whether it takes three."""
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
