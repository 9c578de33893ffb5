"""Computes in fp32 the nodes whose fp16 kernels lose far more than one rounding of the result.

ONNX does not say what type a kernel computes in. Those of Arm processors and of WebGPU use fp16 throughout.
"""

from mil2onnx.graph.nodes import F16, F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule

_PRODUCTS = ("Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "Linear", "MatMul")
_POOLS = ("AveragePool", "GlobalAveragePool")
_REDUCTIONS = ("LogSoftmax", "ReduceL1", "ReduceMean", "ReduceProd", "ReduceSum", "Softmax")
_CURVES = ("Atanh", "Elu", "Erf", "Gelu", "Sigmoid", "Sinh", "Tanh")


def is_half(node: Node) -> bool:
    return node.output.dtype == F16


def widened(b: Rewriter, node: Node) -> Tensor:
    """`node` in fp32. The next node that is widened reads its result unrounded."""
    (result,) = b.retyped(node, F32)
    return b.narrowed(result, F16)


@rule(*_PRODUCTS, concerns=is_half)
def widen_products(b: Rewriter, node: Node) -> Tensor:
    """Computes matrix products and convolutions in fp32, as a kernel may add their terms up in fp16."""
    return widened(b, node)


@rule(*_POOLS, *_REDUCTIONS, concerns=is_half)
def widen_reductions(b: Rewriter, node: Node) -> Tensor:
    """Computes reductions, average pools and softmax in fp32, as an fp16 total stops growing or overflows."""
    return widened(b, node)


@rule(*_CURVES, concerns=is_half)
def widen_curves(b: Rewriter, node: Node) -> Tensor:
    """Computes erf, GELU, tanh and the like in fp32, as their fp16 kernels lose small results."""
    return widened(b, node)


RULES = (widen_products, widen_reductions, widen_curves)
