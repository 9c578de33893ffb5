"""Non-maximum suppression. A box has one score and one class: those of its best class."""

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, I64, Tensor

from .builder import Builder
from .gather import gather
from .padding import padded
from .registry import lowers
from .selection import ranked

_LIMITS = "Of boxes with equal scores the first wins, and a negative `iou_threshold` is refused"


def _corners(b: Builder, boxes: Tensor) -> Tensor:
    """Given corners and not centres, ONNX also handles negative sizes, which flipped boxes have."""
    centres, sizes = b.split(b.cast(boxes, F32), [2, 2], 2)
    reach = b.Mul(sizes, 0.5)
    return b.Concat(b.Sub(centres, reach), b.Add(centres, reach), axis=2)


def _survivors(
    b: Builder, boxes: Tensor, scores: Tensor, iou: float, least: float | None, most: int, per_class: bool
) -> Tensor:
    """For each image, the indices of the boxes that stay, best first, and then -1 up to `most`."""
    if boxes.rank != 3 or scores.rank != 3:
        raise Mil2OnnxError(f"the boxes and scores must have rank 3, and are {boxes} and {scores}")
    if not iou >= 0 or most < 1:
        raise Mil2OnnxError("iou_threshold cannot be negative, and max_boxes must be positive")
    _, count, classes = scores.shape
    scores = b.cast(scores, F32)
    best, order = ranked(b, b.ReduceMax(scores, [2], keepdims=0), count, 1)

    # ONNX gets ranks for scores, counting down to 1, which settles ties and frees 0 to mean "left out".
    places = b.arange(count)
    ranks = b.Expand(b.cast(b.Sub(count, places), F32), list(best.shape))
    if least is not None:
        ranks = b.Where(b.Or(b.GreaterOrEqual(best, least), b.Equal(places, 0)), ranks, 0)
    table = b.Unsqueeze(ranks, [1])
    if per_class:
        labels = b.GatherElements(b.ArgMax(scores, axis=2, keepdims=0), order, axis=1)
        table = b.Where(b.Equal(b.Unsqueeze(labels, [1]), b.Unsqueeze(b.arange(classes), [1])), table, 0)
    (picked,) = b.emit(
        "NonMaxSuppression",
        [gather(b, _corners(b, boxes), order, 1, 1), table, [most], [min(iou, 1.0)], [0.5]],
        results=[(I64, (dims.unknown(), 3))],
    )

    image_and_place = b.Gather(picked, [0, 2], axis=1)
    stays = b.ScatterND(b.full(best.shape, 0, F32), image_and_place, b.full(picked.shape[:1], 1, F32))
    is_box, first = ranked(b, stays, dims.minimum(count, most), 1)
    indices = b.Where(b.Greater(is_box, 0), b.GatherElements(order, first, axis=1), -1)
    return padded(b, indices, [0, most - indices.shape[1]], value=b.tensor(-1))


def _rows(b: Builder, x: Tensor, indices: Tensor) -> Tensor:
    """An index of -1 finds the row of zeros added here."""
    return gather(b, padded(b, x, [0, 1, 0, 0]), indices, axis=1, batch_dims=1)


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
    """The best box stays even if it is below the threshold."""
    indices = _survivors(b, boxes, scores, iou_threshold, score_threshold, max_boxes, per_class_suppression)
    counts = b.ReduceSum(b.cast(b.GreaterOrEqual(indices, 0), I64), [1], keepdims=0)
    return [_rows(b, boxes, indices), _rows(b, scores, indices), indices, counts]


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
    indices = _survivors(b, boxes, scores, iou_threshold, None, max_boxes, per_class_suppression)
    return [*(b.transpose(_rows(b, x, indices), [0, 2, 1]) for x in (boxes, scores)), indices]
