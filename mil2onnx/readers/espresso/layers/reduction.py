"""Reductions, running sums and rankings.

Evidence:
- `reduce`: pairs for a sum and an argmax over channels, and shapes for other image axes. The probe for the
  other modes, and for one axis of an exact rank. Nothing shows whether mode 3 sums before its logarithm.
- `topk`, `argsort` and `cumsum`: the probe. Some layers count axes from the first and some from the last.
  Nothing shows which for `argsort`, or for a `topk` that keeps every element.
"""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.readers.espresso.layer import Layer, translates

from .common import unambiguous_axis

_REDUCTIONS = {
    0: "reduceSum",
    1: "reduceMean",
    2: "reduceProd",
    4: "reduceSumSquare",
    5: "reduceL2",
    8: "reduceL1",
    9: "reduceMax",
    10: "reduceMin",
}
_POSITIONS = {11: "argMax", 12: "argMin"}
_AXES = {0: [-3, -2, -1], 4: [-3]}  # By axis_mode.


@translates("reduce")
def reduce(layer: Layer) -> None:
    mode = layer.choice("mode", *_REDUCTIONS, *_POSITIONS)
    layer.choice("use_version", 1, default=1)
    if layer.flag("nd_mode"):
        if layer.bottoms[0] in layer.blobs.dynamic:
            raise Mil2OnnxError("after a dynamic reshape, nothing shows whether it keeps its axis")
        layer.ignore("axis_mode")
        axes = [layer.axis("nd_axis")]
        keeps_axes = layer.blobs.axis_count(layer.tops[0]) >= layer.axis_count
    else:
        axis_mode = layer.integer("axis_mode")
        axes, keeps_axes = _AXES.get(axis_mode) or _vanished_axes(layer, axis_mode), True
        layer.widen(3)
    rank = layer.rank if keeps_axes else layer.rank - 1
    if mode in _REDUCTIONS:
        layer.add(_REDUCTIONS[mode], rank=rank, axes=axes, keepDims=keeps_axes)
    elif len(axes) == 1:
        layer.add(_POSITIONS[mode], rank=rank, axis=axes[0], removeDim=not keeps_axes)
    else:
        raise Mil2OnnxError(f"mode {mode} is understood only over one axis")


def _vanished_axes(layer: Layer, axis_mode: int) -> list[int]:
    """The axes that the .shape file shows to shrink. One that is 1 already can make no difference."""
    before, after = layer.input_shape, layer.output_shape
    axes = [axis for axis in (-3, -2, -1) if before[axis] > 1 and after[axis] == 1]
    if not axes or (layer.blobs.are_flexible and 1 in before[2:]):
        raise Mil2OnnxError(f"axis_mode {axis_mode} is not understood, and the shapes do not show its axes")
    return axes


@translates("topk")
def top_k(layer: Layer) -> None:
    """Top-k along the axis that shrinks in the .shape file, if one does."""
    layer.require_inputs(1)
    layer.choice("single_axis_topk", 1)
    before, after = layer.input_shape, layer.output_shape
    shrunk = [axis for axis in range(-len(before), 0) if before[axis] != after[axis]]
    axis = shrunk[0] if len(shrunk) == 1 else unambiguous_axis(layer)
    layer.ignore("axis")
    count = layer.integer("num_k", least=1)
    layer.add("topK", results=2, axis=axis, K=count, useBottomK=layer.flag("do_bottomk"))


@translates("argsort")
def argsort(layer: Layer) -> None:
    layer.add("argSort", axis=unambiguous_axis(layer), descending=not layer.flag("ascending"))


@translates("cumsum")
def cumsum(layer: Layer) -> None:
    """A running sum, whose second input is the axis."""
    layer.require_inputs(2)
    layer.use_exact_ranks()
    layer.add("cumSum", rank=layer.values[0].rank)
