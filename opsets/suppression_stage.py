"""The suppression model that ends a detector's pipeline, after Apple's NonMaximumSuppression.proto."""

from collections.abc import Mapping

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.graph import dims
from mil2onnx.graph.builder import END
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import F32, I64, ElementType, Origin, Tensor
from mil2onnx.mil.model import SuppressionStage

from .builder import Builder


def suppress(
    b: Builder, stage: SuppressionStage, features: Mapping[str, tuple[Tensor, ElementType]]
) -> dict[str, tuple[Tensor, ElementType]]:
    """The rows of the boxes that are kept, most confident first."""
    b.origin = Origin("non_maximum_suppression", "nonMaximumSuppression")
    confidence, coordinates = (
        _matrix(b, features[name][0], name) for name in (stage.confidence_input, stage.coordinates_input)
    )
    dims.same(coordinates.shape[1], 4, "the columns of the coordinates and 4")

    def threshold(name: str, stored: float) -> Tensor:
        return b.reshape(b.cast(features[name][0], F32), [1]) if name in features else b.tensor([stored], F32)

    scores = b.cast(confidence, F32)
    best = b.ReduceMax(scores, [1], keepdims=0)
    passed = b.GreaterOrEqual(best, threshold(stage.confidence_threshold_input, stage.confidence_threshold))
    rows = b.Squeeze(b.NonZero(passed), [0])
    kept = _pick_top(
        b,
        b.Gather(b.cast(coordinates, F32), rows),
        b.Gather(best, rows),
        b.Gather(b.ArgMax(scores, axis=1, keepdims=0), rows) if stage.per_class else None,
        confidence.shape[1],
        threshold(stage.iou_threshold_input, stage.iou_threshold),
    )
    least, most = _row_limits(stage)
    rows = b.slice(b.Gather(rows, kept), 0, 0, END if most is None else most)
    described = {feature.name: feature.dtype for feature in stage.description.signature("").outputs}
    b.labels = stage.labels or b.labels
    results = {}
    for role, name, source, matrix in (
        ("confidence", stage.confidence_output, stage.confidence_input, confidence),
        ("coordinates", stage.coordinates_output, stage.coordinates_input, coordinates),
    ):
        result = b.Pad(b.Gather(matrix, rows), [0, 0, dims.maximum(least - rows.shape[0], 0), 0])
        if least == most:
            result = b.Reshape(result, [least, matrix.shape[1]], allowzero=1)
        b.roles[name] = role
        dtype = described.get(name)
        results[name] = result, dtype.numpy if dtype else features[source][1]
    return results


def _matrix(b: Builder, x: Tensor, name: str) -> Tensor:
    if x.rank < 2 or any(size != 1 for size in x.shape[:-2]):
        raise Mil2OnnxError(
            f"the suppression stage needs a row for each box in '{printable(name)}', which is {x}"
        )
    return b.reshape(x, x.shape[-2:])


def _pick_top(
    b: Builder, boxes: Tensor, scores: Tensor, labels: Tensor | None, classes: Dim, iou: Tensor
) -> Tensor:
    # ONNX suppresses within each row of scores, so each box scores only in the row of its label.
    if labels is None:
        table = b.Unsqueeze(scores, [0])
    else:
        table = b.Where(b.Equal(b.Unsqueeze(b.arange(classes), [1]), labels), scores, float("-inf"))
    (picked,) = b.emit(
        "NonMaxSuppression",
        [b.Unsqueeze(boxes, [0]), b.Unsqueeze(table, [0]), [2**31 - 1], b.Clip(iou, 0, 1), [-3e38]],
        {"center_point_box": 1},
        [(I64, (dims.unknown(), 3))],
    )
    kept = b.Gather(picked, 2, axis=1)
    _, order = b.emit("TopK", [b.Gather(scores, kept), [kept.shape[0]]], {"axis": 0}, 2)
    return b.Gather(kept, order)


def _row_limits(stage: SuppressionStage) -> tuple[int, int | None]:
    """An output's described shape may cap the number of boxes, and ask for rows of zeros up to a least."""
    for feature in stage.description.signature("").outputs:
        shape = feature.shape
        if shape.ranges or (shape.enumerated and all(shape.enumerated)):
            return shape.bounds(0)
        if shape.default and shape.default[0] > 0:
            return shape.default[0], shape.default[0]
    return 0, None
