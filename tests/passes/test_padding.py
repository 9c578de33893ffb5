"""An encoder skips its padding and takes the fast attention kernel, with PyTorch's numbers for any mask."""

import numpy as np
import pytest
import torch

from tests import encoders
from tests.encoders import HIDDEN, LAYERS, LENGTH, POOLINGS
from tests.programs import Converted, assert_close, normal, program, with_ranges

READ_EVERY_TOKEN = ("none", "padding through a sum", "padding through a reshape")
PICK_FEW_TOKENS = ("first token", "chosen tokens")


def softmax(scores):
    return torch.tensor(scores).float().softmax(-1).numpy()


def masks_and_weights(batch, rows):
    """Padding of each kind, and masks and weights that do more than pad or that disagree."""
    rng, shape = np.random.default_rng(0), (batch, 1, rows, LENGTH)
    ends = np.arange(LENGTH) < 7 + 9 * np.arange(batch)[:, None]
    scattered = rng.random((batch, LENGTH)) < 0.5

    def hiding(visible, depth=-np.inf):
        return np.broadcast_to(np.where(visible, 0, depth)[:, None, None], shape)

    cases = [(hiding(ends, depth), ends) for depth in (-np.inf, -1e4, -3e38, -3.0)]
    cases += [
        (np.zeros(shape), np.ones((batch, LENGTH))),
        (hiding(ends[:, ::-1]), ends[:, ::-1]),
        (hiding(scattered), scattered),
        (hiding(ends), scattered * rng.random(LENGTH)),
        (hiding(scattered), 0 * ends),
        (hiding(ends) + rng.standard_normal(shape), ends),
        (hiding(ends) + np.triu(np.full(shape, -np.inf), LENGTH - rows + 1), ends),
        (np.full(shape, -3e38), ends),
    ]
    return [(mask.astype(np.float32), weights[..., None].astype(np.float32)) for mask, weights in cases]


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize(
    ("batch", "rows", "is_flexible"), [(1, 1, False), (2, LENGTH, False), (2, 1, True), (1, LENGTH, True)]
)
def test_any_mask_and_pooling(pooling, batch, rows, is_flexible):
    converted = Converted(encoders.encoder(pooling, batch, rows, is_flexible), target="cpu")
    x0 = normal(batch, LENGTH, HIDDEN)
    for index, (mask, weights) in enumerate(masks_and_weights(batch, rows)):
        (y,) = converted.run(x0=x0, mask=mask, weights=weights)
        assert_close(y, encoders.encoded(pooling, x0, mask, weights), 1e-4, f"case {index}")
    ops = converted.ops()
    # The last layer of a few tokens is too small for the flash kernel.
    assert (ops["If"], ops["NonZero"]) == (LAYERS - (pooling in PICK_FEW_TOKENS), 1)
    assert ("ArgMin" in ops) == (pooling in READ_EVERY_TOKEN)


@pytest.mark.parametrize("pooling", ["weighted sum", "masked maximum", "first token"])
def test_padding_is_never_computed(pooling):
    x0, (mask, weights) = normal(1, LENGTH, HIDDEN), masks_and_weights(1, 1)[0]
    expected = encoders.encoded(pooling, x0, mask, weights)
    x0[weights[..., 0] == 0] = np.nan
    converted = Converted(encoders.encoder(pooling), target="cpu")
    assert_close(converted.run(x0=x0, mask=mask, weights=weights)[0], expected, 1e-4)


def test_hidden_keys_are_never_read():
    x0, (mask, weights) = normal(1, LENGTH, HIDDEN), masks_and_weights(1, 1)[0]
    is_text, expected = weights[..., 0] == 1, encoders.encoded("none", x0, mask, weights)
    x0[~is_text] = np.nan
    (y,) = Converted(encoders.encoder("none"), target="cpu").run(x0=x0, mask=mask, weights=weights)
    assert_close(y[is_text], expected[is_text], 1e-4)


@pytest.mark.parametrize("rows", [1, LENGTH])
@pytest.mark.parametrize("lengths", [(5, 1, 5), (5, 5, 1), (1, 1, 5), (1, 1, 1)])
def test_a_length_of_one_is_still_broadcast(lengths, rows):
    tokens, keys, weighted = lengths
    feeds = {
        "x0": normal(1, tokens, HIDDEN),
        "mask": np.zeros((1, 1, 1, keys), np.float32),
        "weights": normal(1, weighted, 1).clip(0),
    }
    converted = Converted(encoders.encoder("weighted sum", 1, rows, is_flexible=True), target="cpu")
    assert_close(converted.run(**feeds)[0], encoders.encoded("weighted sum", **feeds), 1e-4)


