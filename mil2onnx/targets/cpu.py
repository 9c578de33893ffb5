"""What suits ONNX Runtime's CPU kernels. docs/performance.md has the measurements."""

from collections.abc import Callable

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, Rule, rule
from mil2onnx.passes import (
    attention,
    cached_attention,
    convolution,
    multi_head,
    normalization,
    packed_attention,
    padding,
    quantized,
    rotary,
    unused_rows,
)
from mil2onnx.targets.target import Purpose, Sweep, Target, Tuning

_LEAST_ROWS, _LEAST_WIDTH, _BLOCK = 32, 128, 16


def _as_convolution(b: Rewriter, node: Node, expected_rows: Callable[[Dim], float]) -> Tensor | None:
    x, weight, rows = node[0], node[1], dims.product(node[0].shape[:-1])
    if x.dtype != F32 or x.is_constant or not all(y.is_constant for y in node.operands[1:]):
        return None
    if expected_rows(rows) < _LEAST_ROWS or dims.low(rows) < 1:
        return None
    if min(map(dims.low, weight.shape)) < _LEAST_WIDTH or weight.shape[1] % _BLOCK != 0:
        return None
    # The runtime merges these transposes with its own changes of layout.
    image = b.transpose(b.reshape(x, [1, 1, rows, weight.shape[1]]), [0, 3, 1, 2])
    result = b.Conv(image, b.Unsqueeze(weight, [2, 3]), node.optional(2), kernel_shape=[1, 1])
    return b.reshape(b.transpose(result, [0, 2, 3, 1]), node.output.shape)


def _convolution_rule(expected_rows: Callable[[Dim], float]) -> Rule:
    @rule("Linear")
    def linear_as_convolution(b: Rewriter, node: Node) -> Tensor | None:
        """Runs a linear layer of many rows as a 1x1 convolution, which has a blocked kernel on x86."""
        return _as_convolution(b, node, expected_rows)

    return linear_as_convolution


@rule("Gelu", "Relu")
def activation_before_transpose(b: Rewriter, node: Node) -> Tensor | None:
    """Moves an activation, so that the transposes between two layers run as convolutions cancel."""
    reshape = b.private(node[0], "Reshape")
    transpose = reshape[0].made_by("Transpose") if reshape else None
    if not (transpose and transpose[0].made_by("Conv")):
        return None
    (active,) = b.emit(node.op, [transpose[0]], node.attributes)
    return b.reshape(b.Transpose(active, **transpose.attributes), node.output.shape)


@rule("Add")
def unfused_residual(b: Rewriter, node: Node) -> Tensor | None:
    """Keeps a residual sum from fusing with its layer norm, as the fused CPU kernel is slower."""
    is_normalized = any(user and user.op == "LayerNormalization" for user in b.users(node.output))
    if not is_normalized or node.output.rank != 3 or node.output.dtype != F32:
        return None
    return b.emit("Sum", node.inputs, {}, [(F32, node.output.shape)])[0]


def _kernel_mode(tuning: Tuning) -> quantized.Mode | None:
    options = tuning.options
    if options.expand_weights:
        return None
    return quantized.Mode(
        has_state=tuning.has_state,
        has_batch=options.batch not in (None, 1),
        rounds_activations=options.int8_activations or options.quantize is not None,
        rounds_weights=options.quantize is not None,
    )


def _kernel_sweeps(mode: quantized.Mode) -> list[Sweep]:
    return [
        Sweep(Purpose.SPEED, rules, when=lambda tuning: _kernel_mode(tuning) == mode)
        for rules in (quantized.convolution_rules(mode), quantized.kernel_rules(mode))
    ]


def _is_x86(tuning: Tuning) -> bool:
    return tuning.options.arch == "x86"


def _affords_blocked_weights(tuning: Tuning) -> bool:
    """The blocked kernels work on a second copy of the weights."""
    return _is_x86(tuning) and not tuning.is_large


TARGET = Target(
    own_options=["int8_activations", "quantize"],
    on_caches=[
        Sweep(
            Purpose.SPEED, [cached_attention.group_query_attention], when=lambda t: t.options.layers_caches
        ),
        Sweep(Purpose.SPEED, [unused_rows.visible_keys_only], when=lambda tuning: tuning.has_state),
        Sweep(Purpose.SPEED, [unused_rows.blend_as_write], when=lambda tuning: tuning.has_state),
    ],
    tunable=[
        ["four_bit_matmul", "eight_bit_matmul"],
        ["linear_as_convolution"],
        ["winograd"],
        ["two_dimensional"],
        ["visible_keys_only", "blend_as_write"],
    ],
    finish=cached_attention.with_layered_caches,
    before_fp16=[Sweep(Purpose.SPEED, [attention.grouped_queries, normalization.adaptive_instance_norm])],
    fusions=[
        Sweep(Purpose.SPEED, [padding.unpadded_tokens], when=lambda tuning: not tuning.has_state),
        Sweep(Purpose.SPEED, [multi_head.flash_attention], when=lambda tuning: not tuning.has_state),
        Sweep(Purpose.SPEED, [packed_attention.packed_projections], when=lambda t: bool(_kernel_mode(t))),
        Sweep(Purpose.SPEED, [rotary.rotary_embedding, unfused_residual]),
        *(sweep for mode in quantized.MODES for sweep in _kernel_sweeps(mode)),
        Sweep(Purpose.STORAGE, [convolution.large_convolution_as_matmul], when=lambda t: t.is_large),
        Sweep(Purpose.SPEED, [convolution.two_dimensional], when=_is_x86),
        Sweep(Purpose.SPEED, [convolution.whole_channel_blocks], when=_is_x86),
        # A model with state decodes token by token, so its fewest rows count. For others, their most do.
        Sweep(
            Purpose.SPEED,
            [_convolution_rule(dims.low)],
            when=lambda t: _affords_blocked_weights(t) and t.has_state,
        ),
        Sweep(
            Purpose.SPEED,
            [_convolution_rule(dims.high)],
            when=lambda t: _affords_blocked_weights(t) and not t.has_state,
        ),
        Sweep(
            Purpose.SPEED, [convolution.winograd, activation_before_transpose], when=_affords_blocked_weights
        ),
    ],
)
