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
    labels = np.ravel(classes)
    b.labels = labels.tolist()
    b.roles.update(zip((variable.name for variable in b.operation.outputs), ("label", "probabilities")))
    scores = b.reshape(probabilities, [1, labels.size])
    return [b.Gather(labels, b.ArgMax(scores, axis=1, keepdims=0)), scores]
