"""Small questions that rules ask of a graph."""

from collections.abc import Iterator

from mil2onnx.graph import folding
from mil2onnx.graph.nodes import Node, Tensor


def uncast(x: Tensor) -> Tensor:
    """`x` before any changes of float width."""
    while (cast := x.made_by("Cast")) and x.is_float and cast[0].is_float:
        x = cast[0]
    return x


def either_way(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """The two operands in each order that the op allows."""
    yield node[0], node[1]
    if node.op in ("Add", "Mul"):
        yield node[1], node[0]


def uniform_value(x: Tensor) -> float | None:
    """The number that every element of a constant is, however it is stored or computed."""
    while (expand := x.made_by("Expand")) and x.dtype != object:
        x = expand[0]
    values = folding.evaluate(x) if x.is_constant and x.dtype != object else None
    if values is None or not values.size or not (values == values.flat[0]).all():
        return None
    return float(values.flat[0])


def with_scalar(x: Tensor, *ops: str) -> tuple[Tensor, float] | None:
    """The other operand and the number, if `x` is one of `ops` applied to a tensor and a constant number."""
    node = x.made_by(*ops)
    for operand, other in either_way(node) if node else ():
        if (number := other.scalar()) is not None and operand.shape == x.shape:
            return operand, number
    return None


def unscaled(x: Tensor) -> tuple[Tensor, float]:
    """`x` as a tensor times a number, which is 1 if there is none."""
    found = with_scalar(x, "Mul", "Div")
    if found is None or not x.is_float or not 0 < abs(found[1]) < float("inf"):
        return x, 1.0
    return found[0], found[1] if x.made_by("Mul") else 1 / found[1]


def clip_bounds(node: Node | None) -> tuple[float, float] | None:
    """The lower and the upper bound, if the node is a Clip between two constant numbers."""
    if node is None or node.op != "Clip" or len(node.operands) < 3:
        return None
    low, high = node[1].scalar(), node[2].scalar()
    return None if low is None or high is None else (low, high)


def squared(x: Tensor) -> Tensor | None:
    """What `x` is the square of."""
    if (product := x.made_by("Mul")) and product[0] is product[1]:
        return product[0]
    power = with_scalar(x, "Pow")
    return power[0] if power and power[1] == 2 else None


def is_along(vector: Tensor, x: Tensor, axis: int) -> bool:
    """Whether broadcasting pairs one element of `vector` with each index on that axis of `x`, and no more."""
    wanted = tuple(size if i == axis % x.rank else 1 for i, size in enumerate(x.shape))
    return vector.rank <= x.rank and (1,) * (x.rank - vector.rank) + vector.shape == wanted
