import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from mil2onnx import Mil2OnnxError
from tests.programs import Converted, Input, main_function, normal, run_and_compare

X = normal(2, 3, 4)
SOURCE = {"precision": "source"}


@pytest.mark.parametrize(("axis", "shape"), [(None, (2, 12)), (0, (1, 24)), (-1, (6, 4)), (3, (24, 1))])
def test_flatten2d(axis, shape):
    run_and_compare("flatten2d", X.reshape(shape), x=Input(X), axis=axis, nodes=1)


def test_reshape_like():
    body = """tensor<fp32, [?, 3, 2]> y = reshape_like(x = x, ref_tensors = (a, b),
        begins = (int32(0), int32(-1)), ends = (int32(2), int32(0)),
        end_masks = (bool(false), bool(true)));"""
    inputs = "tensor<fp32, [?]> x, tensor<fp32, [?, 3, 4]> a, tensor<int32, [5, 2]> b"
    x = normal(12)
    (y,) = Converted(main_function(inputs, body, "y")).run(x=x, a=X, b=np.zeros((5, 2), np.int32))
    np.testing.assert_array_equal(y, x.reshape(2, 3, 2))


@pytest.mark.parametrize(
    ("axes", "dtype"), [(None, "float32"), ([-1], "bool"), ([2, 0], "int16"), ([], "int8")]
)
def test_reverse(axes, dtype):
    x = (X * 2).astype(int).astype(dtype)
    run_and_compare("reverse", np.flip(x, axes), x=Input(x), axes=axes, nodes=1)


def test_reverse_nothing():
    run_and_compare("reverse", X[:0], x=Input(X[:0]))


@pytest.mark.parametrize(("time", "batch"), [*itertools.permutations(range(3), 2), (-1, -3)])
def test_reverse_sequence(time, batch):
    lengths = np.array([X.shape[time], 0, 2, 1], np.int16)[: X.shape[batch]]
    expected = X.copy()
    for sequence, length in zip(np.moveaxis(expected, [batch, time], [0, 1]), lengths):
        sequence[:length] = sequence[:length][::-1].copy()
    run_and_compare(
        "reverse_sequence", expected, x=Input(X), lengths=Input(lengths), seq_axis=time, batch_axis=batch
    )


@pytest.mark.parametrize(("axis", "size", "stride"), [(0, 2, None), (-1, 3, 2), (1, 1, 4), (1, 2, 3)])
def test_sliding_windows(axis, size, stride):
    x = normal(2, 7, 6)
    expected = torch.from_numpy(x).unfold(axis, size, stride or 1).movedim(-1, axis % 3 + 1).numpy()
    run_and_compare("sliding_windows", expected, x=Input(x), axis=axis, size=size, stride=stride, nodes=1)


@pytest.mark.parametrize(("block", "dtype"), [(2, np.float32), (3, np.float16)])
def test_between_space_and_depth(block, dtype):
    x = normal(2, 3, 6, 12, dtype=dtype)
    offsets = itertools.product(range(block), repeat=2)
    deep = np.concatenate([x[..., i::block, j::block] for i, j in offsets], 1)
    run_and_compare("space_to_depth", deep, x=Input(x), block_size=block, nodes=1, options=SOURCE)
    run_and_compare("depth_to_space", x, x=Input(deep), block_size=block, nodes=1, options=SOURCE)
    deep = F.pixel_unshuffle(torch.from_numpy(x), block).numpy()
    run_and_compare("pixel_unshuffle", deep, x=Input(x), downscale_factor=np.uint32(block), options=SOURCE)
    run_and_compare("pixel_shuffle", x, x=Input(deep), upscale_factor=block, nodes=1, options=SOURCE)


@pytest.mark.parametrize(("block", "margins"), [([2, 3], [[0, 0], [0, 0]]), ([3, 2], [[2, 0], [1, 3]])])
def test_between_space_and_batch(block, margins):
    x = normal(2, 3, 4, 6)
    whole = np.pad(x, [(0, 0), (0, 0), *margins])
    batched = np.concatenate([whole[..., i :: block[0], j :: block[1]] for i, j in np.ndindex(*block)])
    run_and_compare("space_to_batch", batched, x=Input(x), block_shape=block, paddings=margins)
    run_and_compare("batch_to_space", x, x=Input(batched), block_shape=block, crops=margins)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        ("depth_to_space", {"block_size": 2}, "not a multiple of 4"),
        ("space_to_depth", {"block_size": 0}, "size of 0"),
        ("sliding_windows", {"axis": 0, "size": 3}, "do not suit"),
        ("reverse_sequence", {"lengths": [1, 1]}, "repeat"),
        ("batch_to_space", {"block_shape": [1, 1], "crops": [[0, -1], [0, 0]]}, "not negative"),
    ],
)
def test_refusals(op, arguments, message):
    with pytest.raises(Mil2OnnxError, match=message):
        run_and_compare(op, X, x=Input(normal(2, 3, 4, 4)), **arguments)
