"""Tree ensembles. All trees are walked together, a level at a time."""

from collections.abc import Callable

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import I32, Tensor
from mil2onnx.mil.enums import enum_name
from mil2onnx.mil.types import Array

from ..builder import Builder
from ..registry import lowers
from .classes import class_labels, classified, logistic, of_two_classes, softmax_with_reference
from .forest import EQUAL, GREATER, LESS, MISSING, RELATIONS, Forest, read_forest
from .values import as_result, feature_vector, repeat, vector, zeros

_MOST_UNROLLED_LEVELS = 12  # Deeper trees get a loop, which ends as soon as each has reached a leaf.
_NODES_PER_TURN = 200  # Deciding so many nodes takes no longer than one turn of that loop.
_MOST_DENSE_GROWTH = 4  # Leaves get a value for every output, unless their table would grow more than this.

_TRANSFORMS: dict[str, Callable[[Builder, Tensor], Tensor]] = {
    "NoTransform": lambda b, x: x,
    "Regression_Logistic": logistic,
    "Classification_SoftMax": lambda b, x: b.Softmax(x, axis=0),
    "Classification_SoftMaxWithZeroClassReference": softmax_with_reference,
}


def _leaves(b: Builder, forest: Forest, x: Tensor) -> Tensor:
    """The leaf that each tree ends in."""
    features, thresholds = b.constant(forest.features), b.constant(forest.thresholds)
    successors, x = b.constant(forest.successors.ravel()), b.cast(x, thresholds.dtype)

    def descended(nodes: Tensor) -> Tensor:
        values, bounds = b.Gather(x, b.Gather(features, nodes)), b.Gather(thresholds, nodes)
        relation = b.constant(EQUAL, I32)
        relation = b.Where(b.Less(values, bounds), LESS, relation)
        relation = b.Where(b.Greater(values, bounds), GREATER, relation)
        relation = b.Where(b.IsNaN(values), MISSING, relation)
        return b.Gather(successors, b.Add(b.Mul(nodes, len(RELATIONS)), relation))

    def turn(_: Tensor, nodes: Tensor) -> tuple[Tensor, list[Tensor]]:
        nodes = descended(nodes)
        return b.GreaterOrEqual(b.ReduceMax(nodes, keepdims=0), len(forest.values)), [nodes]

    nodes = b.constant(forest.roots)
    if forest.depth <= _MOST_UNROLLED_LEVELS:
        for _ in range(forest.depth):
            nodes = descended(nodes)
        return nodes
    if len(forest.features) > _NODES_PER_TURN * forest.depth:
        return repeat(b, forest.depth, [nodes], turn)[0]
    # Thin trees: take one step from every node at once, then double the length of the steps.
    jumps = descended(b.constant(np.arange(len(forest.features), dtype=I32)))
    for _ in range((forest.depth - 1).bit_length()):
        jumps = b.Gather(jumps, jumps)
    return b.Gather(jumps, nodes)


def _summed(b: Builder, forest: Forest, leaves: Tensor, base: Array) -> Tensor:
    count, width = forest.values.shape
    if len(base) <= _MOST_DENSE_GROWTH * width:
        dense = zeros((count, len(base)))
        np.add.at(dense, (np.arange(count)[:, None], forest.outputs), forest.values)
        return b.Add(b.ReduceSum(b.Gather(dense, leaves), [0], keepdims=0), base)
    outputs, values = (b.reshape(b.Gather(table, leaves), [-1]) for table in (forest.outputs, forest.values))
    return b.ScatterElements(base, outputs, values, reduction="add")


def _predictions(b: Builder, inputs: list[Tensor]) -> Tensor:
    params = b.operation.params
    ensemble, x = params.treeEnsemble, feature_vector(b, inputs)
    base = vector(ensemble.basePredictionValue, ensemble.numPredictionDimensions, "base values")
    if not base.size:
        raise Mil2OnnxError("it predicts nothing")
    sums = b.constant(base)
    if ensemble.nodes:
        forest = read_forest(ensemble.nodes, min(dims.high(x.size), limits.DIMENSION), len(base))
        sums = _summed(b, forest, _leaves(b, forest, x), base)
    return _TRANSFORMS[enum_name(params, "postEvaluationTransform")](b, sums)


@lowers("classic.treeEnsembleRegressor")
def tree_regressor(b: Builder, inputs: list[Tensor]) -> Tensor:
    return as_result(b, _predictions(b, inputs))


@lowers("classic.treeEnsembleClassifier")
def tree_classifier(b: Builder, inputs: list[Tensor]) -> list[Tensor]:
    params = b.operation.params
    labels, scores = class_labels(params), _predictions(b, inputs)
    is_softmax = enum_name(params, "postEvaluationTransform") == "Classification_SoftMax"
    if len(labels) == 2 and scores.size == 1 and not is_softmax:
        scores = of_two_classes(b, scores)
    return classified(b, labels, scores)
