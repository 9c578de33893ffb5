import numpy as np
import pytest

from mil2onnx import Mil2OnnxError
from tests.programs import Input, normal, run_and_compare

OP = "non_maximum_suppression"


def overlap(one, other):
    (a, a_size), (b, b_size) = ((box[:2], abs(box[2:])) for box in (one.astype(float), other.astype(float)))
    sides = np.minimum(a + a_size / 2, b + b_size / 2) - np.maximum(a - a_size / 2, b - b_size / 2)
    shared = sides.clip(0).prod()
    return shared and shared / (a_size.prod() + b_size.prod() - shared)


def reference(boxes, scores, iou, least, most, per_class):
    indices = np.full((len(boxes), most), -1, np.int32)
    for row, image, table in zip(indices, boxes, scores):
        best, labels, kept = table.max(1), table.argmax(1) * per_class, []
        for i in np.argsort(-best, kind="stable"):
            is_hidden = any(labels[i] == labels[j] and overlap(image[i], image[j]) > iou for j in kept)
            if not kept or (best[i] >= least and not is_hidden):
                kept.append(i)
        row[: len(kept)] = kept[:most]
    rows = [np.zeros((len(x), most, x.shape[2]), x.dtype) for x in (boxes, scores)]
    for image, slot in np.argwhere(indices >= 0):
        rows[0][image, slot], rows[1][image, slot] = (x[image, indices[image, slot]] for x in (boxes, scores))
    return *rows, indices, (indices >= 0).sum(1, np.int32)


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
        reference(boxes, scores, iou, least, most, per_class),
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
    kept_boxes, kept_scores, indices, _ = reference(boxes, scores, 0.25, -np.inf, most, per_class)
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
