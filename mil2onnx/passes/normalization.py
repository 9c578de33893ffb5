"""Finds normalisations that are written out, and folds scales and shifts into them."""

import math

from mil2onnx.graph.inference import reduced_axes
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.cache_writes import fixed_ranges, known_ranges
from mil2onnx.passes.matching import (
    either_way,
    is_along,
    squared,
    uncast,
    uniform_value,
    unscaled,
    with_scalar,
)


def _averaged(x: Tensor) -> Tensor | None:
    """What `x` is the mean of, over the last axis, which it keeps."""
    total, factor = unscaled(uncast(x))
    node = total.made_by("ReduceMean", "ReduceSum")
    if node is None or reduced_axes(node) != [node[0].rank - 1] or total.rank != node[0].rank:
        return None
    count = node[0].shape[-1] if node.op == "ReduceSum" else 1
    return (
        uncast(node[0]) if isinstance(count, int) and math.isclose(factor * count, 1, rel_tol=1e-7) else None
    )


def _under_root(divisor: Tensor, op: str) -> Tensor | None:
    """`y`, if applying `op` with this operand divides by the root of `y`."""
    divisor = uncast(divisor)
    if power := with_scalar(divisor, "Pow"):
        return power[0] if power[1] == (0.5 if op == "Div" else -0.5) else None
    if op == "Mul":
        inverse = divisor.made_by("Reciprocal")
        return _under_root(inverse[0], "Div") if inverse else None
    root = divisor.made_by("Sqrt")
    return root[0] if root else None


@rule("Mul", "Div")
def written_out_norm(b: Rewriter, node: Node) -> Tensor | None:
    """Recognises x / sqrt(mean(x * x) + epsilon): a layer norm if x was centred, else an RMS norm."""
    for x, divisor in either_way(node):
        variance, epsilon = _under_root(divisor, node.op), 0.0
        while variance and (found := with_scalar(uncast(variance), "Add")):
            variance, epsilon = found[0], epsilon + found[1]
        squares = _averaged(variance) if variance else None
        root = squared(squares) if squares else None
        if root is None or uncast(root) is not uncast(x) or not isinstance(x.shape[-1], int) or epsilon < 0:
            continue
        ones, centring = b.full(x.shape[-1:], 1, x.dtype), x.made_by("Sub")
        if centring and _averaged(centring[1]) is uncast(centring[0]):
            return b.LayerNormalization(centring[0], ones, axis=-1, epsilon=epsilon)
        return b.RMSNorm(x, ones, epsilon=epsilon)
    return None


@rule("Slice")
def mirrored_rms_norm(b: Rewriter, node: Node) -> Tensor | None:
    """Recognises the first half of layer_norm(concat(x, -x)), which is the Neural Engine's RMS norm."""
    norm = b.private(node[0], "LayerNormalization")
    mirrored = norm[0].made_by("Concat") if norm else None
    if norm is None or mirrored is None or len(mirrored.inputs) != 2 or len(norm.outputs) > 1:
        return None
    x, last, width = mirrored[0], node[0].rank - 1, mirrored[0].shape[-1]
    if not isinstance(width, int) or with_scalar(mirrored[1], "Mul") != (x, -1):
        return None
    if not {norm.attributes["axis"], mirrored.attributes["axis"]} <= {-1, last}:
        return None
    ranges = known_ranges(node) or {}
    if len(ranges) > 1 or fixed_ranges(node[0], ranges) != {last: range(width)}:
        return None
    if norm[1].shape != (2 * width,) or (norm.optional(2) and uniform_value(norm[2]) != 0):
        return None
    return b.RMSNorm(x, b.slice(norm[1], 0, 0, width), epsilon=norm.attributes["epsilon"])


def _folded(b: Rewriter, node: Node, ops: tuple[str, ...], axis: int, constant_only: bool) -> Tensor | None:
    """Folds a scale or a shift into the norm before it, if that has none of its own."""
    for x, given in either_way(node):
        norm = b.private(x, *ops)
        if norm is None or norm.attributes.get("axis", -1) != -1 or not is_along(given, x, axis):
            continue
        if len(norm.outputs) > 1:
            continue
        shift = norm.optional(2)
        is_shifted = shift is not None and uniform_value(shift) != 0
        if constant_only and not given.is_constant:
            continue
        vector = b.reshape(given, [x.shape[axis]])
        if node.op == "Mul" and uniform_value(norm[1]) == 1:
            if shift and is_shifted:  # Apple's ane_transformers shifts first, and then scales.
                if not (constant_only and shift.is_constant and x.dtype == F32):
                    continue
                shift = b.Mul(shift, vector)
            return b.emit(norm.op, [norm[0], vector, shift], norm.attributes)[0]
        if node.op == "Add" and norm.op != "RMSNorm" and not is_shifted:
            return b.emit(norm.op, [norm[0], norm[1], vector], norm.attributes)[0]
    return None


@rule("Mul", "Add")
def norm_weights(b: Rewriter, node: Node) -> Tensor | None:
    """Folds a constant scale or shift into the layer or RMS norm before it."""
    return _folded(b, node, ("LayerNormalization", "RMSNorm"), -1, constant_only=True)


@rule("Mul", "Add")
def adaptive_instance_norm(b: Rewriter, node: Node) -> Tensor | None:
    """Folds AdaIN's run-time scale and shift into its instance norm."""
    return _folded(b, node, ("InstanceNormalization",), 1, constant_only=False)
