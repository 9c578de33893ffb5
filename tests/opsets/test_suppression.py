import numpy as np
import pytest

from mil2onnx import Mil2OnnxError
from tests.detectors import greedy_suppression
from tests.programs import Input, normal, run_and_compare

OP = "non_maximum_suppression"


def detections(count, dtype):
    """With flipped, repeated and empty boxes, and scores that tie or are -inf."""
    boxes = (normal(3, count, 4) * [1, 1, 3, 3]).astype(dtype)
    scores = (normal(3, count, 3, seed=1) * 2).round().astype(dtype)
    boxes[:, 1:2], boxes[:, 2:3, 2], scores[:, 3:4] = boxes[:, :1], 0, -np.inf
    return boxes, scores


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize(
    ("iou", "least", "most"),
    [(0.2, 1.0, 25), (0.1, -np.inf, 4), (0.5, 99.0, 3), (1.01, -9.0, 20), (0.0, 0.5, 9)],
)
def test_boxes_first(iou, least, most, per_class):
    boxes, scores = detections(20, np.float32)
    run_and_compare(
        OP,
        greedy_suppression(boxes, scores, iou, least, most, per_class),
        opset="ios15",
        boxes=Input(boxes),
        scores=Input(scores),
        iou_threshold=iou,
        score_threshold=least,
        max_boxes=most,
        per_class_suppression=per_class,
    )


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize(
    ("count", "most", "dtype"),
    [(20, 5, np.float32), (20, 30, np.float16), (1, 1, np.float32), (0, 2, np.float32)],
)
def test_boxes_last(count, most, dtype, per_class):
    boxes, scores = detections(count, dtype)
    kept_boxes, kept_scores, indices, _ = greedy_suppression(boxes, scores, 0.25, -np.inf, most, per_class)
    run_and_compare(
        OP,
        (kept_boxes.swapaxes(1, 2), kept_scores.swapaxes(1, 2), indices),
        opset="ios17",
        options={"precision": "source"},
        boxes=Input(boxes.swapaxes(1, 2).copy()),
        scores=Input(scores.swapaxes(1, 2).copy()),
        iou_threshold=dtype(0.25),
        max_boxes=most,
        per_class_suppression=per_class,
    )


def test_a_negative_threshold_is_refused():
    x = normal(1, 4, 4)
    with pytest.raises(Mil2OnnxError, match="cannot be negative"):
        run_and_compare(OP, (x, x, x), boxes=Input(x), scores=Input(x), iou_threshold=-0.1, max_boxes=4)
