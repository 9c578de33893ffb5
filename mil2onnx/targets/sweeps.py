"""The order of all sweeps: those that every target has, with a target's own among them."""

from mil2onnx.graph.rewrite import Rule
from mil2onnx.passes import (
    activations,
    attention,
    cache_writes,
    channels_last,
    composites,
    convolution,
    first_frames,
    guards,
    half,
    half_kernels,
    index_checks,
    kernels,
    long_sums,
    masks,
    normalization,
    padding,
    relative_positions,
    reshapes,
    softmax,
    split_heads,
    tails,
    unpacking,
    weights,
)
from mil2onnx.targets.target import Purpose, Storage, Sweep, Target

_READINGS = (
    softmax.log_softmax,
    masks.other_triangle,
    masks.mask_product,
    masks.mask_difference,
    masks.wholly_masked_row,
)
_RECOGNITION = (
    attention.written_out_attention,
    attention.attention_with_heads_in_batch,
    normalization.written_out_norm,
    normalization.norm_weights,
    activations.written_out_relu6,
    activations.written_out_clip,
    activations.written_out_hardswish,
    activations.uniform_prelu,
    convolution.convolved_before_upsampling,
    convolution.summed_layers,
    cache_writes.merged_slices,
)
_USUAL_LAYOUT = (
    (attention.transposed_attention, split_heads.joined_attention, normalization.mirrored_rms_norm),
    (channels_last.channels_last,),
    (normalization.written_out_norm, normalization.norm_weights),
)


def _with_length(*rules: Rule) -> list[Sweep]:
    return [Sweep(Purpose.SPEED, [rule], when=lambda t: t.options.length is not None) for rule in rules]


FOR_SHORT_SOUND = _with_length(relative_positions.relative_shift_as_lookup, first_frames.heard_frames_only)
# For the targets that otherwise leave padding alone. A file that takes any length is mostly padding inside.
FOR_ANY_LENGTH = [
    *_with_length(attention.otherwise_masked_attention),
    *FOR_SHORT_SOUND,
    *_with_length(padding.unpadded_tokens),
]


def normal_form(keeps_layout: bool = False) -> list[Sweep]:
    """The first sweeps, after which the many spellings of a transformer are one."""
    layout = [] if keeps_layout else [Sweep(Purpose.SPEED, rules) for rules in _USUAL_LAYOUT]
    return [
        Sweep(Purpose.SPEED, [softmax.written_out_softmax]),
        Sweep(Purpose.MEANING, _READINGS, for_speed=_RECOGNITION),
        *layout,
    ]


def sweeps_of(target: Target) -> list[Sweep]:
    fp16_rules = [masks.finite_half_mask, *half.RULES]
    if not target.norms_accumulate_in_fp32:
        fp16_rules.append(half.widen_instance_norm)
    return [
        *normal_form(target.suits_neural_engine_layout),
        Sweep(Purpose.SAFETY, [index_checks.checked_indices]),
        *target.on_caches,
        Sweep(
            Purpose.SPEED, [attention.uniform_fill, attention.unexpanded_mask, cache_writes.forwarded_read]
        ),
        Sweep(Purpose.SPEED, [cache_writes.scattered_once]),
        *target.before_fp16,
        Sweep(Purpose.SAFETY, fp16_rules, when=lambda context: context.keeps_fp16),
        Sweep(Purpose.SAFETY, [long_sums.long_attention]),  # Before a target can fuse it.
        *target.fusions,
        Sweep(Purpose.SAFETY, tails.RULES),
        Sweep(Purpose.SAFETY, long_sums.RULES),
        Sweep(Purpose.SAFETY, () if target.kernels_compute_in_fp32 else half_kernels.RULES),
        Sweep(Purpose.EXPANSION, composites.ARITHMETIC),
        Sweep(
            Purpose.STORAGE,
            [weights.store_dense_in_source_type],
            when=lambda context: context.storage == Storage.DENSE,
        ),
        Sweep(
            Purpose.STORAGE,
            [weights.gather_before_widening],
            when=lambda context: not context.options.expand_weights,
        ),
        Sweep(
            Purpose.STORAGE,
            [weights.store_dense],
            when=lambda context: context.storage == Storage.EXPANDED,
        ),
        Sweep(Purpose.EXPANSION, unpacking.RULES),
        Sweep(Purpose.SAFETY, kernels.RULES),
        *target.forms,
        Sweep(Purpose.SAFETY, guards.GUARDS, for_speed=[reshapes.constant_reshape, *target.last_rules]),
        *target.after_guards,
    ]
