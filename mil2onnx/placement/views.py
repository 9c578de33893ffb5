"""An ONNX graph as a provider meets it: typed nodes, with the constants already folded."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import onnx

from mil2onnx.graph import schemas

_MOST_ITEMS = 32


@dataclass(frozen=True)
class ValueView:
    name: str
    dtype: str = "an unknown type"
    shape: tuple[int | None, ...] | None = None
    is_constant: bool = False
    items: tuple[int, ...] | None = None  # The elements of a short integer constant.

    @property
    def sizes(self) -> tuple[int | None, ...]:
        return self.shape or ()

    @property
    def rank(self) -> int:
        return len(self.sizes)


@dataclass(frozen=True, kw_only=True)
class NodeView:
    name: str
    op: str
    source_op: str  # The MIL op that it comes from, in a file of ours.
    inputs: list[ValueView | None]
    outputs: list[ValueView]
    attributes: Mapping[str, Any]
    reads: list[str]  # The names of the run-time values that it or its subgraphs take.
    is_random: bool = False  # Whether it or its subgraphs draw random numbers.

    @property
    def result(self) -> ValueView:
        return self.outputs[0]

    @property
    def data(self) -> ValueView:
        """The value whose type picks the kernel."""
        candidates = self.inputs[1:] if self.op == "Where" else self.inputs
        return next((value for value in candidates if value), self.result)


# For each node, why a provider leaves it to the CPU, or None if it takes it.
Objections: TypeAlias = Callable[[list[NodeView]], list[str | None]]
SHAPE_ARITHMETIC = "shape arithmetic, which ONNX Runtime keeps on the CPU on purpose"
SCAFFOLD = "mil2onnx scaffold"  # Starts the names of nodes that are only there for a forecast's sake.


def typed(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the types of its values, which a file of ours has already."""
    return model if model.graph.value_info else onnx.shape_inference.infer_shapes(model)


def _dtype(code: int) -> str:
    return schemas.element_type(code).name if code in onnx.helper.get_all_tensor_dtypes() else ValueView.dtype


def value_views(graph: onnx.GraphProto) -> dict[str, ValueView]:
    values = {}
    for tensor in graph.initializer:
        value = ValueView(tensor.name, _dtype(tensor.data_type), tuple(tensor.dims), True)
        is_short = value.dtype == "int64" and 0 < len(tensor.raw_data) <= 8 * _MOST_ITEMS
        items = tuple(onnx.numpy_helper.to_array(tensor).ravel().tolist()) if is_short else None
        values[tensor.name] = replace(value, items=items)
    inputs = {value.name for value in graph.input}  # One that has an initializer is only optional.
    for info in (*graph.input, *graph.value_info, *graph.output):
        held = info.type.tensor_type
        shape = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in held.shape.dim)
        if info.name in inputs or info.name not in values:
            values[info.name] = ValueView(
                info.name, _dtype(held.elem_type), shape if held.HasField("shape") else None
            )
    return values


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """The names of the values that the node or its subgraphs read."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from names_read(inner)


def _is_random(node: onnx.NodeProto) -> bool:
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return node.op_type.startswith(("Random", "Multinomial", "Bernoulli")) or any(map(_is_random, inner))


def running_nodes(graph: onnx.GraphProto) -> list[NodeView]:
    """The main graph's nodes that run on every call."""
    values, nodes = value_views(graph), []
    for node in graph.node:
        outputs = [values.get(name) or ValueView(name) for name in node.output]
        reads = [name for name in names_read(node) if name in values and not values[name].is_constant]
        inputs = [(values.get(name) or ValueView(name)) if name else None for name in node.input]
        is_fixed = node.op_type == "Shape" and any(x and x.shape and None not in x.shape for x in inputs)
        is_constant = is_fixed or not (reads or node.op_type in ("If", "Loop") or _is_random(node))
        values |= {value.name: replace(value, is_constant=is_constant) for value in outputs}
        if not is_constant:
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            nodes.append(
                NodeView(
                    name=node.name,
                    op=node.op_type,
                    source_op=node.doc_string,
                    inputs=inputs,
                    outputs=outputs,
                    attributes=attributes,
                    reads=reads,
                    is_random=_is_random(node),
                )
            )
    return nodes
