"""A digest of a graph's nodes, by which a reader can tell a renamed input or output from a new one."""

import xxhash

from mil2onnx.onnx_format.messages import GraphProto, ModelProto

_METADATA_KEY = "mil2onnx.nodes"


def record_nodes(model: ModelProto) -> None:
    model.metadata_props.add(key=_METADATA_KEY, value=_digest(model.graph))


def has_recorded_nodes(model: ModelProto) -> bool:
    """Whether the graph still has the nodes that it was converted to, and no others."""
    recorded = next((entry.value for entry in model.metadata_props if entry.key == _METADATA_KEY), None)
    return recorded == _digest(model.graph)


def _digest(graph: GraphProto) -> str:
    # Tools rename a value by adding an Identity, and some sort the nodes again as they save.
    ops = sorted(node.op_type for node in graph.node if node.op_type != "Identity")
    return xxhash.xxh3_64_hexdigest(ascii(ops).encode())
