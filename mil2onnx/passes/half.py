"""Computes in fp32 the short stretches of an fp16 graph that would overflow or underflow.

A stretch starts at a square that is summed, or at a subnormal epsilon. Each result is cast back and marked,
and the next node reaches past that cast, until a division or a logarithm has brought the values into range.
"""

import numpy as np

from mil2onnx.graph.nodes import F16, F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.passes.matching import squared

_MOVES = (*RESHAPES, "Expand", "Tile", "Transpose")
_SUMS = ("Add", "AveragePool", "ReduceMean", "ReduceSum")
_ARITHMETIC = ("Clip", "Div", "Log", "Max", "Mul", "Pow", "Reciprocal", "ReduceSumSquare", "Sqrt", "Sub")
_SMALLEST_NORMAL = float(np.finfo(np.float16).tiny)


def _is_summed(b: Rewriter, tensor: Tensor, depth: int = 4) -> bool:
    return depth > 0 and any(
        user is not None
        and (user.op in _SUMS or (user.op in (*_MOVES, "Cast") and _is_summed(b, user.output, depth - 1)))
        for user in b.users(tensor)
    )


def _starts_stretch(b: Rewriter, node: Node) -> bool:
    if node.op in ("Add", "Clip", "Max"):
        return any(0 < abs(x.scalar() or 0) < _SMALLEST_NORMAL for x in node.operands)
    return node.op == "ReduceSumSquare" or (squared(node.output) is not None and _is_summed(b, node.output))


@rule(*_MOVES, *_SUMS, *_ARITHMETIC)
def widen_stretch(b: Rewriter, node: Node) -> Tensor | None:
    """Computes in fp32 from a summed square, or a tiny epsilon, until the values are back in range."""
    is_reached = not b.marked.isdisjoint(node.operands)
    if node.output.dtype != F16 or not (is_reached or _starts_stretch(b, node)):
        return None
    others = [x for x in node.operands if x.dtype == F16 and x not in b.marked and not x.is_constant]
    is_last = node.op == "Log" or (is_reached and bool(others))
    (result,) = b.retyped(node, F32)
    return b.cast(result, F16) if is_last else b.narrowed(result, F16)


@rule("Cast")
def join_stretches(b: Rewriter, node: Node) -> Tensor | None:
    """Carries on in fp32 where an op's own lowering has computed in fp32."""
    if node[0] in b.marked and node.output.dtype == F32:
        return b.unnarrowed(node[0], F32)
    if (node[0].dtype, node.output.dtype) == (F32, F16) and node[0].made_by("Reciprocal", "ReduceL2"):
        b.marked.add(node.output)
    return None


@rule("InstanceNormalization")
def widen_instance_norm(b: Rewriter, node: Node) -> list[Tensor] | None:
    """Computes instance norms in fp32, as ONNX does not promise them fp32 statistics."""
    return b.computed_in(node, F32) if node[0].dtype == F16 else None


@rule("InstanceNormalization", "LayerNormalization")
def keep_epsilon(b: Rewriter, node: Node) -> list[Tensor] | None:
    """Computes a norm in fp32 if its epsilon would vanish in fp16, where a provider may hold it."""
    vanishes = 0 < node.attributes["epsilon"] < np.finfo(np.float16).smallest_subnormal.item()
    return b.computed_in(node, F32) if node[0].dtype == F16 and vanishes else None


RULES = (widen_stretch, join_stretches, keep_epsilon)
