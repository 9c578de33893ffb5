"""Layers that reshape, reorder, join and repeat."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import Tensor
from mil2onnx.mil.enums import enum_name
from mil2onnx.mil.shapes import shape_text

from .. import rearranging, shaping
from ..builder import Builder
from .fields import Params
from .images import merged, on_images, parted, require_rank, within_images
from .integers import as_integers, integer_list
from .registry import layer


@layer("copy")
def copy(b: Builder, params: Params, x: Tensor) -> Tensor:
    return x


@layer("getShape")
def get_shape(b: Builder, params: Params, x: Tensor) -> Tensor:
    return shaping.shape(b, x)


@layer("flatten")
@on_images
def flatten(b: Builder, params: Params, x: Tensor) -> Tensor:
    if enum_name(params, "mode") == "CHANNEL_LAST" and x.shape[2:] != (1, 1):
        x = b.move_axis(x, 1, -1)
    return b.reshape(x, [x.shape[0], dims.product(x.shape[1:]), 1, 1])


@layer("reshape", limits="Each member of a batch is reshaped alone.")
def reshape(b: Builder, params: Params, x: Tensor) -> Tensor:
    require_rank(x, 5, 5)
    target: list[Dim] = list(params.targetShape)
    if len(target) not in (3, 4):
        raise Mil2OnnxError(f"targetShape must be 3 or 4 numbers, not {len(target)}")
    steps, batch = x.shape[:2]
    new_steps, channels, height, width = [steps, *target][-4:]
    is_channel_last = enum_name(params, "mode") == "CHANNEL_LAST"
    x = b.move_axis(x, 2, -1) if is_channel_last else x
    image = [height, width, channels] if is_channel_last else [channels, height, width]
    if batch == 1 or new_steps == steps:
        x = b.reshape(x, [new_steps, batch, *image])
    else:
        x = b.move_axis(b.reshape(b.move_axis(x, 1, 0), [batch, new_steps, *image]), 0, 1)
    return b.move_axis(x, -1, 2) if is_channel_last else x


@layer("permute")
def permute(b: Builder, params: Params, x: Tensor) -> Tensor:
    require_rank(x, 5, 5)
    order = list(params.axis) or [0, 1, 2, 3]
    if sorted(order) != [0, 1, 2, 3]:
        raise Mil2OnnxError(f"axis must be a permutation of 0 to 3, not {shape_text(order[:8])}")
    if order[0] == 0:
        return parted(b, b.transpose(merged(b, x), order), x.shape[:2])
    first, *rest = ((0, 2, 3, 4)[axis] for axis in order)
    return b.transpose(x, [first, 1, *rest])


@layer("transpose", limits="Three axes also transpose an image, `[1, C, H, W]`, and give rank 3.")
def transpose(b: Builder, params: Params, x: Tensor) -> Tensor:
    # coremltools writes this where it makes an image of an [H, W, C] input. Later layers expect rank 3.
    if len(params.axes) == 3 and x.rank == 4 and x.shape[0] == 1:
        x = b.Squeeze(x, [0])
    return b.transpose(x, list(params.axes))


@layer("reshapeStatic")
def reshape_static(b: Builder, params: Params, x: Tensor) -> Tensor:
    return b.reshape(x, list(params.targetShape))


@layer("reshapeLike")
def reshape_like(b: Builder, params: Params, x: Tensor, like: Tensor) -> Tensor:
    return b.reshape(x, like.shape)


@layer("reshapeDynamic")
def reshape_dynamic(b: Builder, params: Params, x: Tensor, shape: Tensor) -> Tensor:
    return shaping.reshape(b, x, as_integers(b, shape))


@layer("rankPreservingReshape")
def rank_preserving_reshape(b: Builder, params: Params, x: Tensor) -> Tensor:
    if len(params.targetShape) != x.rank:
        raise Mil2OnnxError(f"targetShape must have the rank of {x}")
    return b.reshape(x, [size or own for size, own in zip(params.targetShape, x.shape)])


@layer("flattenTo2D")
def flatten_to_2d(b: Builder, params: Params, x: Tensor) -> Tensor:
    if not -x.rank <= params.axis <= x.rank:
        raise Mil2OnnxError(f"axis {params.axis} is out of range for rank {x.rank}")
    return rearranging.flatten2d(b, x, params.axis)


@layer("expandDims")
def expand_dims(b: Builder, params: Params, x: Tensor) -> Tensor:
    return shaping.expand_dims(b, x, list(params.axes))


@layer("squeeze", limits="`squeezeAll` is refused where a flexible size may or may not be 1.")
def squeeze(b: Builder, params: Params, x: Tensor) -> Tensor:
    if params.squeezeAll:
        return b.Squeeze(x)
    return b.Squeeze(x, list(params.axes)) if params.axes else x


@layer("concat")
def concat(b: Builder, params: Params, x: Tensor, *others: Tensor) -> Tensor | Sequence[Tensor]:
    if params.sequenceConcat:
        return shaping.concat(b, [x, *others], -5)
    return _concat_channels(b, params, x, *others)


@within_images
def _concat_channels(b: Builder, params: Params, *inputs: Tensor) -> Tensor:
    return shaping.concat(b, list(inputs), -3)


@layer("concatND")
def concat_nd(b: Builder, params: Params, x: Tensor, *others: Tensor) -> Tensor:
    # Create ML's action classifiers join a [1, 1] and a [1], so a lower rank gains leading axes.
    rank = max(each.rank for each in (x, *others))
    parts = [b.reshape(each, [*[1] * (rank - each.rank), *each.shape]) for each in (x, *others)]
    return shaping.concat(b, parts, params.axis, params.interleave)


@layer("stack")
def stack(b: Builder, params: Params, x: Tensor, *others: Tensor) -> Tensor:
    return shaping.stack(b, [x, *others], params.axis)


@layer("split")
@within_images
def split(b: Builder, params: Params, x: Tensor) -> list[Tensor]:
    return shaping.split(b, x, -3, params.nOutputs or len(b.operation.outputs))


@layer("splitND")
def split_nd(b: Builder, params: Params, x: Tensor) -> list[Tensor]:
    # Where the parts cannot be equal, the first ones have an element more.
    axis, count = axis_index(params.axis, x.rank), len(params.splitSizes) or params.numSplits
    if not 0 < count == len(b.operation.outputs):
        raise Mil2OnnxError(f"it has {count} parts, but {len(b.operation.outputs)} outputs")
    shares = [dims.ceil_div(x.shape[axis] - index, count) for index in range(count)]
    return b.split(x, list(params.splitSizes) or shares, axis)


@layer("tile")
def tile(b: Builder, params: Params, x: Tensor, reps: Tensor | None = None) -> Tensor:
    repeats = integer_list(b, reps) if reps else list(params.reps)
    return b.Tile(x, [1] * (x.rank - len(repeats)) + repeats)


@layer("sequenceRepeat")
def sequence_repeat(b: Builder, params: Params, x: Tensor) -> Tensor:
    require_rank(x, 5, 5)
    return b.Tile(x, [params.nRepetitions or 1, 1, 1, 1, 1])


@layer("broadcastToStatic")
def broadcast_to_static(b: Builder, params: Params, x: Tensor) -> Tensor:
    return b.Expand(x, list(params.targetShape))


@layer("broadcastToLike")
def broadcast_to_like(b: Builder, params: Params, x: Tensor, like: Tensor) -> Tensor:
    return b.Expand(x, list(like.shape))


@layer("broadcastToDynamic")
def broadcast_to_dynamic(b: Builder, params: Params, x: Tensor, shape: Tensor) -> Tensor:
    return b.Expand(x, integer_list(b, shape))


@layer("reorganizeData")
@on_images
def reorganize_data(b: Builder, params: Params, x: Tensor) -> Tensor:
    rearrange = {
        "SPACE_TO_DEPTH": rearranging.space_to_depth,
        "DEPTH_TO_SPACE": rearranging.depth_to_space,
        "PIXEL_SHUFFLE": rearranging.pixel_shuffle,
    }[enum_name(params, "mode")]
    return rearrange(b, x, params.blockSize)


@layer("reverse")
def reverse(b: Builder, params: Params, x: Tensor) -> Tensor:
    if len(params.reverseDim) not in (0, x.rank):
        raise Mil2OnnxError(f"reverseDim must have an entry for each axis of {x}")
    axes = [axis for axis, is_reversed in enumerate(params.reverseDim) if is_reversed]
    return rearranging.reverse(b, x, axes if params.reverseDim else None)


@layer("reverseSeq")
def reverse_seq(b: Builder, params: Params, x: Tensor, lengths: Tensor) -> Tensor:
    return rearranging.reverse_sequence(b, x, as_integers(b, lengths), params.sequenceAxis, params.batchAxis)


@layer("slidingWindows")
def sliding_windows(b: Builder, params: Params, x: Tensor) -> Tensor:
    return rearranging.sliding_windows(b, x, params.axis, params.windowSize, params.step or 1)
