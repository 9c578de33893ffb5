"""What differs between `portable`, `cpu`, `cuda` and `coreml`."""

from mil2onnx.graph.nodes import Graph
from mil2onnx.graph.rewrite import rewrite
from mil2onnx.options import Options
from mil2onnx.passes import composites, kernels, shapes, weights


def tune(graph: Graph, options: Options, plain: bool = False) -> Graph:
    for rules in (
        composites.ARITHMETIC,
        [weights.store_dense] * options.expand_weights,
        composites.WEIGHTS,
        kernels.RULES,
        [shapes.constant_reshape],
    ):
        graph = rewrite(graph, rules)
    return graph
