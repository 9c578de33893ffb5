"""Matrix products and embeddings."""

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import Tensor

from ..builder import Builder
from ..gather import gather
from ..linear import linear, matmul
from .fields import Params
from .images import require_rank, within_images
from .integers import as_integers
from .registry import layer
from .weights import bias_if_any, weight

_LIMITS = (
    "With `int8DynamicQuantize`, the input is not rounded to 8 bits. Apple's tests hold Core ML to within "
    "40 dB of this product."
)


def _dense(b: Builder, params: Params, x: Tensor, inputs: int, outputs: int) -> Tensor:
    return linear(b, x, weight(b, params, "weights", [outputs, inputs]), bias_if_any(b, params, outputs))


@layer("innerProduct", limits=_LIMITS)
def inner_product(b: Builder, params: Params, x: Tensor) -> Tensor:
    if x.rank <= 3:
        return _dense(b, params, x, params.inputChannels, params.outputChannels)
    rows = b.reshape(x, [dims.product(x.shape[:-3]), dims.product(x.shape[-3:])])
    result = _dense(b, params, rows, params.inputChannels, params.outputChannels)
    return b.reshape(result, [*x.shape[:-3], params.outputChannels, 1, 1])


@layer("batchedMatmul", limits=_LIMITS)
def batched_matmul(b: Builder, params: Params, x: Tensor, y: Tensor | None = None) -> Tensor:
    if y is None:
        return _dense(b, params, x, params.weightMatrixFirstDimension, params.weightMatrixSecondDimension)
    transposes = params.transposeA and x.rank > 1, params.transposeB and y.rank > 1
    x = x if x.rank > 1 else b.Unsqueeze(x, [0])
    y = y if y.rank > 1 else b.Unsqueeze(y, [1])
    return matmul(b, x, y, *transposes)


@layer("dot")
@within_images
def dot(b: Builder, params: Params, x: Tensor, y: Tensor) -> Tensor:
    require_rank(x, 3)

    def summed(left: Tensor, right: Tensor) -> Tensor:
        return b.ReduceSum(b.Mul(left, right), [-3], keepdims=1)

    for size in (*x.shape[-2:], *y.shape[-2:]):
        dims.same(size, 1, "the height and width of a vector and 1")
    if not params.cosineSimilarity:
        return summed(x, y)
    return b.Div(summed(x, y), b.Mul(b.Sqrt(summed(x, x)), b.Sqrt(summed(y, y))))


def _looked_up(b: Builder, params: Params, tokens: Tensor, vocabulary: int, size: int) -> Tensor:
    """The tokens' embeddings. Each token is a column of the weights."""
    table = b.transpose(weight(b, params, "weights", [size, vocabulary]), [1, 0])
    vectors, bias = gather(b, table, as_integers(b, tokens)), bias_if_any(b, params, size)
    return b.Add(vectors, bias) if bias else vectors


@layer("embedding")
def embedding(b: Builder, params: Params, x: Tensor) -> Tensor:
    require_rank(x, 4, 5)
    vectors = _looked_up(b, params, b.Squeeze(x, [-3, -2, -1]), params.inputDim, params.outputChannels)
    return b.Unsqueeze(vectors, [-2, -1])


@layer("embeddingND")
def embedding_nd(b: Builder, params: Params, x: Tensor) -> Tensor:
    return _looked_up(b, params, b.Squeeze(x, [-1]), params.vocabSize, params.embeddingSize)
