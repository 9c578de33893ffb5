"""The graph that ONNX Runtime offers a provider: the file's, after the optimisers that come first.

It asks the installed runtime. Weights are replaced by zeros that take no memory, as no decision depends on
the values of a large tensor.
"""

import math
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from mil2onnx.placement.views import SCAFFOLD, names_read, running_nodes, typed, value_views

_MOST_KEPT_ELEMENTS = 128
_ZEROS, _SILENT = "zeros", 4


def as_offered(model: onnx.ModelProto, provider_ops: Collection[str]) -> onnx.ModelProto:
    """The optimised graph, without its weights. If the runtime cannot make it, the graph is as it was."""
    try:
        with tempfile.TemporaryDirectory(prefix="mil2onnx-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.onnx")
            hollow = _without_weights(typed(model), path.with_name(_ZEROS))
            add_scaffold(hollow, provider_ops)
            path.write_bytes(hollow.SerializeToString())
            return optimised(path, get_initializer_location_func=_location)
    except Exception:  # ONNX Runtime's errors share no narrower base.
        return model


def optimised(model: Path | bytes, **others: Any) -> onnx.ModelProto:
    """The model after ONNX Runtime's basic optimisers, before a session would fit it to CPU kernels."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _SILENT, 1
    options.add_session_config_entry("session.disable_prepacking", "1")
    level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC  # The later levels run after nodes are placed.
    compiler = ort.ModelCompiler(options, model, graph_optimization_level=level, **others)
    return onnx.shape_inference.infer_shapes(compiler.compile_to_bytes())  # It saves no new value's type.


def add_scaffold(model: onnx.ModelProto, provider_ops: Collection[str]) -> None:
    """Prepares a model for `optimised`, which has only the CPU provider."""
    graph = model.graph
    # Up to 1.24, the compiler loses a constant that only a subgraph reads, unless it is an output.
    inner = {name for node in graph.node for name in names_read(node) if name not in node.input}
    hidden = (inner & _constants(graph)) - {value.name for value in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(hidden))
    _keep_whole(model, provider_ops)


def _constants(graph: onnx.GraphProto) -> set[str]:
    """The names of the constants: those that are stored, and those that the runtime folds."""
    made = {name for node in graph.node for name in node.output}
    made -= {value.name for node in running_nodes(graph) for value in node.outputs}
    return made | ({tensor.name for tensor in graph.initializer} - {value.name for value in graph.input})


def _keep_whole(model: onnx.ModelProto, ops: Collection[str]) -> None:
    """Puts casts to fp32 around those fp16 nodes of these kinds that the runtime would take apart.

    It does so to an op that has a formula and no kernel, unless a provider has claimed the node.
    """
    values, nodes = value_views(model.graph), []
    halves = {name for name, value in values.items() if value.dtype == "float16"}
    for index, node in enumerate(model.graph.node):
        before, after = [], []
        if node.op_type in ops and node.output[0] in halves and _has_formula(node.op_type):
            for place, name in enumerate(node.input):
                if name in halves:
                    node.input[place] = wide = f"{SCAFFOLD} {index} {place}"
                    before.append(
                        onnx.helper.make_node("Cast", [name], [wide], wide, to=onnx.TensorProto.FLOAT)
                    )
            name, wide = node.output[0], f"{SCAFFOLD} {index}"
            node.output[0] = wide
            after.append(onnx.helper.make_node("Cast", [wide], [name], wide, to=onnx.TensorProto.FLOAT16))
        nodes += [*before, node, *after]
    _replace(model.graph.node, nodes)


def _has_formula(op: str) -> bool:
    schema = onnx.defs.get_schema(op)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _replace(field: Any, messages: Iterable[Any]) -> None:
    kept = [type(each).FromString(each.SerializeToString()) for each in messages]
    del field[:]
    field.extend(kept)


def _without_weights(model: onnx.ModelProto, zeros: Path) -> onnx.ModelProto:
    """A copy in which each large constant, stored or computed, lies in one file that was never written to."""
    graph, values = model.graph, value_views(model.graph)
    constants = _constants(graph)
    weights = {
        name: value
        for name, value in values.items()
        if name in constants
        and value.dtype not in ("object", type(value).dtype)
        and None not in value.sizes
        and math.prod(filter(None, value.sizes)) > _MOST_KEPT_ELEMENTS
    }
    hollow = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    hollow.graph.name = graph.name
    for field in ("input", "output", "value_info"):
        getattr(hollow.graph, field).extend(getattr(graph, field))
    hollow.graph.node.extend(node for node in graph.node if not weights.keys() >= set(node.output))
    hollow.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name not in weights)
    still_made = {name for node in hollow.graph.node for name in node.output}
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    most_bytes = 0
    for name in weights.keys() - still_made:
        tensor = hollow.graph.initializer.add(name=name, data_type=types[name], dims=weights[name].sizes)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=zeros.name)
        width = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        most_bytes = max(most_bytes, math.prod(tensor.dims) * width)
    with zeros.open("wb") as file:
        file.truncate(most_bytes)
    return hollow


def _location(name: str, value: Any, place: Any) -> Any:
    """An external location for a large tensor, which leaves it out of the optimised graph."""
    if math.prod(value.shape()) <= _MOST_KEPT_ELEMENTS or value.data_type() == "tensor(string)":
        return None
    return ort.OrtExternalInitializerInfo(_ZEROS, 0, value.tensor_size_in_bytes())
