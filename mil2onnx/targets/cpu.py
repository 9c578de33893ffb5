"""What suits ONNX Runtime's CPU kernels. docs/reference/performance.md has the measurements.

Four rewrites were tried, and gain too little to keep: fused attention that reads its mask in an encoder, a
dense 1x1 convolution at one token as a matrix product, a residual sum fused with its RMS norm, and merged
projections that must be split again.
"""

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes import (
    activations,
    alike_padding,
    attention,
    blended_cache,
    blocked_linear,
    cached_attention,
    channel_scales,
    convolution,
    few_queries,
    given_caches,
    multi_head,
    normalization,
    packed_attention,
    padding,
    poolings,
    quantized,
    reshapes,
    rotary,
    short_rows,
    unused_rows,
)
from mil2onnx.targets.sweeps import FOR_SHORT_SOUND
from mil2onnx.targets.target import Purpose, Sweep, SweepContext, Target


@rule("Add")
def unfused_residual(b: Rewriter, node: Node) -> Tensor | None:
    """Keeps a residual sum from fusing with its layer norm, as the fused CPU kernel is slower."""
    is_normalized = any(user and user.op == "LayerNormalization" for user in b.users(node.output))
    if not is_normalized or node.output.rank != 3 or node.output.dtype != F32:
        return None
    return b.emit("Sum", node.inputs, {}, [(F32, node.output.shape)])[0]


def _kernel_mode(context: SweepContext) -> quantized.Mode | None:
    options = context.options
    if options.expand_weights:
        return None
    return quantized.Mode(
        has_state=context.has_state,
        has_batch=options.batch not in (None, 1),
        rounds_activations=options.int8_activations or options.quantize is not None,
        rounds_weights=options.quantize is not None,
    )


def _kernel_sweeps(mode: quantized.Mode) -> list[Sweep]:
    return [
        Sweep(Purpose.SPEED, rules, when=lambda context: _kernel_mode(context) == mode)
        for rules in (quantized.convolution_rules(mode), quantized.kernel_rules(mode))
    ]


def _is_stateless(context: SweepContext) -> bool:
    return not context.has_state


def _is_calibrated(context: SweepContext) -> bool:
    return context.options.calibrate is not None


def _is_x86(context: SweepContext) -> bool:
    return context.options.arch == "x86"


def _affords_blocked_weights(context: SweepContext) -> bool:
    """Whether to use x86's blocked kernels, which work on a second copy of the weights."""
    return _is_x86(context) and not context.is_large and not _is_calibrated(context)


TARGET = Target(
    own_options=["int8_activations", "quantize", "calibrate"],
    on_caches=[
        Sweep(
            Purpose.SPEED, [cached_attention.group_query_attention], when=lambda t: t.options.layers_caches
        ),
        Sweep(Purpose.SPEED, [unused_rows.visible_keys_only], when=lambda context: context.has_state),
        Sweep(Purpose.SPEED, [unused_rows.blend_as_write], when=lambda context: context.has_state),
    ],
    tunable=[
        ["four_bit_matmul", "eight_bit_matmul"],
        ["short_weight_rows"],
        ["linear_as_convolution"],
        ["winograd"],
        ["two_dimensional"],
        ["visible_keys_only", "used_rows_of_given_cache", "blend_as_write"],
    ],
    finish=cached_attention.with_layered_caches,
    before_fp16=[Sweep(Purpose.SPEED, [attention.grouped_queries, normalization.adaptive_instance_norm])],
    fusions=[
        Sweep(Purpose.SPEED, [attention.otherwise_masked_attention], when=_is_stateless),
        *FOR_SHORT_SOUND,
        Sweep(Purpose.SPEED, [padding.unpadded_tokens], when=_is_stateless),
        Sweep(Purpose.SPEED, [alike_padding.alike_padding_once], when=_is_stateless),
        Sweep(Purpose.SPEED, [poolings.picked_tokens_only, poolings.unexpanded_sum]),
        Sweep(Purpose.SPEED, [given_caches.used_rows_of_given_cache], when=_is_stateless),
        Sweep(Purpose.SPEED, [few_queries.unprojected_frames, blended_cache.unblended_cache]),
        Sweep(Purpose.SPEED, [multi_head.flash_attention], when=_is_stateless),
        Sweep(Purpose.SPEED, [packed_attention.packed_projections], when=lambda t: bool(_kernel_mode(t))),
        Sweep(Purpose.SPEED, [rotary.rotary_embedding, unfused_residual]),
        Sweep(Purpose.SPEED, [reshapes.transpose_as_reshape], when=lambda context: context.has_state),
        Sweep(Purpose.SPEED, [channel_scales.folded_channel_scales], when=_is_calibrated),
        *(sweep for mode in quantized.MODES for sweep in _kernel_sweeps(mode)),
        Sweep(Purpose.SPEED, [short_rows.short_weight_rows], when=lambda t: _is_x86(t) and t.has_state),
        Sweep(
            Purpose.STORAGE,
            [convolution.large_convolution_as_matmul],
            when=lambda t: t.is_large and not _is_calibrated(t),
        ),
        Sweep(Purpose.SPEED, [activations.fused_hardswish], when=_is_x86),
        Sweep(Purpose.SPEED, [convolution.two_dimensional], when=_is_x86),
        Sweep(Purpose.SPEED, [convolution.whole_channel_blocks], when=_is_x86),
        # A model with state decodes token by token, so it is judged by its fewest rows; others by their most.
        Sweep(
            Purpose.SPEED,
            [blocked_linear.convolution_rule(dims.low)],
            when=lambda t: _affords_blocked_weights(t) and t.has_state,
        ),
        Sweep(
            Purpose.SPEED,
            [blocked_linear.convolution_rule(dims.high)],
            when=lambda t: _affords_blocked_weights(t) and _is_stateless(t),
        ),
        Sweep(
            Purpose.SPEED,
            [convolution.winograd, blocked_linear.activation_before_transpose],
            when=_affords_blocked_weights,
        ),
    ],
)
