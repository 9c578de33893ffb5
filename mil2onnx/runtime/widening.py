"""Edits a loaded file so that an Arm CPU computes its sums and curves in fp32.

Files for the cuda and coreml targets keep these nodes in fp16. The CPU still runs them: as a fallback, and as
the reference of the first-run check, which would otherwise blame a provider for the CPU's own error.
"""

from mil2onnx.onnx_format.messages import GraphProto, NodeProto, TensorProto
from mil2onnx.runtime.onnx_file import OnnxFile

_HALF, _SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT
# Each has one result, of the type of all its inputs.
_INACCURATE = ("AveragePool", "Conv", "Elu", "Erf", "Gelu", "Gemm", "GlobalAveragePool", "MatMul", "Softmax")


def with_wide_kernels(file: OnnxFile) -> OnnxFile:
    """The file with its sums and curves in fp32. It must be ours, which declares every value's type."""
    model = file.read()
    return file.edited_to(model) if _widen(model.graph) else file


def _widen(graph: GraphProto) -> int:
    """Puts casts around the nodes, and says how many nodes that was."""
    halves = {x.name for x in (*graph.value_info, *graph.output) if x.type.tensor_type.elem_type == _HALF}
    count, nodes = 0, []
    for node in graph.node:
        count += sum(_widen(attribute.g) for attribute in node.attribute if attribute.HasField("g"))
        if node.op_type in _INACCURATE and node.output[0] in halves:
            count += 1
            nodes += _between_casts(node)
        else:
            nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    return count


def _between_casts(node: NodeProto) -> list[NodeProto]:
    result, casts = node.output[0], []
    for index, name in enumerate(node.input):
        if name:
            node.input[index] = f"{result}/wide_{index}"
            casts.append(_cast(name, node.input[index], _SINGLE))
    node.output[0] = f"{result}/wide"
    return [*casts, node, _cast(node.output[0], result, _HALF)]


def _cast(value: str, result: str, code: int) -> NodeProto:
    node = NodeProto(op_type="Cast", input=[value], output=[result])
    node.attribute.add(name="to", type="INT", i=code)
    return node
