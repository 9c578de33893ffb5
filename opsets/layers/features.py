"""Between a network's blobs and the features that its description names."""

from collections.abc import Sequence

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, Tensor
from mil2onnx.mil import network
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array

from ..builder import Builder
from ..classify import best_labels
from ..registry import lowers
from .images import merged
from .registry import require_set


def without_ones(shape: Sequence[Dim]) -> list[Dim]:
    return [size for size in shape if size != 1]


def _as_declared(b: Builder, x: Tensor, declared: Sequence[int]) -> Tensor | None:
    """`x` in the declared shape, if only sizes of 1 set the two apart. A flexible size is declared as -1."""
    if -1 not in declared and declared and without_ones(x.shape) == without_ones(declared):
        return b.reshape(x, declared)
    return None


@lowers(network.INPUT)
def network_input(
    b: Builder, x: Tensor, declared: Sequence[int], is_rank_5: bool, is_optional: bool = False
) -> Tensor:
    """An input as its blob. An earlier stage may give other sizes of 1 than this one declares."""
    x = b.cast(x, F32)
    if is_optional and x.shape == (1,):  # The value that fills an input that the pipeline does not offer.
        x = b.Expand(x, [max(size, 1) for size in declared])
    x = _as_declared(b, x, declared) or x
    if not is_rank_5:
        if x.rank != len(declared):
            raise Mil2OnnxError(f"it is declared with rank {len(declared)}, and is given {x}")
        return x
    if len(declared) not in (1, 3, 4):
        raise Mil2OnnxError(f"the rank-5 mapping takes [C] or [C, H, W], not {shape_text(declared)}")
    if len(declared) == 1 and x.rank <= 3:
        x = b.Unsqueeze(x, [-2, -1])
    if not 3 <= x.rank <= 5:
        raise Mil2OnnxError(f"it is declared as {shape_text(declared)}, and is given {x}")
    return b.Unsqueeze(x, list(range(5 - x.rank))) if x.rank < 5 else x


@lowers(network.PREPROCESS)
def preprocess(b: Builder, x: Tensor, scale: float, bias: Array, mean: Array | None = None) -> Tensor:
    x = b.cast(x, F32)
    if mean is not None:
        image = dims.static(x.shape[-3:])
        if image is None or mean.size != np.prod(image):
            raise Mil2OnnxError(f"a meanImage of {mean.size} values does not suit {x}")
        x = b.Sub(x, mean.reshape(image))
    x = b.Mul(x, scale) if scale != 1 else x
    return b.Add(x, bias.reshape(-1, 1, 1)) if bias.any() else x


@lowers(network.OUTPUT)
def network_output(b: Builder, x: Tensor, declared: Sequence[int], is_rank_5: bool, is_image: bool) -> Tensor:
    """A blob as an output. Declared shapes are often wrong, so one is used only if the blob agrees."""
    require_set(x, "this output")
    if is_image:
        return merged(b, x if x.rank >= 3 else b.reshape(x, [1, 1, 1, *x.shape][-3:]))
    if not is_rank_5 or x.rank != 5:
        return x
    if result := _as_declared(b, x, declared):
        return result
    dropped = {1: [0, 1, 3, 4], 2: [0, 1, 2], 3: [0, 1]}.get(len(declared))
    return b.Squeeze(x, dropped) if dropped and all(x.shape[axis] == 1 for axis in dropped) else x


@lowers(network.CLASSIFY)
def network_classify(b: Builder, scores: Tensor, classes: Array) -> list[Tensor]:
    """A classifier's labels and scores, with one of each for each member of a sequence or a batch."""
    require_set(scores, "the scores")
    sizes = (dims.product(scores.shape[axis:]) for axis in range(scores.rank))
    if not classes.size or not any(size == classes.size or not isinstance(size, int) for size in sizes):
        raise Mil2OnnxError(f"the scores, {scores}, do not suit {classes.size} class labels")
    return best_labels(b, b.reshape(scores, [-1, classes.size]), classes)
