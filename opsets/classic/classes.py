"""From scores to probabilities, and from those to a classifier's outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F64, I64, Tensor

from ..builder import Builder
from ..classify import best_labels


def class_labels(params: Any) -> list[Any]:
    labels = list(params.stringClassLabels.vector or params.int64ClassLabels.vector)
    if not labels:
        raise Mil2OnnxError("it has no class labels")
    return labels


def logistic(b: Builder, x: Tensor) -> Tensor:
    """1 / (1 + exp(-x)). ONNX Runtime's Sigmoid loses the digits of a small result."""
    return b.Reciprocal(b.Add(b.Exp(b.Neg(x)), 1))


def of_two_classes(b: Builder, second: Tensor) -> Tensor:
    """Both probabilities, from that of the second class."""
    return b.Concat(b.Sub(1, second), second, axis=0)


def softmax_with_reference(b: Builder, scores: Tensor) -> Tensor:
    """A softmax in which the first class has no score of its own, and gets 0."""
    return b.Softmax(b.Concat(np.zeros(1, F64), scores, axis=0), axis=0)


def classified(b: Builder, labels: Sequence[Any], scores: Tensor) -> list[Tensor]:
    """The first label with the highest score, and the scores if the model has an output for them."""
    dims.same(scores.size, len(labels), "the numbers of scores and of class labels")
    b.roles.clear()  # Those of an earlier stage's outputs would no longer match the labels.
    classes = np.array(labels, object if isinstance(labels[0], str) else I64)
    return best_labels(b, b.reshape(scores, [1, len(labels)]), classes)[: len(b.operation.outputs)]
