"""The k-nearest-neighbours classifier."""

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, F64, I32, Tensor

from ..builder import Builder
from ..registry import lowers
from ..selection import ranked
from .classes import class_labels, classified
from .values import feature_vector, matrix

_LEAST_DISTANCE = 1e-6  # Core ML adds this to each squared distance before it takes the inverse.


@lowers("classic.kNearestNeighborsClassifier")
def nearest_neighbours(b: Builder, inputs: list[Tensor]) -> list[Tensor]:
    params = b.operation.params
    stored = params.nearestNeighborsIndex.floatSamples
    if not stored:  # An app adds the samples on the device.
        if (default := params.WhichOneof("DefaultClassLabel")) is None:
            raise Mil2OnnxError("it has no samples, and no default label")
        b.notices.append("the nearest-neighbours model has no samples, so it always gives its default label")
        return classified(b, [getattr(params, default)], b.constant([1], F64))
    samples, sample_labels = matrix([each.vector for each in stored], "samples", F32), class_labels(params)
    count = min(params.numberOfNeighbors.defaultValue, len(samples))
    if count < 1 or len(sample_labels) != len(samples):
        raise Mil2OnnxError("it needs at least one neighbour, and a label for each sample")
    x = b.cast(feature_vector(b, inputs), F32)
    dims.same(x.size, samples.shape[1], "the sizes of the input and of the samples")
    distances = b.ReduceSumSquare(b.Sub(samples, x), [1], keepdims=0)
    distances, nearest = ranked(b, distances, count, 0, ascending=True)

    numbers = {label: number for number, label in enumerate(dict.fromkeys(sample_labels))}
    classes = b.Gather(np.array([numbers[label] for label in sample_labels], I32), nearest)
    is_member = b.Equal(np.arange(len(numbers), dtype=I32)[:, None], classes)
    votes = b.ReduceSum(b.Where(is_member, _weights(b, b.cast(distances, F64)), 0), [1], keepdims=0)
    return classified(b, list(numbers), b.Div(votes, b.ReduceSum(votes, keepdims=1)))


def _weights(b: Builder, distances: Tensor) -> Tensor:
    if not b.operation.params.HasField("inverseDistanceWeighting"):
        return b.full(distances.shape, 1, F64)
    return b.Div(1, b.Add(distances, _LEAST_DISTANCE))
