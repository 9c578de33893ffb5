"""Slices, and reading and writing by index.

Evidence:
- `slice`: pairs over channels. Shapes over width and height, and for an `end` of 0 as the axis's end.
- `gather_nd`: a pair for slices, and the probe for elements.
- `scatter_nd`: the probe, which does not show from which end it counts axes.
"""

from mil2onnx import limits
from mil2onnx.readers.espresso.layer import Layer, translates

from .common import unambiguous_axis

_SLICE_AXES = ("WIDTH_AXIS", "HEIGHT_AXIS", "CHANNEL_AXIS")
_ALONG_AXIS = 2
_INDEX_CHECKS = ("allow_negative_indices", "validate_indices")  # Valid indices give one result either way.


@translates("slice")
def slice_(layer: Layer) -> None:
    """Slices one axis. An end of 0 is the end of the axis."""
    start, end = (layer.integer(key, least=-limits.DIMENSION) for key in ("start", "end"))
    axis = layer.choice("axis", 0, 1, 2)
    layer.widen(axis + 1)
    layer.add("slice", axis=_SLICE_AXES[axis], startIndex=start, endIndex=end or limits.DIMENSION, stride=1)


@translates("gather_nd")
def gather(layer: Layer) -> None:
    layer.require_inputs(2)
    layer.ignore(*_INDEX_CHECKS)
    layer.use_exact_ranks()
    data, indices = layer.values
    if layer.choice("mode", 0, _ALONG_AXIS) == _ALONG_AXIS:
        layer.add("gatherAlongAxis", axis=layer.axis("axis"))
    else:
        layer.add("gather", rank=data.rank + indices.rank - 1, axis=layer.axis("axis"))


@translates("scatter_nd")
def scatter(layer: Layer) -> None:
    layer.choice("mode", _ALONG_AXIS)
    layer.choice("accumulation_mode", 1)
    layer.ignore(*_INDEX_CHECKS)
    layer.use_exact_ranks()
    layer.add("scatterAlongAxis", axis=unambiguous_axis(layer), mode="SCATTER_UPDATE")
