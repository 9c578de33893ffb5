"""Makes a run fail, on any provider, where a condition does not hold.

ONNX has no op for this, and GPU kernels report nothing. But every provider checks on the host that the parts
of a split add up, and its error names the node.
"""

from mil2onnx.graph import dims
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import I32, I64, Origin, Tensor
from mil2onnx.onnx_format.assertions import NODE_NAME


def fail_if(b: GraphBuilder, is_wrong: Tensor, complaint: str, x: Tensor) -> Tensor:
    """Passes `x` on, but fails the run with `complaint` if any of `is_wrong` is true."""
    count = b.ReduceSum(b.reshape(b.cast(is_wrong, I32), [is_wrong.size]), [0])
    length = b.cast(b.Add(count, 1), I64)
    origin, b.origin = b.origin, Origin(NODE_NAME.format(complaint), b.origin.kind)
    # With its true size of 1, the split would be simplified away.
    (zeros,) = b.emit("Split", [b.tensor([0], I32), length], {"axis": 0}, [(I32, (dims.unknown(1),))])
    b.origin, zeros.name = origin, f"{origin.name}/Split"  # Only the node needs the long name.
    return b.Add(x, b.cast(b.ReduceSum(zeros, [0], keepdims=0), x.dtype))
