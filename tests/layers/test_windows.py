"""Convolutions, pooling, resizing and matrix products."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from mil2onnx import Mil2OnnxError
from tests.networks import check, check_each, edges, floats, layer, random

X = random(2, 4, 6, 7)
T = torch.from_numpy(X)


def tensor(*shape):
    return torch.from_numpy(random(*shape))


def test_convolutions():
    w, bias = tensor(6, 2, 3, 3), tensor(6)
    fields = {"outputChannels": 6, "kernelChannels": 2, "nGroups": 2, "hasBias": True, "bias": floats(bias)}
    stored = fields | {"weights": floats(w)}

    def conv(pad, **more):
        return functional.conv2d(functional.pad(T, pad), w, bias, groups=2, **more)

    valid = {"valid": {"paddingAmounts": edges(1, 0, 2, 3)}, "dilationFactor": [2, 1]}
    top_left = {"same": {"asymmetryMode": "TOP_LEFT_HEAVY"}, "stride": [2, 2]}
    cases = [
        ("convolution", "x", stored | valid, conv((2, 3, 1, 0), dilation=(2, 1))),
        ("convolution", "x", stored | {"same": {}, "stride": [2, 2]}, conv((1, 1, 0, 1), stride=2)),
        ("convolution", "x", stored | top_left, conv((1, 1, 1, 0), stride=2)),
        ("convolution", "x w", fields | {"valid": {}}, conv((0, 0, 0, 0))),
    ]
    check_each(cases, x=X, w=w.numpy())


def test_deconvolutions():
    w = tensor(4, 3, 3, 3)
    fields = {"outputChannels": 6, "kernelChannels": 4, "nGroups": 2, "stride": [2, 2], "weights": floats(w)}
    fields["isDeconvolution"] = True
    whole = functional.conv_transpose2d(T, w, stride=2, groups=2)
    padded = {"valid": {"paddingAmounts": edges(1, 1, 1, 1)}}
    cases = [
        ("convolution", "x", fields | padded, whole[..., 1:-1, 1:-1]),
        ("convolution", "x", fields | padded | {"outputShape": [12, 14]}, whole[..., 1:, 1:]),
        ("convolution", "x", fields | {"same": {}}, whole[..., :-1, :-1]),
        ("convolution", "x", fields | {"same": {}, "outputShape": [11, 14]}, whole[..., 1:-1, :-1]),
    ]
    check_each(cases, x=X)
    with pytest.raises(Mil2OnnxError, match="outputShape, .5, 5., is smaller"):
        check(layer("convolution", **fields, valid={}, outputShape=[5, 5]), whole, x=X)


def test_three_dimensions():
    x, w = tensor(1, 4, 3, 4, 5), tensor(4, 2, 2, 2, 2)
    sizes = {
        prefix + axis: size
        for prefix, size in (("kernel", 2), ("stride", 1))
        for axis in ("Depth", "Height", "Width")
    }
    fields = sizes | {"dilationDepth": 1, "dilationHeight": 1, "dilationWidth": 2, "weights": floats(w)}
    fields |= {"inputChannels": 4, "outputChannels": 4, "nGroups": 2}
    how = {"groups": 2, "dilation": (1, 1, 2)}
    cases = [
        (
            "convolution3d",
            "x",
            fields | {"customPaddingBack": 1},
            functional.conv3d(functional.pad(x, (0, 0, 0, 0, 0, 1)), w, **how),
        ),
        ("convolution3d", "x", fields | {"isDeconvolution": True}, functional.conv_transpose3d(x, w, **how)),
        ("pooling3d", "x", sizes | {"paddingType": "VALID"}, functional.max_pool3d(x, 2, 1)),
        ("pooling3d", "x", sizes | {"type": "AVERAGE"}, functional.avg_pool3d(x, 2, 1)),
        ("globalPooling3d", "x", {"type": "AVERAGE"}, x.mean((2, 3, 4), True)),
    ]
    check_each(cases, x=x.numpy())


def test_pooling():
    padded = {"type": "AVERAGE", "valid": {"paddingAmounts": edges(1, 1, 1, 1)}}
    caffe = {"stride": [2, 2], "includeLastPixel": {}}
    sparse = {"kernelSize": [3, 1], "stride": [2, 4], "includeLastPixel": {"paddingAmounts": [1, 0]}}
    expected = [
        (padded, functional.avg_pool2d(T, 3, 1, 1)),
        (
            padded | {"avgPoolExcludePadding": True},
            functional.avg_pool2d(T, 3, 1, 1, count_include_pad=False),
        ),
        ({"type": "L2", "valid": {}}, functional.lp_pool2d(T, 2, 3, 1)),
        ({"same": {}}, functional.max_pool2d(T, 3, 1, 1)),
        (caffe, functional.max_pool2d(T, 3, 2, ceil_mode=True)),
        (sparse, functional.max_pool2d(T, (3, 1), (2, 4), (1, 0), ceil_mode=True)),
        ({"globalPooling": True}, T.amax((2, 3), True)),
    ]
    check_each([("pooling", "x", fields, y) for fields, y in expected], x=X)


def test_resizing():
    def bilinear(size, align_corners):
        return functional.interpolate(T, size, mode="bilinear", align_corners=align_corners)

    linear = {"mode": "BILINEAR", "scalingFactor": [2, 1]}
    fractional = {
        "mode": "BILINEAR",
        "fractionalScalingFactor": [1.5, 2],
        "linearUpsampleMode": "ALIGN_CORNERS_TRUE",
    }
    between = (X + X[:, :, [1, 2, 3, 4, 5, 5]]) / 2
    cases = [
        ("upsample", "x", {"scalingFactor": [2, 3]}, X.repeat(2, 2).repeat(3, 3)),
        ("upsample", "x", linear, np.stack([X, between], 3).reshape(2, 4, 12, 7)),
        ("upsample", "x", linear | {"linearUpsampleMode": "ALIGN_CORNERS_FALSE"}, bilinear((12, 7), False)),
        ("upsample", "x", fractional, bilinear((9, 14), True)),
        ("resizeBilinear", "x", {"targetSize": [4, 9]}, bilinear((4, 9), True)),
        ("cropResize", "x box", {"targetSize": [3, 4], "spatialScale": 1}, X[None, :, :, 1:4, 2:6]),
    ]
    check_each(cases, x=X, box=np.reshape([1, 2, 3, 5], (1, 1, 4, 1, 1)))


def test_products_and_embeddings():
    w, wide, bias = random(3, 7), random(3, 168), random(3)
    biased = {"hasBias": True, "bias": floats(bias), "weights": floats(w)}
    flat = {"inputChannels": 168, "outputChannels": 3, "weights": floats(wide)}
    tokens, u, v = np.array([6, 0]), random(2, 5, 1, 1), random(2, 5, 1, 1, seed=1)
    cases = [
        ("innerProduct", "rows", biased | {"inputChannels": 7, "outputChannels": 3}, X[0] @ w.T + bias),
        ("innerProduct", "x", flat, (X.reshape(2, -1) @ wide.T)[..., None, None]),
        (
            "batchedMatmul",
            "x",
            biased | {"weightMatrixFirstDimension": 7, "weightMatrixSecondDimension": 3},
            X @ w.T + bias,
        ),
        ("batchedMatmul", "x rows", {"transposeB": True}, X @ X[0].swapaxes(1, 2)),
        ("batchedMatmul", "x vector", {}, X @ w[0, :, None]),
        (
            "embedding",
            "tokens",
            biased | {"inputDim": 7, "outputChannels": 3},
            (w.T[tokens] + bias)[..., None, None],
        ),
        (
            "embeddingND",
            "tokens",
            biased | {"vocabSize": 7, "embeddingSize": 3},
            (w.T[tokens] + bias)[:, None, None],
        ),
        (
            "dot",
            "u v",
            {"cosineSimilarity": True},
            torch.cosine_similarity(torch.tensor(u), torch.tensor(v))[:, None],
        ),
    ]
    check_each(cases, x=X, rows=X[0], vector=w[0], tokens=tokens.reshape(2, 1, 1, 1), u=u, v=v)
