"""Standard ops, without the forms that ONNX Runtime's WebGPU provider rejects or gets wrong."""

from typing import Any

from mil2onnx.graph import dims
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import F32, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.passes import attention, other_runtimes, tails, webgpu_branches, webgpu_convolutions
from mil2onnx.targets.sweeps import FOR_ANY_LENGTH
from mil2onnx.targets.target import Purpose, Sweep, Target


@rule("InstanceNormalization")
def centred_instance_norm(b: Rewriter, node: Node) -> Tensor:
    """Writes an instance norm out, as WebGPU's kernel can compute a negative variance."""
    x, axes = b.cast(node[0], F32), list(range(2, node[0].rank))
    scale, shift = (b.Unsqueeze(b.cast(y, F32), [axis - 1 for axis in axes]) for y in node.operands[1:])
    centred = b.Sub(x, b.ReduceMean(x, axes))
    deviation = b.Sqrt(b.Add(b.ReduceMean(b.Mul(centred, centred), axes), node.attributes["epsilon"]))
    return b.cast(b.Add(b.Mul(centred, b.Div(scale, deviation)), shift), node.output.dtype)


@rule("LayerNormalization", concerns=lambda node: len(node.outputs) == 1)
def centred_layer_norm(b: Rewriter, node: Node) -> Tensor:
    """Subtracts the mean before a layer norm, as WebGPU's kernel loses the variance of values far from 0."""
    x, *affine = (b.cast(y, F32) for y in node.operands)
    axes = list(range(axis_index(node.attributes.get("axis", -1), x.rank), x.rank))
    centred = b.Sub(x, b.ReduceMean(x, axes))
    return b.cast(b.LayerNormalization(centred, *affine, **node.attributes), node.output.dtype)


@rule("Conv", "ConvTranspose")
def volume_by_planes(b: Rewriter, node: Node) -> Tensor | None:
    """Computes grouped and transposed 3-D convolutions, which WebGPU rejects, as sums of 2-D ones."""
    x, weight, bias, taps = node[0], node[1], node.optional(2), node[1].shape[2]
    if x.rank != 5 or not isinstance(taps, int) or (node.op == "Conv" and node.attributes["group"] == 1):
        return None
    given: dict[str, Any] = {"strides": (1,) * 3, "dilations": (1,) * 3, "pads": (0,) * 6, **node.attributes}
    stride, dilation, pads = given["strides"][0], given["dilations"][0], given["pads"]
    before, after = pads[0], pads[3]
    flat = {name: sizes[1:] for name, sizes in given.items() if isinstance(sizes, tuple | list)}
    flat |= {"pads": [*pads[1:3], *pads[4:]], "group": given["group"]}

    batch, channels, depth, height, width = node.output.shape
    reach, order = (taps - 1) * dilation, list(range(taps))
    if node.op == "ConvTranspose":
        # In depth it is a plain convolution, with its taps reversed, of planes that have zeros between them.
        x, stride, before, order = _spread_planes(b, x, stride), 1, reach - before, order[::-1]
        after = depth + reach - before - x.shape[2]
    x = b.Pad(x, [0, 0, dims.maximum(before, 0), 0, 0, 0, 0, dims.maximum(after, 0), 0, 0])
    total = None
    for place, tap in enumerate(order):
        first = place * dilation + max(-before, 0)
        planes = b.move_axis(b.slice(x, 2, first, first + (depth - 1) * stride + 1, stride), 2, 1)
        images = b.reshape(planes, [batch * depth, x.shape[1], *x.shape[3:]])
        operands = [images, b.Gather(weight, tap, axis=2), None if total else bias]
        (term,) = b.emit(node.op, operands, flat, [(x.dtype, (batch * depth, channels, height, width))])
        total = b.Add(total, term) if total else term
    assert total is not None
    return b.move_axis(b.reshape(total, [batch, depth, channels, height, width]), 1, 2)


def _spread_planes(b: Rewriter, x: Tensor, stride: int) -> Tensor:
    """`x` with `stride - 1` planes of zeros after each plane."""
    batch, channels, depth, height, width = x.shape
    planes = b.reshape(x, [batch * channels * depth, height * width])
    spread = b.Pad(planes, [0, 0, 0, (stride - 1) * height * width])
    return b.reshape(spread, [batch, channels, depth * stride, height, width])


@rule("Pow")
def flat_power(b: Rewriter, node: Node) -> Tensor | None:
    """Broadcasts a power's operands beforehand, as WebGPU fails to stretch the last axis of a matrix.

    Beside a convolution, the runtime's change of layout can make any axis the last.
    """
    shape = node.output.shape
    if all(x.rank == 0 or x.shape == shape for x in node.operands):
        return None
    if shape in (x.shape for x in node.operands) and any(x.size == 1 for x in node.operands):
        return b.Pow(*(x if x.shape == shape else b.reshape(x, []) for x in node.operands))
    return b.reshape(b.Pow(*(b.reshape(b.Expand(x, list(shape)), [-1]) for x in node.operands)), shape)


TARGET = Target(
    before_fp16=[*FOR_ANY_LENGTH, Sweep(Purpose.SPEED, [attention.grouped_queries])],
    fusions=[
        Sweep(Purpose.SAFETY, rules)
        for rules in ([volume_by_planes, tails.small_odd_result], *webgpu_convolutions.SWEEPS)
    ],
    forms=[
        Sweep(Purpose.SAFETY, [centred_instance_norm, centred_layer_norm, other_runtimes.logarithm_of_zero]),
        Sweep(Purpose.SAFETY, [other_runtimes.backward_slice, flat_power]),
        Sweep(Purpose.SAFETY, [webgpu_branches.branch_ends_on_the_gpu]),
        Sweep(Purpose.SAFETY, [webgpu_branches.unshared_constants]),
    ],
)
