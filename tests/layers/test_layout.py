"""Layers that move, pick and make elements."""

import numpy as np
import onnx
import torch

from tests.detectors import greedy_suppression
from tests.networks import (
    array,
    assert_close,
    check,
    check_each,
    constant,
    converted,
    edges,
    flexible,
    floats,
    layer,
    network,
    random,
    runner,
)

X, M = random(2, 3, 4, 2, 6), random(4, 5)
LAST = X.transpose(0, 1, 3, 4, 2)


def test_rank_5_layouts():
    by_member = X.swapaxes(0, 1).reshape(3, 4, 6, 2, 2).swapaxes(0, 1)
    shuffled = torch.pixel_shuffle(torch.from_numpy(X), 2)
    cases = [
        ("flatten", "x", {}, X.reshape(2, 3, 48, 1, 1)),
        ("flatten", "x", {"mode": "CHANNEL_LAST"}, LAST.reshape(2, 3, 48, 1, 1)),
        ("reshape", "x", {"targetShape": [3, -1, 2]}, X.reshape(2, 3, 3, 8, 2)),
        (
            "reshape",
            "x",
            {"targetShape": [3, 8, 2], "mode": "CHANNEL_LAST"},
            np.moveaxis(LAST.reshape(2, 3, 8, 2, 3), 4, 2),
        ),
        ("reshape", "x", {"targetShape": [4, 6, 2, 2]}, by_member),
        ("permute", "x", {"axis": [3, 1, 2, 0]}, X.transpose(4, 1, 2, 3, 0)),
        ("permute", "x", {"axis": [0, 3, 1, 2]}, X.transpose(0, 1, 4, 2, 3)),
        ("concat", "x x", {}, np.concatenate([X, X], 2)),
        ("concat", "x x", {"sequenceConcat": True}, np.concatenate([X, X])),
        ("sequenceRepeat", "x", {"nRepetitions": 2}, np.concatenate([X, X])),
        ("reorganizeData", "x", {"mode": "PIXEL_SHUFFLE", "blockSize": 2}, shuffled),
        ("slice", "x", {"axis": "WIDTH_AXIS", "startIndex": 1, "endIndex": -1, "stride": 2}, X[..., 1:-1:2]),
        ("crop", "x", {"cropAmounts": edges(1, 0, 2, 1)}, X[..., 1:, 2:-1]),
        ("crop", "x small", {"offset": [1, 2]}, X[..., 1:2, 2:5]),
        (
            "padding",
            "x",
            {"reflection": {}, "paddingAmounts": edges(1, 0, 2, 3)},
            np.pad(X, [(0, 0)] * 3 + [(1, 0), (2, 3)], "reflect"),
        ),
        ("loadConstant", "", {"shape": [1, 4, 5], "data": floats(M)}, M[None, None, None]),
    ]
    check_each(cases, x=X, small=random(1, 1, 1, 1, 3))
    check(layer("split", "x", "y z", nOutputs=2), {"y": X[:, :, :2], "z": X[:, :, 2:]}, x=X)


def test_any_rank_layouts():
    strided = {"beginIds": [0, 3], "beginMasks": [True, False], "endIds": [0, 0], "endMasks": [True, True]}
    cases = [
        ("transpose", "m", {"axes": [1, 0]}, M.T),
        ("reshapeStatic", "m", {"targetShape": [-1, 2]}, M.reshape(10, 2)),
        ("reshapeDynamic", "m shape", {}, M.reshape(2, 10)),
        ("rankPreservingReshape", "x", {"targetShape": [0, -1, 0, 1, 1]}, X.reshape(2, 36, 4, 1, 1)),
        ("flattenTo2D", "x", {"axis": -2}, X.reshape(24, 12)),
        ("expandDims", "m", {"axes": [0, -1]}, M[None, ..., None]),
        ("squeeze", "one", {"squeezeAll": True}, 1),
        ("concatND", "m m", {"axis": -1, "interleave": True}, M.repeat(2, 1)),
        ("stack", "m m", {"axis": 1}, np.stack([M, M], 1)),
        ("tile", "m", {"reps": [2]}, np.tile(M, 2)),
        ("broadcastToDynamic", "one shape", {}, np.ones((2, 10))),
        ("reverse", "m", {"reverseDim": [False, True]}, M[:, ::-1]),
        ("slidingWindows", "m", {"axis": 1, "windowSize": 3, "step": 2}, np.stack([M[:, :3], M[:, 2:]], 1)),
        ("sliceStatic", "m", strided | {"strides": [-2, 1]}, M[::-2, 3:]),
        ("sliceStatic", "m", strided | {"strides": [1, 1], "squeezeMasks": [False, True]}, M[:, 3]),
        ("sliceBySize", "m one", {"axis": 1, "size": 3}, M[:, 1:4]),
        (
            "constantPad",
            "m",
            {"padAmounts": [6, 0, 0, 3], "padToGivenOutputSizeMode": True, "value": 7},
            np.pad(M, [(2, 0), (0, 0)], constant_values=7),
        ),
        ("upperTriangular", "m", {"k": -1}, np.triu(M, -1)),
        ("matrixBandPart", "m", {"numLower": -1, "numUpper": 1}, np.tril(M, 1)),
    ]
    check_each(cases, x=X, m=M, shape=[2, 10], one=1)
    check(layer("splitND", "x", "a b c", axis=0, numSplits=3), dict(zip("abc", np.array_split(M, 3))), x=M)


