"""Layers that reshape, reorder, join, split and repeat.

Evidence:
- `reshape` and `flatten`: pairs for channel first, an exact rank and a computed shape. Shapes for a matrix.
  Channel last is from real models: a classifier reads 10 of 10 digits this way and 2 the other way, and only
  this way keeps an SSD's four coordinates together.
- `split_nd`: pairs show that its keys `begin_N` are sizes. The port for equal parts.
- The probe for `stack_nd` and `tile`, and pairs for the rest.
"""

import math

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.readers.espresso.blobs import FULL_RANK, BlobShape
from mil2onnx.readers.espresso.layer import Layer, translates

_TO_MATRIX = 2


def _order(layer: Layer) -> str:
    return "CHANNEL_LAST" if layer.flag("mode") else "CHANNEL_FIRST"


def _destination(layer: Layer, default: int = 0) -> list[int]:
    return [layer.integer(f"dst_{axis}", default=default, least=-1) for axis in BlobShape._fields]


@translates("reshape")
def reshape(layer: Layer) -> None:
    layer.require_inputs(1, 2)
    layer.choice("version", 0, 1)
    sizes = _destination(layer)
    if len(layer.bottoms) == 2:
        _dynamic_reshape(layer)
    elif rank := min(layer.integer("dst_nd_rank"), FULL_RANK):
        layer.flag("nd_mode")
        if any(size not in (0, 1) for size in sizes[:-rank]) or 0 in sizes[-rank:]:
            raise Mil2OnnxError(f"the sizes {sizes} are not understood with dst_nd_rank {rank}")
        layer.add("reshapeStatic", rank=rank, targetShape=sizes[-rank:])
    else:  # The older layer, which leaves the batch alone.
        layer.choice("dst_n", 0)
        sequence, _, *image = sizes
        layer.widen(FULL_RANK)
        layer.add("reshape", targetShape=[sequence, *image] if sequence else image, mode=_order(layer))


def _dynamic_reshape(layer: Layer) -> None:
    layer.choice("nd_mode", 1)
    layer.blobs.dynamic.update(layer.tops)
    layer.add("reshapeDynamic", rank=math.prod(layer.blobs.shapes[layer.bottoms[1]]))


@translates("flatten")
def flatten(layer: Layer) -> None:
    if layer.choice("mode", 0, 1, _TO_MATRIX) == _TO_MATRIX:
        layer.use_exact_ranks()
        axis = layer.rank if layer.take("nd_axis") == layer.axis_count else layer.axis("nd_axis")
        layer.add("flattenTo2D", rank=2, axis=axis)
    else:
        layer.widen(3)
        layer.add("flatten", mode=_order(layer))


@translates("transpose")
def transpose(layer: Layer) -> None:
    """Reorders axes. Each key names the source of one of the result's axes, counted from the last."""
    last = FULL_RANK - 1
    order = [
        last - layer.choice(f"axis_{name}", *range(FULL_RANK), default=last - axis)
        for axis, name in enumerate(BlobShape._fields)
    ]
    if len(set(order)) < FULL_RANK:
        raise Mil2OnnxError("it names one axis twice")
    first_moved = next((axis for axis, source in enumerate(order) if axis != source), last)
    layer.widen(FULL_RANK - first_moved)
    source = layer.bottoms[0]
    if first_moved == 0 and source not in layer.blobs.stated_ranks and layer.blobs.shapes[source].seq == 1:
        layer.blobs.are_flexible = True  # The file has shapes for one step, and a caller can give several.
    absent = FULL_RANK - layer.rank
    layer.add("transpose", axes=[source - absent for source in order[absent:]])


@translates("expand_dims")
def expand_dims(layer: Layer) -> None:
    layer.use_exact_ranks()
    count = layer.choice("size_of_axes", *range(1, FULL_RANK))
    axes = [layer.axis(f"axes_{index}", layer.axis_count + count) for index in range(count)]
    layer.add("expandDims", rank=layer.rank + count, axes=axes)


@translates("squeeze")
def squeeze(layer: Layer) -> None:
    layer.choice("version", 0, 1)
    layer.use_exact_ranks()
    if layer.flag("squeeze_all"):
        layer.add("squeeze", rank=sum(size != 1 for size in layer.input_shape), squeezeAll=True)
    else:
        count = layer.choice("size_of_axes", *range(1, FULL_RANK + 1))
        axes = [layer.axis(f"axes_{index}") for index in range(count)]
        layer.add("squeeze", rank=layer.rank - count, axes=axes)


@translates("get_shape")
def get_shape(layer: Layer) -> None:
    layer.choice("nd_mode", 1)
    layer.choice("axis", -1)
    layer.use_exact_ranks()
    layer.add("getShape", rank=1)


@translates("concat")
def concat(layer: Layer) -> None:
    layer.widen(max(layer.rank, 3))
    layer.add("concat")


@translates("sequence_concat")
def sequence_concat(layer: Layer) -> None:
    layer.choice("simple_concat", 1)
    layer.widen(FULL_RANK)
    layer.add("concat", sequenceConcat=True)


@translates("general_concat")
def general_concat(layer: Layer) -> None:
    layer.choice("nd_mode", 1)
    layer.add("concatND", axis=layer.axis("axis", max(map(layer.blobs.axis_count, layer.bottoms))))


@translates("stack_nd")
def stack(layer: Layer) -> None:
    layer.use_exact_ranks()
    layer.add("stack", rank=layer.rank + 1, axis=layer.axis("nd_axis", layer.axis_count + 1))


@translates("split_nd")
def split(layer: Layer) -> None:
    """Splits one axis. The keys `begin_N` are sizes; where all are 0, the parts are equal."""
    count = len(layer.tops)
    layer.choice("num_splits", 0, count)
    sizes = [layer.integer(f"begin_{index}") for index in range(count)]
    axis = layer.axis("nd_axis")
    layer.add("splitND", results=count, axis=axis, numSplits=count, splitSizes=sizes if any(sizes) else [])


@translates("tile")
def tile(layer: Layer) -> None:
    layer.require_inputs(1)
    repeats = _destination(layer, default=1)
    if min(repeats) < 1:
        raise Mil2OnnxError(f"the repeats {repeats} are not understood")
    layer.widen(next((FULL_RANK - axis for axis, times in enumerate(repeats) if times != 1), 1))
    layer.add("tile", reps=repeats[-layer.rank :])
