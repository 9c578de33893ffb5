import operator

import numpy as np
import pytest

from mil2onnx import Mil2OnnxError
from tests.specifications import BY_STRING, DOUBLE, INT64, STRING, array, model, predictor

COMPARISONS = {
    "BranchOnValueLessThanEqual": operator.le,
    "BranchOnValueLessThan": operator.lt,
    "BranchOnValueGreaterThanEqual": operator.ge,
    "BranchOnValueGreaterThan": operator.gt,
    "BranchOnValueEqual": operator.eq,
    "BranchOnValueNotEqual": operator.ne,
}
# Some differ only as doubles.
VALUES = [-np.inf, -1.0, 0.0, 0.1, np.nextafter(0.1, 1), float(np.float32(0.1)), 1e300, np.inf, np.nan]


def branch(node, true, false, tree=0, feature=0, value=0.0, behaviour="BranchOnValueLessThan", missing=False):
    return {
        "treeId": tree,
        "nodeId": node,
        "nodeBehavior": behaviour,
        "branchFeatureIndex": feature,
        "branchFeatureValue": value,
        "trueChildNodeId": true,
        "falseChildNodeId": false,
        "missingValueTracksTrueChild": missing,
    }


def leaf(node, values, tree=0):
    entries = [{"evaluationIndex": index, "evaluationValue": value} for index, value in values.items()]
    return {"treeId": tree, "nodeId": node, "nodeBehavior": "LeafNode", "evaluationInfo": entries}


def ensemble(nodes, base):
    return {"nodes": nodes, "numPredictionDimensions": len(base), "basePredictionValue": base}


def random_tree(rng, tree, depth, outputs, node=1):
    """Its root is node 1. One side of each branch is short, so that deep trees stay small."""
    if depth == 0:
        return [leaf(node, {int(rng.integers(outputs)): rng.normal()}, tree)]
    behaviour, value = rng.choice(list(COMPARISONS)), rng.choice(VALUES)
    depths = rng.permutation([depth - 1, min(depth - 1, 1)])
    return [
        *random_tree(rng, tree, depths[0], outputs, 2 * node),
        branch(node, 2 * node, 2 * node + 1, tree, rng.integers(3), value, behaviour, rng.random() < 0.5),
        *random_tree(rng, tree, depths[1], outputs, 2 * node + 1),
    ]


def walked(nodes, base, x):
    by_id, sums = {(node["treeId"], node["nodeId"]): node for node in nodes}, np.array(base)
    for tree in {tree for tree, _ in by_id}:
        node = by_id[tree, 1]
        while node["nodeBehavior"] != "LeafNode":
            value = x[node["branchFeatureIndex"]]
            holds = COMPARISONS[node["nodeBehavior"]](value, node["branchFeatureValue"])
            holds = node["missingValueTracksTrueChild"] if np.isnan(value) else holds
            node = by_id[tree, node["trueChildNodeId" if holds else "falseChildNodeId"]]
        for entry in node["evaluationInfo"]:
            sums[entry["evaluationIndex"]] += entry["evaluationValue"]
    return sums


@pytest.mark.parametrize(
    ("count", "depth", "outputs", "target"),
    [(2, 0, 1, "portable"), (30, 4, 2, "cpu"), (9, 17, 1, "portable"), (60, 13, 9, "portable")],
)
def test_every_kind_of_branch_with_doubles_and_missing_values(count, depth, outputs, target):
    rng = np.random.default_rng(depth)
    nodes = [node for tree in range(count) for node in random_tree(rng, 7 * tree, depth, outputs)]
    base = rng.normal(size=outputs)
    trees = ensemble(nodes, base)
    regressor = model("treeEnsembleRegressor", {"x": array(3)}, {"y": array(outputs)}, treeEnsemble=trees)
    predict = predictor(regressor, target=target)
    assert ("Loop" in [node.op_type for node in predict.converted.model.graph.node]) == (count == 60)
    for x in rng.choice(VALUES, (40, 3)):
        np.testing.assert_allclose(predict(x=x)["y"], walked(nodes, base, x), atol=1e-12)


