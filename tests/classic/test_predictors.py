"""Linear models, support vector machines and nearest neighbours."""

import itertools
import math

import numpy as np
import pytest

from mil2onnx import Mil2OnnxError
from tests.programs import normal
from tests.specifications import BY_INTEGER, BY_STRING, DOUBLE, INT64, STRING, array, model, predictor

pytestmark = pytest.mark.filterwarnings("ignore::mil2onnx.Mil2OnnxWarning")
X = normal(12, 4, dtype=float)
LABELS = [30, 10, 20, 5]
KERNELS = {
    "linearKernel": ({}, lambda v, x: v @ x),
    "rbfKernel": ({"gamma": 0.3}, lambda v, x: np.exp(-0.3 * ((v - x) ** 2).sum(1))),
    "polyKernel": ({"degree": 3, "c": 0.7, "gamma": 0.3}, lambda v, x: (0.3 * v @ x + 0.7) ** 3),
    "sigmoidKernel": ({"c": 0.7, "gamma": 0.3}, lambda v, x: np.tanh(0.3 * v @ x + 0.7)),
}


def logistic(x):
    return 1 / (1 + np.exp(-x))


def probit(x):
    return np.array([(1 + math.erf(each / math.sqrt(2))) / 2 for each in x])


def linear(rows):
    weights, offsets = normal(rows, 4, dtype=float), normal(rows, dtype=float)
    return {"weights": [{"value": row} for row in weights], "offset": offsets}, X @ weights.T + offsets


@pytest.mark.parametrize(
    ("transform", "link", "tolerance"),
    [("NoTransform", np.positive, 1e-14), ("Logit", logistic, 1e-14), ("Probit", probit, 3e-7)],
)
def test_glm_regressor(transform, link, tolerance):
    params, scores = linear(2)
    predict = predictor(
        model("glmRegressor", {"x": array(4)}, {"y": array(2)}, postEvaluationTransform=transform, **params)
    )
    for x, score in zip(X, scores):
        np.testing.assert_allclose(predict(x=x)["y"], link(score), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("rows", "encoding", "transform", "weigh"),
    [
        (1, "OneVsRest", "Logit", lambda s: np.append(1 - logistic(s), logistic(s))),
        (1, "ReferenceClass", "Probit", lambda s: np.append(1 - probit(s), probit(s))),
        (3, "OneVsRest", "Logit", logistic),
        (3, "ReferenceClass", "Logit", lambda s: np.append(1, np.exp(s))),
    ],
)
def test_glm_classifier(rows, encoding, transform, weigh):
    params, scores = linear(rows)
    labels = LABELS[: len(weigh(scores[0]))]
    params |= {
        "classEncoding": encoding,
        "postEvaluationTransform": transform,
        "int64ClassLabels": {"vector": labels},
    }
    predict = predictor(model("glmClassifier", {"x": array(4)}, {"label": INT64, "p": BY_INTEGER}, **params))
    for x, score in zip(X, scores):
        outputs, expected = predict(x=x), weigh(score) / weigh(score).sum()
        np.testing.assert_allclose(
            outputs["p"], [expected], atol=3e-7 if transform == "Probit" else 1e-14, rtol=0
        )
        assert outputs["label"].tolist() == [labels[expected.argmax()]]


def test_weights_that_do_not_fit_the_input_are_refused():
    with pytest.raises(Mil2OnnxError, match="inputs and of weights differ: 3 and 4"):
        predictor(model("glmRegressor", {"x": array(3)}, {"y": DOUBLE}, **linear(1)[0]))


def support_vectors(count, is_sparse=False):
    vectors = np.maximum(normal(count, 4, dtype=float, seed=1), 0)
    if not is_sparse:
        return {"denseSupportVectors": {"vectors": [{"values": row} for row in vectors]}}, vectors
    rows = [
        [{"index": index + 1, "value": value} for index, value in enumerate(row) if value] for row in vectors
    ]
    return {"sparseSupportVectors": {"vectors": [{"nodes": row} for row in rows]}}, vectors


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("kernel", KERNELS)
def test_support_vector_regressor(kernel, is_sparse):
    (params, vectors), alpha = support_vectors(6, is_sparse), normal(6, dtype=float)
    settings, function = KERNELS[kernel]
    params |= {"kernel": {kernel: settings}, "coefficients": {"alpha": alpha}, "rho": 0.4}
    predict = predictor(model("supportVectorRegressor", {"x": array(4)}, {"y": DOUBLE}, **params))
    for x in X:
        np.testing.assert_allclose(
            predict(x=x)["y"], [alpha @ function(vectors, x) - 0.4], atol=1e-13, rtol=0
        )


