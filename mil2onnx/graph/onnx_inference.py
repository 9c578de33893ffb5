"""ONNX's own inference of result types, for the ops that we have no rule for."""

import onnx

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.nodes import ElementType, Node
from mil2onnx.graph.schemas import OPSET, attribute, element_type, schema, type_code


def infer_with_onnx(node: Node, count: int) -> list[tuple[ElementType, Shape]]:
    """The types of a node's results, by ONNX. It is slower than our rules, and gives no size formulas."""
    names = [f"x{i}" if tensor else "" for i, tensor in enumerate(node.inputs)]
    proto = onnx.helper.make_node(node.op, names, [f"y{i}" for i in range(count)])
    proto.attribute.extend(attribute(name, value) for name, value in node.attributes.items())
    symbols: dict[Dim, str] = {}
    types, data = {}, {}
    for name, tensor in zip(names, node.inputs):
        if tensor is not None:
            shape = [
                d if isinstance(d, int) else symbols.setdefault(d, f"s{len(symbols)}") for d in tensor.shape
            ]
            types[name] = onnx.helper.make_tensor_type_proto(type_code(tensor.dtype), shape)
            if tensor.load and tensor.has_at_most(64):
                data[name] = onnx.numpy_helper.from_array(tensor.load(), name)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema(node.op), proto, types, data, opset_imports=[onnx.helper.make_opsetid("", OPSET)]
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Mil2OnnxError(f"ONNX's {node.op} rejects these operands: {error}") from None
    known = {name: dim for dim, name in symbols.items()}

    def dim_of(dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if dim.HasField("dim_value"):
            return dim.dim_value
        return known[dim.dim_param] if dim.dim_param in known else dims.unknown()

    results = [inferred.get(name, onnx.TypeProto()).tensor_type for name in proto.output]
    if not all(result.HasField("shape") for result in results):
        raise Mil2OnnxError(f"the rank of {node.op}'s result is unknown")
    return [(element_type(r.elem_type), tuple(map(dim_of, r.shape.dim))) for r in results]
