"""Non-maximum suppression. A box has one score and one class: those of its best class."""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, I64, Tensor

from .builder import Builder
from .gather import gather
from .padding import padded
from .registry import lowers
from .selection import ranked

_LIMITS = "Of boxes with equal scores the first wins, and a negative `iou_threshold` is refused"


def descending_ranks(b: Builder, count: Dim) -> Tensor:
    """Scores for boxes that come best first: from `count` down to 1."""
    return b.cast(b.Sub(count, b.arange(count)), F32)


def without_overlaps(
    b: Builder,
    centres: Tensor,
    sizes: Tensor,
    ranks: Tensor,
    labels: Tensor | None,
    classes: Dim,
    iou: Tensor,
    most: Dim,
) -> Tensor:
    """`ranks`, which is [images, boxes], with 0 for each box that a better one of its label suppresses.

    Ranks stand in for scores, as they have no ties and are never negative, which OpenCV refuses. A rank of 0
    leaves a box out. The search stops at `most` boxes of each label.
    """
    # A box with no area overlaps nothing, but OpenCV takes any two of them for the same box.
    has_area = b.And(*(b.Greater(b.Gather(sizes, side, axis=2), 0) for side in (0, 1)))
    table = b.Unsqueeze(b.Where(has_area, ranks, 0), [1])
    if labels:
        # ONNX suppresses within each row of scores, so each box scores only in the row of its label.
        table = b.Where(b.Equal(b.Unsqueeze(labels, [1]), b.Unsqueeze(b.arange(classes), [1])), table, 0)
    reach = b.Mul(sizes, 0.5)
    corners = b.Concat(b.Sub(centres, reach), b.Add(centres, reach), axis=2)
    (picked,) = b.emit(
        "NonMaxSuppression", [corners, table, [most], iou, [0.5]], results=[(I64, (dims.unknown(), 3))]
    )
    image_and_place = b.Gather(picked, [0, 2], axis=1)
    stays = b.ScatterND(b.cast(b.Not(has_area), F32), image_and_place, b.full(picked.shape[:1], 1, F32))
    return b.Mul(stays, ranks)


def _survivors(
    b: Builder, boxes: Tensor, scores: Tensor, iou: Tensor, least: Tensor | None, most: Dim, per_class: bool
) -> Tensor:
    """For each image, the indices of the boxes that stay, best first, and then -1 up to `most`."""
    if boxes.rank != 3 or scores.rank != 3:
        raise Mil2OnnxError(f"the boxes and scores must have rank 3, and are {boxes} and {scores}")
    if not (iou.scalar() or 0) >= 0 or dims.high(most) < 1:
        raise Mil2OnnxError("iou_threshold cannot be negative, and max_boxes must be positive")
    _, count, classes = scores.shape
    scores = b.cast(scores, F32)
    best, order = ranked(b, b.ReduceMax(scores, [2], keepdims=0), count, 1)
    ranks = b.Expand(descending_ranks(b, count), list(best.shape))
    if least is not None:
        ranks = b.Where(b.Or(b.GreaterOrEqual(best, least), b.Equal(b.arange(count), 0)), ranks, 0)
    labels = b.GatherElements(b.ArgMax(scores, axis=2, keepdims=0), order, axis=1) if per_class else None
    centres, sizes = b.split(gather(b, b.cast(boxes, F32), order, 1, 1), [2, 2], 2)
    # Flipped boxes have negative sizes.
    ranks = without_overlaps(b, centres, b.Abs(sizes), ranks, labels, classes, b.Min(b.Max(iou, 0), 1), most)

    best_ranks, first = ranked(b, ranks, dims.minimum(count, most), 1)
    indices = b.Where(b.Greater(best_ranks, 0), b.GatherElements(order, first, axis=1), -1)
    return padded(b, indices, [0, most - indices.shape[1]], value=b.tensor(-1))


def _rows(b: Builder, x: Tensor, indices: Tensor) -> Tensor:
    """The rows of `x` at `indices`, with a row of zeros for an index of -1."""
    return gather(b, padded(b, x, [0, 1, 0, 0]), indices, axis=1, batch_dims=1)


def surviving_boxes(
    b: Builder, boxes: Tensor, scores: Tensor, iou: Tensor, least: Tensor, most: Dim, per_class: bool
) -> list[Tensor]:
    """The kept boxes' coordinates, scores, indices and number. The best stays even if below `least`."""
    indices = _survivors(b, boxes, scores, iou, least, most, per_class)
    counts = b.ReduceSum(b.cast(b.GreaterOrEqual(indices, 0), I64), [1], keepdims=0)
    return [_rows(b, boxes, indices), _rows(b, scores, indices), indices, counts]


@lowers("non_maximum_suppression", limits=f"{_LIMITS}; a score equal to `score_threshold` passes.")
def non_maximum_suppression(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    score_threshold: float,
    max_boxes: int,
    per_class_suppression: bool = False,
) -> list[Tensor]:
    iou, least = b.tensor([iou_threshold]), b.tensor([score_threshold])
    return surviving_boxes(b, boxes, scores, iou, least, max_boxes, per_class_suppression)


@lowers("non_maximum_suppression", since="ios17", limits=f"{_LIMITS}.")
def non_maximum_suppression_boxes_last(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    max_boxes: int,
    per_class_suppression: bool = False,
) -> list[Tensor]:
    boxes, scores = (b.transpose(x, [0, 2, 1]) for x in (boxes, scores))
    indices = _survivors(b, boxes, scores, b.tensor([iou_threshold]), None, max_boxes, per_class_suppression)
    return [*(b.transpose(_rows(b, x, indices), [0, 2, 1]) for x in (boxes, scores)), indices]