def machine(counts):
    """A classifier's parameters, and for each row of X the decision of each pair of classes."""
    pairs, starts = list(itertools.combinations(range(len(counts)), 2)), np.cumsum([0, *counts])
    params, vectors = support_vectors(sum(counts))
    alpha, rho = normal(len(counts) - 1, sum(counts), dtype=float), normal(len(pairs), dtype=float) / 4
    params |= {
        "kernel": {"linearKernel": {}},
        "numberOfSupportVectorsPerClass": counts,
        "coefficients": [{"alpha": row} for row in alpha],
        "rho": rho,
        "int64ClassLabels": {"vector": LABELS[: len(counts)]},
    }

    def part(x, row, own):
        mine = slice(starts[own], starts[own + 1])
        return alpha[row, mine] @ vectors[mine] @ x

    return params, [
        {(i, j): part(x, j - 1, i) + part(x, i, j) - r for (i, j), r in zip(pairs, rho)} for x in X
    ]


@pytest.mark.parametrize("counts", [[2, 3], [2, 3, 1, 2]])
def test_support_vector_votes(counts):
    params, decisions = machine(counts)
    predict = predictor(model("supportVectorClassifier", {"x": array(4)}, {"label": INT64}, **params))
    votes = [np.bincount([i if value > 0 else j for (i, j), value in each.items()]) for each in decisions]
    assert [predict(x=x)["label"].item() for x in X] == [LABELS[each.argmax()] for each in votes]


@pytest.mark.parametrize(("counts", "tolerance"), [([2, 3], 1e-14), ([2, 3, 1, 2], 3e-3)])
def test_support_vector_probabilities(counts, tolerance):
    """Against the exact solution of the coupling problem, which LIBSVM's iteration only approaches."""
    (params, decisions), classes = machine(counts), len(counts)
    slopes, offsets = -1 - np.arange(len(decisions[0])) / 9, normal(len(decisions[0]), dtype=float) / 4
    outputs = {"label": INT64, "p": BY_INTEGER}
    predict = predictor(
        model("supportVectorClassifier", {"x": array(4)}, outputs, probA=slopes, probB=offsets, **params)
    )
    for x, each in zip(X, decisions):
        r = np.zeros((classes, classes))
        for ((i, j), value), slope, offset in zip(each.items(), slopes, offsets):
            r[i, j] = 1 / (1 + np.exp(slope * value + offset))
            r[j, i] = 1 - r[i, j]
        system = np.pad(np.diag((r**2).sum(0)) - r * r.T, (0, 1), constant_values=1)
        system[-1, -1] = 0
        expected, got = np.linalg.solve(system, np.eye(classes + 1)[-1])[:-1], predict(x=x)
        np.testing.assert_allclose(got["p"], [expected], atol=tolerance, rtol=0)
        assert got["label"].item() == LABELS[expected.argmax()]


def neighbours(samples, labels, count, **params):
    return model(
        "kNearestNeighborsClassifier",
        {"x": array(2, dtype="FLOAT32")},
        {"label": STRING, "p": BY_STRING},
        nearestNeighborsIndex={"numberOfDimensions": 2, "floatSamples": [{"vector": row} for row in samples]},
        numberOfNeighbors={"defaultValue": count},
        stringClassLabels={"vector": labels},
        **params,
    )


@pytest.mark.parametrize(
    ("weighting", "count", "x", "expected"),
    [
        ("uniformWeighting", 3, [0, 0], [1 / 3, 2 / 3, 0]),
        ("uniformWeighting", 9, [0, 0], [1 / 4, 2 / 4, 1 / 4]),
        ("inverseDistanceWeighting", 3, [0, 0], [1 / 1.000001, 1 / 4.000001 + 1 / 8.000001, 0]),
        ("inverseDistanceWeighting", 3, [9, 9], [0, 1 / 98.000001 + 1 / 130.000001, 1e6]),
    ],
)
def test_nearest_neighbours(weighting, count, x, expected):
    samples = [[1, 0], [0, 2], [9, 9], [2, 2]]
    outputs = predictor(neighbours(samples, ["b", "a", "c", "a"], count, **{weighting: {}}))(x=x)
    np.testing.assert_allclose(outputs["p"][0], np.divide(expected, sum(expected)))
    assert outputs["label"].item() == "bac"[np.argmax(expected)]


def test_nearest_neighbours_without_samples_give_the_default():
    outputs = predictor(neighbours([], [], 3, defaultStringLabel="unknown"))(x=[1, 2])
    assert (outputs["label"].tolist(), outputs["p"].tolist()) == (["unknown"], [[1]])
