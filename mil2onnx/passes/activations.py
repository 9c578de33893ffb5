"""Activations that a model spells out in several ops, in the forms that runtimes fuse into a convolution."""

import math

import numpy as np

from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.matching import clip_bounds, either_way, uniform_value, unscaled, with_scalar

_SLOPE, _MIDDLE, _FOOT = 1 / 6, 0.5, -3  # The slope of hardswish's gate, its value at 0, and where it is 0.
_SLOPES = (float(np.float32(_SLOPE)), float(np.float16(_SLOPE)))
_MOST_STEPS = 4  # From an activation to the layers that read it.
_KEEP_SCALE = ("AveragePool", "Mul", "ReduceMean", "Reshape", "Squeeze")


@rule("Neg")
def written_out_relu6(b: Rewriter, node: Node) -> Tensor | None:
    """Computes ReLU, negate, threshold, negate as one Clip, which runtimes fuse into a convolution."""
    threshold = with_scalar(node[0], "Max")
    if threshold is None or not (node[0].is_float and threshold[1] < 0):
        return None
    negation = threshold[0].made_by("Neg")
    relu = negation[0].made_by("Relu") if negation else None
    return b.Clip(relu[0], 0, -threshold[1]) if relu else None


def _is_one(factor: float) -> bool:
    return math.isclose(factor, 1, rel_tol=1e-7)


def _clamp(node: Node) -> tuple[Tensor, float, float] | None:
    """The operand and the bounds, if the node keeps a tensor between two numbers."""
    if bounds := clip_bounds(node):
        return node[0], *bounds
    if node.op == "Relu" or (node.op == "LeakyRelu" and node.attributes["alpha"] == 0):
        return node[0], 0, math.inf
    if node.op not in ("Max", "Min") or len(node.inputs) != 2:
        return None
    for x, bound in (node.operands, node.operands[::-1]):
        if (number := bound.scalar()) is not None and x.shape == node.output.shape:
            return (x, number, math.inf) if node.op == "Max" else (x, -math.inf, number)
    return None


@rule("Max", "Min")
def written_out_clip(b: Rewriter, node: Node) -> Tensor | None:
    """Computes a convolution's lower and upper bounds as one Clip or ReLU."""
    if not node.output.is_float or (outer := _clamp(node)) is None:
        return None
    x, low, high = outer
    if x.node and len(b.users(x)) == 1 and (inner := _clamp(x.node)):
        x, low, high = inner[0], max(low, inner[1]), min(high, inner[2])
    if not x.made_by("Conv") or not low < high:
        return None
    if (low, high) == (0, math.inf):
        return b.Relu(x)
    return b.Clip(x, low, high) if math.isfinite(high - low) else None


@rule("PRelu")
def uniform_prelu(b: Rewriter, node: Node) -> Tensor | None:
    """Computes a PReLU with one slope for all channels as a leaky ReLU."""
    slope = uniform_value(node[1]) if node[0].is_float else None
    return None if slope is None else b.LeakyRelu(node[0], alpha=slope)


def _hard_sigmoid(b: Rewriter, gate: Tensor) -> tuple[Tensor, float] | None:
    """A HardSigmoid and a factor whose product is `gate`, as for relu6(x + 3)."""
    if gate.made_by("HardSigmoid"):
        return gate, 1.0
    clip = b.private(gate, "Clip")
    bounds = _clamp(clip) if clip else None
    shifted = with_scalar(bounds[0], "Add") if bounds else None
    if bounds is None or shifted is None or (*bounds[1:], shifted[1]) != (0, 6, -_FOOT):
        return None
    return b.HardSigmoid(shifted[0], alpha=_SLOPE, beta=_MIDDLE), 6.0


def _before_threshold(x: Tensor, gate: Node) -> Tensor:
    """`x` without the threshold that coremltools puts before hardswish, as the gate is 0 below it anyway.

    With its slope in fp16 the gate reaches 0 at -3.0007, and fp16 has no number between that and -3.
    """
    choice = x.made_by("Where")
    test = choice[0].made_by("Less") if choice else None
    if choice is None or test is None or test[0] is not choice[2] or test[0].shape != x.shape:
        return x
    is_hardswish = gate.attributes["alpha"] in _SLOPES and gate.attributes["beta"] == _MIDDLE
    return test[0] if is_hardswish and (test[1].scalar(), choice[1].scalar()) == (_FOOT, 0) else x


