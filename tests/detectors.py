"""A detector's pipeline, suppression in NumPy, and scenes on which runtimes tend to differ."""

import numpy as np
from coremltools.proto import Model_pb2

from tests.examples import coremldata
from tests.programs import main_function, write_program

IOU, LEAST = 0.5, -0.5
SCENES = ("plain", "negative scores", "nothing", "one box", "flat boxes", "flipped boxes")


def compiled_detector(folder, per_class=True, rows=(0, -1), least=0.25):
    """A compiled pipeline: a program that passes scores and boxes on, then suppression."""
    top = folder / "detector.mlmodelc"
    body = "tensor<fp32, [?, 2]> s = identity(x = scores); tensor<fp32, [?, 4]> b = identity(x = boxes);"
    write_program(
        top, main_function("tensor<fp32, [?, 2]> scores, tensor<fp32, [?, 4]> boxes", body, "s, b")
    ).rename(top / "model0")
    stage, whole = Model_pb2.Model(), Model_pb2.ModelDescription()
    settings = stage.nonMaximumSuppression
    settings.confidenceInputFeatureName, settings.coordinatesInputFeatureName = "s", "b"
    settings.confidenceOutputFeatureName, settings.coordinatesOutputFeatureName = "confidence", "coordinates"
    settings.iouThresholdInputFeatureName, settings.confidenceThresholdInputFeatureName = "iou", "least"
    settings.iouThreshold, settings.confidenceThreshold, settings.pickTop.perClass = IOU, least, per_class
    settings.stringClassLabels.vector.extend(["cat", "dog"])
    for name, columns in (("confidence", 2), ("coordinates", 4)):
        ranges = stage.description.output.add(name=name).type.multiArrayType.shapeRange.sizeRanges
        for low, high in (rows, (columns, columns)):
            ranges.add(lowerBound=low, upperBound=high)
    whole.output.extend(stage.description.output)
    for name in ("iou", "least"):
        whole.input.add(name=name).type.doubleType.SetInParent()
    (top / "model1").mkdir()
    (top / "model1/coremldata.bin").write_bytes(coremldata(610, stage))
    (top / "coremldata.bin").write_bytes(coremldata(202, whole))
    return top


def overlap(one, other):
    (a, a_size), (b, b_size) = ((box[:2], abs(box[2:])) for box in (one.astype(float), other.astype(float)))
    sides = np.minimum(a + a_size / 2, b + b_size / 2) - np.maximum(a - a_size / 2, b - b_size / 2)
    shared = sides.clip(0).prod()
    return shared and shared / (a_size.prod() + b_size.prod() - shared)


def greedy_suppression(boxes, scores, iou, least, most, per_class):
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


def scene(name):
    """The scores and boxes of one image. Scores below `LEAST` are not detections."""
    rng = np.random.default_rng(0)
    scores, boxes = rng.random((40, 2), np.float32), rng.random((40, 4), np.float32) + np.float32(0.3)
    if name == "negative scores":
        scores -= 1
        scores[7] = 0
    elif name == "nothing":
        scores -= 2
    elif name == "one box":
        scores[1:] -= 2
    elif name == "flat boxes":
        boxes[::3, 2] = 0
    elif name == "flipped boxes":
        boxes[::3, 2:] *= -1
        boxes[1::3, 2] *= -1
    return scores, boxes


def kept_by_stage(scores, boxes, per_class):
    """The rows that `compiled_detector` keeps at `LEAST`. To it, a box with a negative size has no area."""
    boxes = np.hstack([boxes[:, :2], boxes[:, 2:].clip(0)])
    _, _, (indices,), _ = greedy_suppression(boxes[None], scores[None], IOU, LEAST, len(boxes), per_class)
    return [index for index in indices if index >= 0 and scores[index].max() >= LEAST]