def test_the_mixed_ranks_that_end_an_action_classifier():
    check(layer("concatND", "x rest", axis=0), [[4], [-1]], x=[[4]], rest=[-1])
    check(layer("softmax"), torch.tensor(M).softmax(-1).numpy(), x=M)


def test_a_slice_with_strides_and_masks_that_come_at_run_time():
    bounds = {"begin": [3, 1], "end": [0, 4], "strides": [-1, 2], "from_edge": [0, 1], "to_edge": [1, 0]}
    check(layer("sliceDynamic", " ".join(["x", *bounds])), M[3::-1, :4:2], x=M, **bounds)


def test_indexing():
    rows, updates = np.array([3, 0]), random(2, 5)
    added, put, largest = M.copy(), M.copy(), M.copy()
    added[rows] += updates
    put[3, 0] = 9
    order = np.argsort(M)
    np.put_along_axis(largest, order, np.maximum(np.take_along_axis(M, order, 1), M), 1)
    cases = [
        ("gather", "m rows", {"axis": -1}, M[:, rows]),
        ("gatherND", "m rows", {}, M[3, 0]),
        ("gatherAlongAxis", "m order", {"axis": 1}, np.sort(M)),
        ("scatter", "m rows updates", {"mode": "SCATTER_ADD"}, added),
        ("scatterND", "m rows nine", {}, put),
        ("scatterAlongAxis", "m order m", {"axis": 1, "mode": "SCATTER_MAX"}, largest),
        (
            "oneHot",
            "rows",
            {"oneHotVectorSize": 3, "axis": -1, "onValue": 5, "offValue": -1},
            [[-1, -1, -1], [5, -1, -1]],
        ),
        ("fillDynamic", "shape", {"value": 2}, np.full((2, 3), 2)),
        ("rangeStatic", "", {"startValue": 1, "endValue": 2, "stepSizeValue": 0.25}, np.arange(1, 2, 0.25)),
        ("rangeDynamic", "nine", {"stepSizeValue": 2}, np.arange(0, 9, 2)),
    ]
    check_each(cases, m=M, rows=rows, order=order, updates=updates, nine=9, shape=[2, 3])


def test_random_draws_have_their_distributions():
    layers = [
        layer("randomNormalStatic", "", "normal", outputShape=[4000], mean=3, stdDev=2, seed=1),
        layer("randomUniformLike", "normal", "uniform", minVal=4, maxVal=6, seed=1),
        layer("getShape", "normal", "shape"),
        layer("randomBernoulliDynamic", "shape", "coin", prob=0.2, seed=1),
        layer("categoricalDistribution", "x", "drawn", numSamples=4000, temperature=0.5, seed=1),
    ]
    drawn = runner(network(layers, {"x": array(2)}, "normal uniform coin drawn"))(x=[0.25, 0.75])
    means = [drawn[name].mean() for name in ("normal", "uniform", "coin", "drawn")]
    np.testing.assert_allclose([*means, drawn["normal"].std()], [3, 5, 0.2, 0.9, 2], rtol=0.1)


def test_suppression_with_thresholds_that_come_at_run_time():
    boxes, scores = abs(random(2, 12, 4)) + 0.5, abs(random(2, 12, 3))
    expected = dict(zip("bsin", greedy_suppression(boxes, scores, 0.2, 0.9, 5, True)))
    suppress = layer(
        "NonMaximumSuppression", "boxes scores iou least most", "b s i n", perClassSuppression=True
    )
    check(suppress, expected, boxes=boxes, scores=scores, iou=0.2, least=0.9, most=5)


def test_a_flexible_size_is_followed_through_arithmetic_in_floats():
    layers = [
        layer("getShape", "x", "shape"),
        constant("factors", [2, 1]),
        constant("two", 2),
        layer("multiplyBroadcastable", "shape factors", "doubled"),
        layer("floorDivBroadcastable", "doubled two", "halved"),
        layer("fillDynamic", "halved", "y", value=1),
    ]
    model = network(layers, {"x": flexible((1, 9), 6)})
    assert_close(runner(model)(x=random(5, 6))["y"], np.ones((5, 3)))
    rows, columns = onnx.load_from_string(converted(model)).graph.output[0].type.tensor_type.shape.dim
    assert (rows.dim_param, columns.dim_value) == ("x_dim0", 3)
