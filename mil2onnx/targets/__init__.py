"""What differs between `portable`, `cpu`, `cuda` and `coreml`."""

from mil2onnx.graph.nodes import Graph
from mil2onnx.graph.rewrite import rewrite
from mil2onnx.options import Options
from mil2onnx.passes import composites, kernels, shapes


def tune(graph: Graph, options: Options, plain: bool = False) -> Graph:
    for rules in (composites.RULES, kernels.RULES, [shapes.constant_reshape]):
        graph = rewrite(graph, rules)
    return graph
