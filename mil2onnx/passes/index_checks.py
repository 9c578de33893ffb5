"""Makes an index out of range an error. A GPU would read zeros or another row, or write to the wrong one."""

from functools import reduce

from mil2onnx.graph import dims, folding
from mil2onnx.graph.assertions import fail_if
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import items
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES

_KEEP_VALUES = (*RESHAPES, "Expand", "Gather", "GatherElements", "Slice", "Split", "Tile", "Transpose")
_MOST_STEPS = 8
_NO_LIMIT = 2**63

_Extent = tuple[Dim, Dim]  # The least and the greatest that a tensor's elements can be.
_ANYTHING: _Extent = (-_NO_LIMIT, _NO_LIMIT)


@rule(
    "Gather",
    "GatherElements",
    "GatherND",
    "ScatterElements",
    "ScatterND",
    concerns=lambda node: node.origin.has_given_indices,
)
def checked_indices(b: Rewriter, node: Node) -> Tensor | None:
    """Fails the run if an index is out of range, which a GPU would not report."""
    indices, sizes = node[1], _indexed_sizes(node)
    if node.output.is_constant or _is_within(_extent(indices, _MOST_STEPS), sizes):
        return None
    limits = b.tensor(sizes if node.op.endswith("ND") else sizes[0], indices.dtype)
    is_wrong = b.Or(b.Less(indices, b.Neg(limits)), b.GreaterOrEqual(indices, limits))
    known = dims.static(sizes)
    extent = f" for {' by '.join(map(str, known))} entries" if known else ""
    complaint = f"an index of '{node.origin.name}' is out of range{extent}"
    inputs = [node[0], fail_if(b, is_wrong, complaint, indices), *node.inputs[2:]]
    return b.emit(node.op, inputs, node.attributes, [(node.output.dtype, node.output.shape)])[0]


def may_be_negative(indices: Tensor) -> bool:
    return dims.low(_extent(indices, _MOST_STEPS)[0]) < 0


def _indexed_sizes(node: Node) -> list[Dim]:
    x, indices = node[0], node[1]
    if not node.op.endswith("ND"):
        return [x.shape[node.attributes["axis"]]]
    slices = node.output if node.op == "GatherND" else node[2]
    slice_rank = slices.rank - (indices.rank - 1)
    return list(x.shape[node.attributes.get("batch_dims", 0) : x.rank - slice_rank])


def _is_within(extent: _Extent, sizes: list[Dim]) -> bool:
    least, greatest = extent
    return all(dims.low(size + least) >= 0 and dims.low(size - greatest) >= 1 for size in sizes)


def _extent(x: Tensor, steps: int) -> _Extent:
    if x.items and not any(map(dims.has_items, x.items)):
        return reduce(dims.minimum, x.items), reduce(dims.maximum, x.items)
    if x.is_constant and (value := folding.evaluate(x)) is not None:
        return (int(value.min()), int(value.max())) if value.size else (0, -1)
    node = x.node
    if node is None or steps == 0:
        return _ANYTHING
    if node.op in ("ArgMax", "ArgMin") or (node.op == "TopK" and x is node.outputs[1]):
        return 0, node[0].shape[node.attributes["axis"]] - 1
    if node.op == "Range" and dims.low(items(node[2])[0]) > 0:
        return items(node[0])[0], items(node[1])[0] - 1
    if node.op in _KEEP_VALUES or (node.op == "Cast" and not node[0].is_float and x.dtype.itemsize >= 4):
        return _extent(node[0], steps - 1)
    return _ANYTHING
