"""Convolutions with less arithmetic, or in the shapes that ONNX Runtime's blocked x86 kernels take."""

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes.layout import as_two_dimensional

_CHANNEL_STEP = 4  # The blocked kernels take only multiples of this many input channels.
_LEAST_BLOCKED_CHANNELS = 16
# Below these, moving the data about costs Winograd's method more than it saves.
_LEAST_WINOGRAD_CHANNELS, _LEAST_WINOGRAD_LENGTH = 512, 64


def _is_dense(node: Node) -> bool:
    """Whether a convolution has one group, strides and dilations of 1, and no `auto_pad`."""
    get = node.attributes.get
    return {get("group", 1), *get("strides", ()), *get("dilations", ())} == {
        1
    } and "auto_pad" not in node.attributes


def is_pointwise(node: Node) -> bool:
    return _is_dense(node) and set(node[1].shape[2:]) == {1} and not any(node.attributes.get("pads", ()))


def cropped_afterwards(b: Rewriter, node: Node) -> Tensor:
    """A transposed convolution as one with no padding, and a slice."""
    attributes, count = dict(node.attributes), node[0].rank - 2
    pads, extra = attributes.pop("pads", [0] * 2 * count), attributes.pop("output_padding", [0] * count)
    missing = [max(more - cut, 0) for more, cut in zip(extra, pads[count:])]
    bias = node.optional(2)
    result = b.ConvTranspose(
        node[0], node[1], None if any(missing) else bias, pads=[0] * 2 * count, **attributes
    )
    if any(missing):
        result = b.Pad(result, [0] * (count + 4) + missing)
        result = b.Add(result, b.reshape(bias, [-1] + [1] * count)) if bias else result
    ends = [start + size for start, size in zip(pads, node.output.shape[2:])]
    return b.Slice(result, list(pads[:count]), ends, list(range(2, count + 2)))


def is_one_token(node: Node) -> bool:
    return set(node[0].shape[2:]) == {1}


def as_linear(b: Rewriter, node: Node) -> Tensor:
    """A 1x1 convolution as a linear layer."""
    x, weight, bias = node[0], b.reshape(node[1], node[1].shape[:2]), node.optional(2)
    if is_one_token(node):
        return b.reshape(b.Linear(b.reshape(x, x.shape[:2]), weight, bias), node.output.shape)
    return b.move_axis(b.Linear(b.move_axis(x, 1, -1), weight, bias), -1, 1)


@rule("Conv")
def large_convolution_as_matmul(b: Rewriter, node: Node) -> Tensor | None:
    """Runs a large model's 1x1 convolutions as matrix products, whose weights ONNX Runtime holds once."""
    x, weight, bias = node[0], node[1], node.optional(2)
    if not (is_pointwise(node) and weight.is_constant and x.dtype == F32):
        return None
    if is_one_token(node):
        return as_linear(b, node)
    columns = b.reshape(x, [*x.shape[:2], dims.product(x.shape[2:])])
    product = b.MatMul(b.reshape(weight, weight.shape[:2]), columns)
    return b.reshape(b.Add(product, b.Unsqueeze(bias, [1])) if bias else product, node.output.shape)


@rule("Add")
def summed_layers(b: Rewriter, node: Node) -> Tensor | None:
    """Folds the sum of two layers of one input into one, as for a palette and its sparse outliers."""
    first, second = (b.private(x, "Conv", "Linear") for x in node.operands)
    if not (first and second and first is not second and first.op == second.op and node.output.is_float):
        return None
    if (
        first[0] is not second[0]
        or first[1].shape != second[1].shape
        or first.attributes != second.attributes
    ):
        return None
    if not all(x.is_constant for x in first.operands[1:] + second.operands[1:]):
        return None

    def total(one: Tensor | None, other: Tensor | None) -> Tensor | None:
        if one is None or other is None:
            return one or other
        # In fp32, as the provider that folds constants has no fp16 arithmetic.
        return b.cast(b.Add(b.cast(one, F32), b.cast(other, F32)), one.dtype)

    operands = [first[0], total(first[1], second[1]), total(first.optional(2), second.optional(2))]
    return b.emit(first.op, operands, first.attributes)[0]


