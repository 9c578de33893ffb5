"""Which rewrites `portable`, `cpu`, `cuda` and `coreml` get, and in what order."""

from collections.abc import Iterator, Sequence

from mil2onnx.graph.nodes import Graph
from mil2onnx.graph.rewrite import Rule, rewrite
from mil2onnx.options import Options
from mil2onnx.passes import (
    attention,
    cache_writes,
    composites,
    convolution,
    guards,
    half,
    kernels,
    masks,
    normalization,
    quantized,
    reshapes,
    rotary,
    softmax,
    unpacking,
    weights,
)
from mil2onnx.targets import coreml, cpu, cuda

Sweeps = Iterator[Sequence[Rule]]


def tune(graph: Graph, options: Options, has_state: bool, plain: bool = False) -> Graph:
    """`plain` leaves out every rewrite that is only there for speed."""
    for rules in _sweeps(options, has_state, plain):
        graph = rewrite(graph, rules)
    return graph


def _sweeps(options: Options, has_state: bool, plain: bool) -> Sweeps:
    target = options.target
    meaning = (
        softmax.log_softmax,
        masks.other_triangle,
        masks.mask_product,
        masks.mask_difference,
        masks.wholly_masked_row,
    )
    yield from [meaning] if plain else _for_every_target(meaning)
    if target in ("portable", "cpu") and not plain:
        yield [attention.grouped_queries]
    if target in ("cpu", "cuda"):
        yield [normalization.adaptive_instance_norm]
    if options.chosen_precision == "source":
        # On Core ML, an instance norm becomes the very op that the source has.
        yield masks.finite_half_mask, *half.RULES, *[half.widen_instance_norm] * (target != "coreml")
    if target == "cpu":
        yield from _for_cpu(options, has_state)
    if target == "cuda":
        yield cuda.FUSIONS
    yield composites.ARITHMETIC
    yield [weights.store_dense if options.expand_weights else weights.gather_before_widening]
    yield unpacking.RULES
    yield kernels.RULES
    if target == "cuda":
        yield cuda.KERNELS
    if target == "coreml":
        yield coreml.FORMS
        yield [coreml.int32_as_int64]
    yield reshapes.constant_reshape, *[coreml.expand_as_tile] * (target == "coreml"), *guards.GUARDS


def _for_every_target(first: Sequence[Rule]) -> Sweeps:
    yield (
        *first,
        attention.written_out_attention,
        normalization.written_out_norm,
        normalization.norm_weights,
        convolution.convolved_before_upsampling,
        cache_writes.merged_slices,
    )
    yield attention.unexpanded_mask, cache_writes.forwarded_read
    yield [cache_writes.scattered_once]


def _for_cpu(options: Options, has_state: bool) -> Sweeps:
    yield rotary.rotary_embedding, cpu.unfused_residual
    if not options.expand_weights:
        yield [quantized.one_token_as_linear]
        yield [quantized.four_bit_matmul(options.int8_activations)]
    if options.chosen_arch == "x86":
        yield [convolution.two_dimensional]
        yield [convolution.whole_channel_blocks]
        yield convolution.winograd, cpu.linear_as_convolution(has_state), cpu.activation_before_transpose
