"""Activations, arithmetic, reductions and normalisations."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.networks import check, check_each, floats, layer, random

X, Z = random(2, 1, 3, 4, 5), random(2, 1, 3, 4, 5, seed=1)
T = torch.from_numpy(X)
PER_CHANNEL = np.float32([0.5, -2, 3]).reshape(3, 1, 1)
FRACTIONS = np.tanh(X) * 0.9


def test_activations():
    slopes = floats(PER_CHANNEL)
    expected = {
        "linear": ({"alpha": -1, "beta": 2}, 2 - X),
        "ReLU": ({}, X.clip(0)),
        "leakyReLU": ({"alpha": 0.1}, functional.leaky_relu(T, 0.1)),
        "thresholdedReLU": ({"alpha": X.flat[0]}, np.where(X.flat[0] <= X, X, 0)),
        "PReLU": ({"alpha": slopes}, np.where(X < 0, X * PER_CHANNEL, X)),
        "tanh": ({}, np.tanh(X)),
        "scaledTanh": ({"alpha": 2, "beta": 3}, 2 * np.tanh(3 * X)),
        "sigmoid": ({}, T.sigmoid()),
        "sigmoidHard": ({"alpha": 0.3, "beta": 0.4}, (0.3 * X + 0.4).clip(0, 1)),
        "ELU": ({"alpha": 0.5}, functional.elu(T, 0.5)),
        "softsign": ({}, functional.softsign(T)),
        "softplus": ({}, functional.softplus(T)),
        "parametricSoftplus": ({"alpha": floats([2]), "beta": slopes}, 2 * np.log1p(np.exp(PER_CHANNEL * X))),
    }
    cases = [("activation", "x", {name: fields}, y) for name, (fields, y) in expected.items()]
    cases += [
        ("clampedReLU", "x", {"alpha": 0.2, "beta": 1}, functional.leaky_relu(T, 0.2).clamp(max=1)),
        ("clampedReLU", "x", {"beta": 1}, X.clip(0, 1)),
        ("gelu", "x", {"mode": "SIGMOID_APPROXIMATION"}, T * (1.702 * T).sigmoid()),
        ("softmax", "x", {}, T.softmax(2)),
        ("softmaxND", "x", {"axis": -1}, T.softmax(4)),
    ]
    check_each(cases, x=X)


def test_functions_of_one_blob():
    names = [
        "sin",
        "cos",
        "tan",
        "sinh",
        "cosh",
        "tanh",
        "asin",
        "acos",
        "atan",
        "asinh",
        "atanh",
        "erf",
        "exp2",
    ]
    names += ["ceil", "floor", "round", "sign"]
    cases = [(name, "x", {}, getattr(torch, name)(torch.from_numpy(FRACTIONS))) for name in names]
    moved = 2 * FRACTIONS + 3
    unary = {
        "SQRT": np.sqrt(moved),
        "RSQRT": (moved + 0.5) ** -0.5,
        "INVERSE": 1 / (moved + 0.5),
        "POWER": moved**2.5,
        "EXP": np.exp(moved),
        "LOG": np.log(moved + 0.5),
        "ABS": moved,
        "THRESHOLD": moved.clip(2.5),
    }
    fields = {"scale": 2, "shift": 3, "epsilon": 0.5, "alpha": 2.5}
    cases += [("unary", "x", {"type": name, **fields}, y) for name, y in unary.items()]
    cases += [("unary", "x", {"type": "ABS"}, abs(FRACTIONS)), ("acosh", "large", {}, np.arccosh(moved))]
    check_each(cases, x=FRACTIONS, large=moved)


def test_arithmetic_and_logic():
    row, mask = np.float32([1, 2, 3, 4, 5]), (Z > 0) * np.float32(0.5)
    cases = [
        ("add", "x", {"alpha": 2}, X + 2),
        ("add", "x z x", {"alpha": 2}, 2 * X + Z),
        ("multiply", "x", {"alpha": 0}, 0 * X),
        ("multiply", "x z", {}, X * Z),
        ("average", "x z z", {}, (X + 2 * Z) / 3),
        ("max", "x z", {}, np.maximum(X, Z)),
        ("min", "x z", {}, np.minimum(X, Z)),
        ("subtractBroadcastable", "x row", {}, X - row),
        ("divideBroadcastable", "x row", {}, X / row),
        ("powBroadcastable", "row x", {}, row**X),
        ("floorDivBroadcastable", "x row", {}, X // row),
        ("modBroadcastable", "x row", {}, np.fmod(X, row)),
        ("lessThan", "x", {"alpha": 0.5}, X < 0.5),
        ("greaterEqual", "x z", {}, X >= Z),
        ("notEqual", "mask", {}, mask != 0),
        ("logicalXor", "mask x", {}, mask == 0),
        ("logicalNot", "mask", {}, mask == 0),
        ("whereBroadcastable", "mask x row", {}, np.where(mask, X, row)),
        ("clip", "x", {"minVal": -1}, X.clip(-1, 0)),
        ("bias", "x", {"shape": [1, 4, 5], "bias": floats(Z[0, 0, 0])}, X + Z[0, 0, 0]),
        (
            "scale",
            "x",
            {
                "shapeScale": [3],
                "scale": floats(PER_CHANNEL),
                "hasBias": True,
                "shapeBias": [1],
                "bias": floats(7),
            },
            X * PER_CHANNEL + 7,
        ),
    ]
    check_each(cases, x=X, z=Z, row=row, mask=mask)


@pytest.mark.parametrize(("name", "axes"), [("CHW", (2, 3, 4)), ("HW", (3, 4)), ("C", 2), ("H", 3), ("W", 4)])
def test_the_old_reductions(name, axes):
    x, over = 1 + FRACTIONS / 2, {"axis": axes, "keepdims": True}
    expected = {
        "SUM": x.sum(**over),
        "AVG": x.mean(**over),
        "PROD": x.prod(**over),
        "LOGSUM": np.log(x + 1e-6).sum(**over),
        "SUMSQUARE": (x * x).sum(**over),
        "L1": abs(x).sum(**over),
        "L2": np.sqrt((x * x).sum(**over)),
        "MAX": x.max(**over),
        "MIN": x.min(**over),
    } | ({"ARGMAX": x.argmax(**over)} if len(name) == 1 else {})
    check_each([("reduce", "x", {"mode": mode, "axis": name}, y) for mode, y in expected.items()], x=x)


def test_reductions_and_rankings():
    cases = [
        ("reduceSum", "x", {"reduceAll": True, "axes": [0]}, X.sum()),
        ("reduceLogSumExp", "x", {"axes": [0, -1], "keepDims": True}, T.logsumexp((0, 4), True)),
        ("argMin", "x", {"axis": -2, "removeDim": True}, X.argmin(3)),
        ("argSort", "x", {"axis": 4, "descending": True}, np.argsort(-X)),
        ("cumSum", "x two", {"excludeFinalSum": True}, X.cumsum(2) - X),
        ("whereNonZero", "two", {}, [[0]]),
    ]
    check_each(cases, x=X, two=2)
    values, indices = T.topk(2, 3, largest=False)
    check(layer("topK", "x k", "y i", axis=3, K=1, useBottomK=True), {"y": values, "i": indices}, x=X, k=2)


def test_normalisations():
    images, gamma, beta = T[:, 0], torch.tensor([0.5, -2, 3]), torch.tensor([1.0, 2, 3])
    affine = {"channels": 3, "gamma": floats(gamma), "beta": floats(beta)}
    stored = affine | {"mean": floats(gamma), "variance": floats(beta)}
    computed = affine | {"computeMeanVar": True}
    expected = [
        ("batchnorm", stored, functional.batch_norm(images, gamma, beta, gamma, beta)),
        ("batchnorm", computed, functional.batch_norm(images, None, None, gamma, beta, training=True)),
        (
            "batchnorm",
            computed | {"instanceNormalization": True},
            functional.instance_norm(images, None, None, gamma, beta),
        ),
        ("mvn", {"normalizeVariance": True}, functional.instance_norm(images, eps=1e-6)),
        (
            "mvn",
            {"normalizeVariance": True, "acrossChannels": True},
            functional.layer_norm(images, (3, 4, 5)),
        ),
        ("mvn", {}, images - images.mean((2, 3), True)),
        ("l2normalize", {}, functional.normalize(images, dim=(1, 2, 3))),
        ("lrn", {"localSize": 3, "alpha": 2, "beta": 0.7}, functional.local_response_norm(images, 3, 2, 0.7)),
        (
            "layerNormalization",
            {"normalizedShape": [4, 5], "eps": 0.1, "gamma": floats(Z[0, 0, 0]), "beta": floats(Z[0, 0, 1])},
            functional.layer_norm(images, (4, 5), *torch.from_numpy(Z[0, 0, :2]), eps=0.1),
        ),
    ]
    check_each([(kind, "x", fields, y[:, None]) for kind, fields, y in expected], x=X)