@rule("Conv")
def convolved_before_upsampling(b: Rewriter, node: Node) -> Tensor | None:
    """Puts a 1x1 convolution before nearest-neighbour upsampling, where it has fewer pixels."""
    squeeze = b.private(node[0], "Squeeze")
    resize = b.private(squeeze[0] if squeeze else node[0], "Resize")
    stored = resize and resize.optional(2)
    if not (
        resize and stored and stored.load and resize.attributes["mode"] == "nearest" and is_pointwise(node)
    ):
        return None
    if "axes" in resize.attributes or resize.optional(1):
        return None
    x, scales = resize[0], stored.load().tolist()
    if x.rank != 4 or node[0].shape[:2] != x.shape[:2] or scales[:2] != [1, 1] or min(scales) < 1:
        return None
    if squeeze is None:
        return b.Resize(
            b.Conv(x, *node.inputs[1:], **node.attributes), *resize.inputs[1:], **resize.attributes
        )
    if node[0].rank != 3 or 1 not in resize.output.shape[2:]:
        return None
    small = b.Conv(b.reshape(x, [*x.shape[:2], x.shape[2] * x.shape[3]]), *node.inputs[1:], **node.attributes)
    return b.Squeeze(
        b.Resize(b.Unsqueeze(small, [2]), None, [1.0, 1.0, 1.0, max(scales)], **resize.attributes), [2]
    )


def _suits_blocks(node: Node) -> bool:
    channels = node[1].shape[:2]
    is_wide = node.attributes["group"] > 1 or min(map(dims.low, channels)) >= _LEAST_BLOCKED_CHANNELS
    return node[0].dtype == F32 and all(x.is_constant for x in node.operands[1:]) and is_wide


@rule("Conv")
def two_dimensional(b: Rewriter, node: Node) -> Tensor | None:
    """Runs a 1-D convolution as a 2-D one, which has a blocked kernel on x86."""
    return as_two_dimensional(b, node) if node[0].rank == 3 and _suits_blocks(node) else None


@rule("Conv")
def whole_channel_blocks(b: Rewriter, node: Node) -> Tensor | None:
    """Pads a convolution's input channels to the multiple that the blocked x86 kernel needs."""
    missing = -node[1].shape[1] % _CHANNEL_STEP
    if node[0].rank != 4 or missing == 0 or node.attributes["group"] != 1 or not _suits_blocks(node):
        return None
    x, weight = (b.Pad(y, [0, 0, 0, 0, 0, missing, 0, 0]) for y in node.operands[:2])
    return b.Conv(x, weight, node.optional(2), **node.attributes)


@rule("Conv")
def winograd(b: Rewriter, node: Node) -> Tensor | None:
    """Computes wide three-tap convolutions with a third fewer products, by Winograd's F(2, 3).

    Its weights take a third more memory.
    """
    x, weight, bias, (*lead, length) = node[0], node[1], node.optional(2), node.output.shape
    if (
        weight.shape[2:] != (1, 3)
        or lead[2] != 1
        or x.shape[2] != 1
        or not (_is_dense(node) and _suits_blocks(node))
    ):
        return None
    if (
        min(map(dims.low, weight.shape[:2])) < _LEAST_WINOGRAD_CHANNELS
        or dims.high(length) < _LEAST_WINOGRAD_LENGTH
    ):
        return None
    pairs, before = dims.ceil_div(length, 2), node.attributes.get("pads", (0, 0))[1]
    x = b.Pad(x, [0, 0, 0, before, 0, 0, 0, 2 * pairs + 2 - before - x.shape[3]])
    # Even and odd places part by one large transpose: slices with a step, or many small ones, are slow.
    planes = b.reshape(b.transpose(b.reshape(x, [-1, 2]), [1, 0]), [2 * x.shape[0], x.shape[1], 1, pairs + 1])
    d0, d1, d2, d3 = (
        b.Slice(planes, [odd * x.shape[0], ahead], [(odd + 1) * x.shape[0], ahead + pairs], [0, 3])
        for ahead in (0, 1)
        for odd in (0, 1)
    )
    g0, g1, g2 = (b.Gather(weight, [tap], axis=3) for tap in range(3))
    ends = b.Add(g0, g2)
    m0, m3 = b.Conv(b.Sub(d0, d2), g0), b.Conv(b.Sub(d3, d1), g2)
    m1 = b.Conv(b.Add(d1, d2), b.Mul(b.Add(ends, g1), 0.5), bias)
    m2 = b.Conv(b.Sub(d2, d1), b.Mul(b.Sub(ends, g1), 0.5))
    planes = b.Concat(b.Add(b.Add(m1, m2), m0), b.Add(b.Sub(m1, m2), m3), axis=0)
    woven = b.reshape(b.transpose(b.reshape(planes, [2, -1]), [1, 0]), [*lead, 2 * pairs])
    return b.slice(woven, 3, 0, length)
