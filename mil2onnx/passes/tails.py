"""Keeps the tails of activations accurate, where what follows would magnify their error.

Kernels for these functions are right to about 1e-7, whatever the size of the result. A layer that follows
does not notice. A logarithm, a division or a ranking does: the CPU's sigmoid is 0 below -18.
"""

from collections import defaultdict
from collections.abc import Iterator

from mil2onnx.graph.inference import COMPARISONS, REDUCTIONS
from mil2onnx.graph.nodes import F32, Graph, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.flow import CARRIERS, carried, reached
from mil2onnx.passes.matching import either_way, unscaled

# A small operand of these can give a small result, which then has the same relative error.
_KEEP_SMALL = CARRIERS | REDUCTIONS | {"Abs", "AveragePool", "LeakyRelu", "MaxPool", "Pow", "Relu"}
_MAGNIFIERS = COMPARISONS | {"Acos", "ArgMax", "ArgMin", "Asin", "Atanh", "Log", "NonMaxSuppression"}
_MAGNIFIERS |= {"Reciprocal", "ReduceLogSum", "Sign", "Sqrt", "TopK"}
# Each series is exact to fp32's precision on the near side of its bound, and the kernel on the far side.
_SOFTPLUS_TAIL, _NEAR_ZERO = -4.0, 0.05
_ODD_SERIES = {
    "Atanh": (1, 1 / 3, 1 / 5),
    "Erf": (1.1283791671, -0.3761263890, 0.1128379167),
    "Sinh": (1, 1 / 6, 1 / 120),
    "Tanh": (1, -1 / 3, 2 / 15),
}


def _magnified_operands(node: Node) -> list[Tensor]:
    if node.op == "Div":
        return [node[1]]
    if node.op == "Pow":
        return [] if (node[1].scalar() or 0) >= 1 else [node[0]]
    return node.operands if node.op in _MAGNIFIERS else []


def _is_gate(source: Tensor, result: Tensor) -> bool:
    """Whether this is the sigmoid in `x * sigmoid(x)`, a layer's activation, which runtimes fuse."""
    sigmoid, product = source.made_by("Sigmoid"), result.made_by("Mul")
    if sigmoid is None or product is None:
        return False
    return any(
        gate is source and x in (sigmoid[0], unscaled(sigmoid[0])[0]) for gate, x in either_way(product)
    )


def _links(graph: Graph) -> Iterator[tuple[Tensor, Tensor]]:
    for node in graph.walk():
        for source, result in carried(node, _KEEP_SMALL):
            if source.is_float and result.is_float and not _is_gate(source, result):
                yield source, result


class _Uses:
    """The values whose relative error matters."""

    def __init__(self, graph: Graph) -> None:
        sources: dict[Tensor, list[Tensor]] = defaultdict(list)
        for source, result in _links(graph):
            sources[result].append(source)
        self.magnified = reached((x for node in graph.walk() for x in _magnified_operands(node)), sources)
        # Whoever gets a model's scores may rank them, or take their logarithm.
        self.seen = self.magnified | reached(graph.returned, sources)


def _is_fp32(node: Node) -> bool:
    """Whether the node computes in fp32. fp16 has no digits to keep in the tails."""
    return node[0].dtype == F32


@rule("Sigmoid", concerns=_is_fp32)
def sigmoid_tail(b: Rewriter, node: Node) -> Tensor | None:
    """Writes out a sigmoid that is an output, or that a logarithm, a division or a ranking follows."""
    if node.output not in b.analysis(_Uses).seen:
        return None
    return b.Reciprocal(b.Add(b.Exp(b.Neg(node[0])), 1))


@rule("Softplus", concerns=_is_fp32)
def softplus_tail(b: Rewriter, node: Node) -> Tensor | None:
    """Takes small values of softplus from a series where they matter, as GPU kernels round them to 0."""
    if node.output not in b.analysis(_Uses).seen:
        return None
    power = b.Exp(b.Min(node[0], _SOFTPLUS_TAIL))
    series = _polynomial(b, power, (1, -1 / 2, 1 / 3, -1 / 4))
    return b.Where(b.Less(node[0], _SOFTPLUS_TAIL), b.Mul(power, series), b.Softplus(node[0]))


@rule(*_ODD_SERIES, concerns=_is_fp32)
def small_odd_function(b: Rewriter, node: Node) -> Tensor | None:
    """Keeps odd functions accurate near 0, and tanh within 1, before a logarithm or a division."""
    return _with_series(b, node) if node.output in b.analysis(_Uses).magnified else None


@rule(*_ODD_SERIES, concerns=_is_fp32)
def small_odd_result(b: Rewriter, node: Node) -> Tensor | None:
    """Keeps tanh, erf, sinh and atanh accurate near 0 in outputs too, as WebGPU's kernels are not."""
    uses = b.analysis(_Uses)
    is_harmless = node.op in ("Erf", "Tanh") and node.output not in uses.seen  # As a layer's activation.
    # `small_odd_function` deals with those that are magnified.
    return None if is_harmless or node.output in uses.magnified else _with_series(b, node)


def _with_series(b: Rewriter, node: Node) -> Tensor:
    x, (y,) = node[0], b.emit(node.op, node.inputs)
    if node.op == "Tanh":
        y = b.Clip(y, -1, 1)  # The CPU's tanh reaches 1.0000001, where log(1 - y) is NaN.
    series = b.Mul(x, _polynomial(b, b.Mul(x, x), _ODD_SERIES[node.op]))
    return b.Where(b.Less(b.Abs(x), _NEAR_ZERO), series, y)


def _polynomial(b: Rewriter, x: Tensor, factors: tuple[float, ...]) -> Tensor:
    """A polynomial in `x`, whose factors start with the constant term."""
    result = b.tensor(factors[-1], F32)
    for factor in reversed(factors[:-1]):
        result = b.Add(b.Mul(x, result), factor)
    return result


RULES = (sigmoid_tail, softplus_tail, small_odd_function)
