"""Edits a loaded file so that an Arm CPU computes its sums and curves in fp32.

Files for the cuda and coreml targets keep these nodes in fp16. The CPU still runs them: as a fallback, and as
the reference of the first-run check, which would otherwise blame a provider for the CPU's own error.
"""

import onnx

from mil2onnx.runtime.onnx_file import OnnxFile

_HALF, _SINGLE = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
# Each has one result, of the type of all its inputs.
_INACCURATE = ("AveragePool", "Conv", "Elu", "Erf", "Gelu", "Gemm", "GlobalAveragePool", "MatMul", "Softmax")


def with_wide_kernels(file: OnnxFile) -> OnnxFile:
    """For a file of ours, which declares the type of every value."""
    model = file.read()
    return file.edited_to(model) if _widen(model.graph) else file


def _widen(graph: onnx.GraphProto) -> int:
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


def _between_casts(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    result, casts = node.output[0], []
    for index, name in enumerate(node.input):
        if name:
            node.input[index] = f"{result}/wide_{index}"
            casts.append(onnx.helper.make_node("Cast", [name], [node.input[index]], to=_SINGLE))
    node.output[0] = f"{result}/wide"
    return [*casts, node, onnx.helper.make_node("Cast", node.output, [result], to=_HALF)]
