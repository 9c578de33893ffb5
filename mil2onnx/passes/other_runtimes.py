"""Forms for the portable file, in place of those that another runtime gets wrong with no error."""

from mil2onnx.graph import folding
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule


@rule("GatherND")
def coordinates_from_the_start(b: Rewriter, node: Node) -> Tensor | None:
    """OpenCV takes a negative coordinate for 0. One out of range stays so, and fails the run."""
    x, coordinates, result = node[0], node[1], node.output
    known = folding.evaluate(coordinates)
    if known is not None and (known >= 0).all():
        return None
    slice_rank = result.rank - (coordinates.rank - 1)
    sizes = x.shape[node.attributes.get("batch_dims", 0) : x.rank - slice_rank]
    wrapped = b.Add(coordinates, list(sizes))
    is_from_end = b.And(b.Less(coordinates, 0), b.GreaterOrEqual(wrapped, 0))
    inputs = [x, b.Where(is_from_end, wrapped, coordinates)]
    return b.emit("GatherND", inputs, node.attributes, [(result.dtype, result.shape)])[0]
