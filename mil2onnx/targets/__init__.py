"""Which rewrites `portable`, `cpu`, `cuda` and `coreml` get, and in what order."""

from collections.abc import Iterator, Sequence

from mil2onnx.graph.nodes import Graph
from mil2onnx.graph.rewrite import Rule, rewrite
from mil2onnx.options import Options
from mil2onnx.passes import attention, composites, half, kernels, normalization, shapes, softmax, weights
from mil2onnx.targets import coreml, cuda


def tune(graph: Graph, options: Options, plain: bool = False) -> Graph:
    """`plain` leaves out every rewrite that is only there for speed."""
    for rules in _sweeps(options, plain):
        graph = rewrite(graph, rules)
    return graph


def _sweeps(options: Options, plain: bool) -> Iterator[Sequence[Rule]]:
    target = options.target
    yield softmax.log_softmax, softmax.mask_factor
    if not plain:
        yield attention.written_out_attention, normalization.written_out_norm, normalization.norm_weights
        yield [attention.unexpanded_mask]
    if options.chosen_precision == "source":
        # On Core ML, an instance norm becomes the very op that the source has.
        yield softmax.finite_half_mask, *half.RULES, *[half.widen_instance_norm] * (target != "coreml")
    if target == "cuda":
        yield cuda.FUSIONS
    yield composites.ARITHMETIC
    yield [weights.store_dense] * options.expand_weights
    yield composites.WEIGHTS
    yield kernels.RULES
    if target == "cuda":
        yield cuda.KERNELS
    if target == "coreml":
        yield coreml.FORMS
        yield [coreml.int32_as_int64]
    yield shapes.constant_reshape, *[coreml.expand_as_tile] * (target == "coreml")