@pytest.mark.parametrize("pooling", ["weighted sum", "none"])
@pytest.mark.parametrize("tokens", [1, 3, 7])
def test_a_mask_of_another_length_fails_the_run(pooling, tokens):
    mask = np.array([[[[0, *[-np.inf] * 4]]]], np.float32)
    converted = Converted(encoders.encoder(pooling, is_flexible=True), target="cpu")
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        converted.run(x0=normal(1, tokens, HIDDEN), mask=mask, weights=normal(1, tokens, 1))


@pytest.mark.parametrize(("queries", "fused"), [(600, 1), (1, 0)])
def test_attention_with_no_mask(queries, fused):
    q, k, v = normal(2, 3, queries, 5), normal(2, 3, 700, 5), normal(2, 3, 700, 7)
    source = program(
        f"q{list(q.shape)}, k{list(k.shape)}, v{list(v.shape)}",
        "y",
        f"y[2, 3, {queries}, 7] = scaled_dot_product_attention(query=q, key=k, value=v)",
    )
    converted = Converted(source, target="cpu")
    assert_close(converted.run(q=q, k=k, v=v)[0], softmax(q @ k.swapaxes(2, 3) / 5**0.5) @ v)
    assert converted.ops()["MultiHeadAttention"] == fused


@pytest.mark.parametrize("batches", [(1, 3), (3, 1), (3, 3)])
def test_a_batch_of_one_is_still_broadcast(batches):
    source = with_ranges(
        program(
            "x[?, 2, 40, 4], mask[?, 1, 1, 40]",
            "y",
            "y[?, 2, 40, 4] = scaled_dot_product_attention(query=x, key=x, value=x, attn_mask=mask)",
        ),
        x=[[1, 3], [2, 2], [40, 40], [4, 4]],
        mask=[[1, 3], [1, 1], [1, 1], [40, 40]],
    )
    x, mask = normal(batches[0], 2, 40, 4), np.zeros((batches[1], 1, 1, 40), np.float32)
    mask[..., 9:] = -np.inf
    converted = Converted(source, target="cpu")
    assert_close(converted.run(x=x, mask=mask)[0], softmax(x @ x.swapaxes(2, 3) / 2 + mask) @ x)
    assert converted.ops()["If"] == 1


@pytest.mark.parametrize(
    ("masking", "in_numpy", "is_recognised"),
    [
        ("select(cond=hides, a=-3e38, b=s)", lambda s, hides: np.where(hides, -3e38, s), True),
        ("select(cond=hides, a=s, b=-3e38)", lambda s, hides: np.where(hides, s, -3e38), True),
        ("select(cond=hides, a=-9.0, b=s)", lambda s, hides: np.where(hides, -9, s), False),
        ("add(x=biased, y=mask)", lambda s, hides: s + 1 - 3e38 * hides, True),
    ],
)
def test_other_ways_to_mask(masking, in_numpy, is_recognised):
    source = program(
        "x[1, 2, 40, 4], hides:bool[1, 1, 1, 40]",
        "y",
        "mask[1, 1, 1, 40] = select(cond=hides, a=-3e38, b=0.0)",
        "s[1, 2, 40, 40] = matmul(x=x, y=x, transpose_y=true)",
        "biased[1, 2, 40, 40] = add(x=s, y=1.0)",
        f"masked[1, 2, 40, 40] = {masking}",
        "shares[1, 2, 40, 40] = softmax(x=masked, axis=-1)",
        "y[1, 2, 40, 4] = matmul(x=shares, y=x)",
    )
    converted, x = Converted(source, target="cpu"), normal(1, 2, 40, 4)
    for visible in (0, 9, 40):
        hides = (np.arange(40) >= visible).reshape(1, 1, 1, 40)
        expected = softmax(in_numpy(x @ x.swapaxes(2, 3), hides)) @ x
        assert_close(converted.run(x=x, hides=hides)[0], expected)
    assert converted.ops()["If"] == is_recognised