@rule("Div", "Mul")
def written_out_hardswish(b: Rewriter, node: Node) -> Tensor | None:
    """Recognises hardswish and its gate, as coremltools writes them or as x * relu6(x + 3) / 6."""
    if not node.output.is_float:
        return None

    def scaled(x: Tensor, factor: float) -> Tensor:
        return x if _is_one(factor) else b.Mul(x, factor)

    product, factor = unscaled(node.output)
    if product is not node.output:
        if found := _hard_sigmoid(b, product):
            return scaled(found[0], factor * found[1]) if found[0] is not product else None
        product, more = unscaled(product)
        return scaled(product, factor * more) if more != 1 and _gate_of(product) else None
    for x, other in either_way(node) if node.op == "Mul" else ():
        gate, factor = unscaled(other)
        if (found := _hard_sigmoid(b, gate)) and (sigmoid := found[0].node) and sigmoid[0] is x:
            source = _before_threshold(x, sigmoid)
            if source is not x or found[0] is not other:
                swish = b.Mul(source, b.HardSigmoid(source, **sigmoid.attributes))
                return scaled(swish, factor * found[1])
    return None


def _gate_of(product: Tensor) -> Node | None:
    """The HardSigmoid in `x * HardSigmoid(x)`."""
    node = product.made_by("Mul")
    pairs = either_way(node) if node else ()
    return next((gate for x, y in pairs if (gate := y.made_by("HardSigmoid")) and gate[0] is x), None)


def _has_weights(node: Node) -> bool:
    return node.op in ("Conv", "Linear") and all(x.is_constant for x in node.operands[1:])


def _only_layers_read(b: Rewriter, x: Tensor, steps: int) -> bool:
    """Whether a factor of `x` could go into the weights of the layers after it."""
    return steps > 0 and all(
        user is not None
        and (_has_weights(user) or (user.op in _KEEP_SCALE and _only_layers_read(b, user.output, steps - 1)))
        for user in b.users(x)
    )


@rule("Conv", "Linear", *_KEEP_SCALE)
def fused_hardswish(b: Rewriter, node: Node) -> Tensor | None:
    """Moves the error of a hardswish's 1/6 in fp16 into the weights around it, so that it is fused.

    ONNX Runtime fuses only a slope of 1/6, and x * gate(k * x) is hardswish(k * x) / k. The tensors that
    still have such a factor to hand on are marked.
    """

    def pending(x: Tensor, factor: float) -> Tensor:
        b.marked.add(result := b.Mul(x, factor))
        return result

    if node.output.dtype != F32:
        return None
    if not b.marked.isdisjoint(node.operands):
        parts = [with_scalar(x, "Mul") if x in b.marked else None for x in node.operands]
        operands = [part[0] if part else x for part, x in zip(parts, node.operands)]
        factor = math.prod(part[1] for part in parts if part)
        if _has_weights(node):
            operands[1] = b.Mul(node[1], factor)
        (result,) = b.emit(node.op, operands, node.attributes, [(F32, node.output.shape)])
        return result if _has_weights(node) else pending(result, factor)
    swish, factor = unscaled(node.output)
    if (gate := _gate_of(swish)) is None or not _only_layers_read(b, node.output, _MOST_STEPS):
        return None
    if swish is not node.output:
        return pending(swish, factor) if math.isclose(factor, 1, rel_tol=1e-3) else None
    layer, stretch = gate[0].made_by("Conv"), gate.attributes["alpha"] / _SLOPE
    is_rounded = gate.attributes["alpha"] == _SLOPES[1] and gate.attributes["beta"] == _MIDDLE
    if not (is_rounded and layer and _has_weights(layer) and len(b.users(layer.output)) == 2):
        return None
    x = b.Conv(layer[0], *(b.Mul(weights, stretch) for weights in layer.operands[1:]), **layer.attributes)
    return pending(b.Mul(x, b.HardSigmoid(x, alpha=_SLOPE, beta=_MIDDLE)), 1 / stretch)
