"""The suppression model that ends a detector's pipeline, after Apple's NonMaximumSuppression.proto."""

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.graph_builder import END
from mil2onnx.graph.nodes import F32, Tensor
from mil2onnx.mil.program import SUPPRESSION_STAGE
from mil2onnx.mil.types import Array

from .builder import Builder
from .registry import lowers
from .selection import ranked
from .suppression import descending_ranks, without_overlaps

_ANY_NUMBER = 2**31 - 1  # Stands for no limit on the number of boxes.


@lowers(SUPPRESSION_STAGE)
def suppress(
    b: Builder,
    confidence: Tensor,
    coordinates: Tensor,
    iou_threshold: Tensor,
    confidence_threshold: Tensor,
    per_class: bool,
    labels: Array,
    least_rows: int,
    most_rows: int | None = None,
) -> list[Tensor]:
    """The rows of the boxes that are kept, most confident first."""
    confidence, coordinates = _matrix(b, confidence, "confidence"), _matrix(b, coordinates, "coordinates")
    dims.same(coordinates.shape[1], 4, "the columns of the coordinates and 4")
    b.labels = np.ravel(labels).tolist() or b.labels
    b.roles.update(zip((variable.name for variable in b.operation.outputs), ("confidence", "coordinates")))

    scores = b.cast(confidence, F32)
    best = b.ReduceMax(scores, [1], keepdims=0)
    passed = b.GreaterOrEqual(best, b.reshape(b.cast(confidence_threshold, F32), [1]))
    rows = b.Squeeze(b.NonZero(passed), [0])
    _, order = ranked(b, b.Gather(best, rows), rows.shape[0], 0)
    rows = b.Gather(rows, order)
    kept = _pick_top(
        b,
        b.Gather(b.cast(coordinates, F32), rows),
        b.Gather(b.ArgMax(scores, axis=1, keepdims=0), rows) if per_class else None,
        confidence.shape[1],
        b.reshape(b.cast(iou_threshold, F32), [1]),
    )
    rows = b.slice(b.Gather(rows, kept), 0, 0, END if most_rows is None else most_rows)
    results = []
    for matrix in (confidence, coordinates):
        result = b.Pad(b.Gather(matrix, rows), [0, 0, dims.maximum(least_rows - rows.shape[0], 0), 0])
        if least_rows == most_rows:
            result = b.Reshape(result, [least_rows, matrix.shape[1]], allowzero=1)
        results.append(result)
    return results


def _matrix(b: Builder, x: Tensor, name: str) -> Tensor:
    if x.rank == 5 and x.shape[2] != 1 and x.shape[4] == 1:  # A NeuralNetwork's [boxes, columns, 1].
        x = b.Squeeze(x, [4])
    if x.rank < 2 or any(size != 1 for size in x.shape[:-2]):
        raise Mil2OnnxError(f"the suppression stage needs a row for each box in its {name}, which is {x}")
    return b.reshape(x, x.shape[-2:])


def _pick_top(b: Builder, boxes: Tensor, labels: Tensor | None, classes: Dim, iou: Tensor) -> Tensor:
    """The places of the boxes that stay, in order. The boxes come best first."""
    centres, sizes = b.split(b.Unsqueeze(boxes, [0]), [2, 2], 2)
    ranks = b.Unsqueeze(descending_ranks(b, boxes.shape[0]), [0])
    labels = b.Unsqueeze(labels, [0]) if labels else None
    ranks = without_overlaps(b, centres, sizes, ranks, labels, classes, b.Clip(iou, 0, 1), _ANY_NUMBER)
    return b.Gather(b.NonZero(ranks), 1)
