"""A classifier's head."""

import numpy as np

from mil2onnx.graph.nodes import Tensor
from mil2onnx.mil.types import Array

from .builder import Builder
from .registry import lowers


@lowers(
    "classify",
    limits="The probabilities are a `[1, classes]` tensor, and their labels are in the metadata.",
)
def classify(b: Builder, probabilities: Tensor, classes: Array) -> list[Tensor]:
    return best_labels(b, b.reshape(probabilities, [1, classes.size]), classes)


def best_labels(b: Builder, scores: Tensor, classes: Array) -> list[Tensor]:
    """A classifier's two results: a label for each row of scores, and the scores."""
    labels = np.ravel(classes)
    b.labels = labels.tolist()
    b.roles.update(zip((variable.name for variable in b.operation.outputs), ("label", "probabilities")))
    return [b.Gather(labels, b.ArgMax(scores, axis=1, keepdims=0)), scores]
