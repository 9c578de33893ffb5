"""Whether weights are expanded at conversion, or as late as they can be."""

import numpy as np

from mil2onnx.graph import folding
from mil2onnx.graph.emitter import FOLDED_ELEMENTS
from mil2onnx.graph.nodes import F16, F32, ElementType, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule

# These only move and choose values.
_KEEP_VALUES = (*folding.MOVES, "Cast", "Compress", "GatherElements", "Where")


def _is_last_step(b: Rewriter, weight: Tensor) -> bool:
    """Whether we can compute this constant, and something reads it that we cannot compute."""
    if not (weight.is_constant and folding.steps_to(weight)):
        return False
    return any(user is None or not folding.steps_to(user.output) for user in b.users(weight))


def _stored(b: Rewriter, weight: Tensor, dtype: ElementType) -> Tensor:
    """A weight that is stored dense. It is expanded as it is written, so only one is in memory."""
    return b.stored(dtype, weight.shape, lambda: folding.value_of(weight).astype(dtype, copy=False))


def _is_half_in_source(weight: Tensor) -> bool:
    """Whether the source has fp16 for these values, so that storing them so loses nothing of it."""
    halves: set[Tensor] = set()
    for node in folding.steps_to(weight) or ():
        values = [x for x in node.operands if x.is_float or node.op == "Cast"]
        only_moves_halves = node.op in _KEEP_VALUES and all(x in halves or _fits_half(x) for x in values)
        if only_moves_halves or node.attributes.get("declared_half"):
            halves.add(node.output)
    return weight in halves


def _fits_half(tensor: Tensor) -> bool:
    if tensor.dtype == F16 or tensor.dtype.itemsize == 1:
        return True
    # Small constants were widened as they were read.
    if not (tensor.load and tensor.is_float and tensor.has_at_most(FOLDED_ELEMENTS)):
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(tensor.load(), tensor.load().astype(F16), equal_nan=True)


@rule(*folding.OPS)
def store_dense(b: Rewriter, node: Node) -> Tensor | None:
    """Stores weights dense, in the type that they are computed in."""
    return _stored(b, node.output, node.output.dtype) if _is_last_step(b, node.output) else None


@rule(*folding.OPS)
def store_dense_in_source_type(b: Rewriter, node: Node) -> Tensor | None:
    """Stores weights dense, in the source's float type, where expanding them at load would cost too much."""
    weight = node.output
    if not _is_last_step(b, weight):
        return None
    is_half = weight.dtype == F32 and _is_half_in_source(weight)
    return b.cast(_stored(b, weight, F16 if is_half else weight.dtype), weight.dtype)


@rule("Gather")
def gather_before_widening(b: Rewriter, node: Node) -> Tensor | None:
    """Look rows up in an fp16 table before widening them, so that the table never doubles in memory.

    Not for expanded weights: ONNX Runtime's quantiser gives an fp16 table a scale that opset 18 forbids.
    """
    widening = node[0].made_by("Cast")
    if widening and widening[0].load and (widening[0].dtype, node[0].dtype) == (F16, F32):
        return b.cast(b.Gather(widening[0], node[1], **node.attributes), F32)
    return None