SPLIT = float(np.float32(30.1))  # It is above the double 30.1.


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize(
    ("threshold", "high", "in_fp32"), [(SPLIT, 200, True), (30.1, 200, False), (SPLIT, 200.1, False)]
)
def test_values_are_compared_in_fp32_if_all_numbers_of_the_trees_are(threshold, high, in_fp32, target):
    trees = ensemble([branch(0, 1, 2, value=threshold), leaf(1, {0: 100}), leaf(2, {0: high})], [0.0])
    regressor = model("treeEnsembleRegressor", {"x": DOUBLE}, {"y": DOUBLE}, treeEnsemble=trees)
    predict = predictor(regressor, target=target)
    for x in (30.0, 30.1 - 1e-9, 30.1, SPLIT, 30.2, np.nan):
        seen = float(np.float32(x)) if in_fp32 else x
        assert predict(x=x)["y"].item() == (100 if seen < threshold else high)


def test_a_walk_goes_to_the_end_of_a_long_chain():
    nodes = [leaf(200, {0: -1.0})]
    for level in range(100):
        nodes += [
            branch(2 * level, 2 * level + 1, 2 * level + 2, feature=1, value=level),
            leaf(2 * level + 1, {0: level}),
        ]
    trees = ensemble(nodes, [0.0])
    predict = predictor(
        model("treeEnsembleRegressor", {"a": DOUBLE, "b": INT64}, {"y": DOUBLE}, treeEnsemble=trees)
    )
    assert [predict(a=0, b=b)["y"].item() for b in (-5, 40, 98, 99)] == [0, 41, 99, -1]


@pytest.mark.parametrize(
    ("transform", "scores", "expected"),
    [
        ("NoTransform", [0.75], [0.25, 0.75]),
        ("NoTransform", [0.2, 0.5, 0.3], [0.2, 0.5, 0.3]),
        ("Regression_Logistic", [-np.log(3)], [0.75, 0.25]),
        ("Classification_SoftMax", np.log([1, 2, 5]), [0.125, 0.25, 0.625]),
        ("Classification_SoftMaxWithZeroClassReference", np.log([5, 2]), [0.125, 0.625, 0.25]),
    ],
)
def test_a_classifier_s_transforms(transform, scores, expected):
    labels = ["ant", "bee", "cat"][: len(expected)]
    nodes = [branch(0, 1, 2), leaf(1, {}), leaf(2, dict(enumerate(scores)))]
    classifier = model(
        "treeEnsembleClassifier",
        {"x": DOUBLE},
        {"p": BY_STRING, "label": STRING},
        treeEnsemble=ensemble(nodes, [0.0] * len(scores)),
        postEvaluationTransform=transform,
        stringClassLabels={"vector": labels},
    )
    outputs = predictor(classifier)(x=1)
    np.testing.assert_allclose(outputs["p"], [expected], rtol=1e-14)
    assert outputs["label"].tolist() == [labels[np.argmax(expected)]]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([branch(0, 1, 2), leaf(1, {})], "child that does not exist"),
        ([branch(0, 1, 0), leaf(1, {})], "cycle"),
        ([branch(0, 1, 2), branch(1, 2, 2), leaf(2, {})], "two parents"),
        ([leaf(0, {}), leaf(1, {})], "more than one root"),
        ([leaf(0, {}), leaf(0, {})], "one id"),
        ([branch(0, 1, 1, feature=1), leaf(1, {})], "reads feature 1"),
        ([branch(0, 1, 1, behaviour=9), leaf(1, {})], "nodeBehavior is 9"),
        ([leaf(0, {1: 1.0})], "output 1 of 1"),
    ],
)
def test_broken_trees_are_refused(nodes, message):
    with pytest.raises(Mil2OnnxError, match=message):
        predictor(
            model("treeEnsembleRegressor", {"x": DOUBLE}, {"y": DOUBLE}, treeEnsemble=ensemble(nodes, [0]))
        )
