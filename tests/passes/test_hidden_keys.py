"""A key is left out only where no score could outweigh its mask."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from mil2onnx import Session
from tests.programs import Converted, WeightWriter, assert_close, normal, program, stored, write_program

LENGTH, WIDTH = 128, 4
IS_TEXT = np.arange(LENGTH) < 16


def attention(q, k, v, mask):
    q, k, v, mask = (torch.tensor(x, dtype=torch.float64) for x in (q, k, v, mask))
    return F.scaled_dot_product_attention(q, k, v, mask).float().numpy()


def mask_of(depth):
    return np.where(IS_TEXT, 0, -depth).astype(np.float32).reshape(1, 1, 1, -1)


@pytest.mark.parametrize("depth", [1e4, 65504, 1e9])
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_score_that_outweighs_its_mask(is_cached, depth, tmp_path):
    shape = [1, 1, LENGTH, WIDTH]
    line = f"y{shape} = scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=mask)"
    q, k, v = np.ones(shape, np.float32), np.zeros(shape, np.float32), normal(*shape)
    k[..., -1, :] = depth
    feeds, inputs = {"q": q, "mask": mask_of(depth)}, f"q{shape}, mask[1, 1, 1, {LENGTH}]"
    if is_cached:
        inputs += "".join(f", state<tensor<fp32, {shape}>> {x}s" for x in "kv")
        source = program(inputs, "y", *(f"{x}{shape} = read_state(input={x}s)" for x in "kv"), line)
    else:
        source, feeds = program(f"{inputs}, k{shape}, v{shape}", "y", line), feeds | {"k": k, "v": v}
    session = Session(write_program(tmp_path, source), "cpu")
    if is_cached:
        session.set_state({"ks": k, "vs": v})
    assert_close(session.run(feeds)["y"], attention(q, k, v, mask_of(depth)))


def first_token_encoder(gain):
    """A norm, a projection to two heads that serve as query, key and value, and the first token's result."""
    weights, weight = WeightWriter(), gain * np.eye(2 * WIDTH, dtype=np.float32)
    source = program(
        f"x[1, {LENGTH}, 8], mask[1, 1, 1, {LENGTH}]",
        "y",
        f"n[1, {LENGTH}, 8] = layer_norm(x=x, axes=[-1])",
        f"p[1, {LENGTH}, 8] = linear(x=n, weight=WEIGHT)",
        f"r[1, {LENGTH}, 2, 4] = reshape(x=p, shape=[1, -1, 2, 4])",
        f"h[1, 2, {LENGTH}, 4] = transpose(x=r, perm=[0, 2, 1, 3])",
        f"q[1, 2, {LENGTH}, 4] = mul(x=h, y=-1.0)",
        f"a[1, 2, {LENGTH}, 4] = scaled_dot_product_attention(query=q, key=h, value=h, attn_mask=mask)",
        "y[1, 2, 1, 4] = slice_by_size(x=a, begin=[0, 0, 0, 0], size=[-1, -1, 1, -1])",
    ).replace("WEIGHT", stored(weights, weight, "fp32"))

    def expected(x, mask):
        heads = (gain * F.layer_norm(torch.tensor(x), [8])).unflatten(2, (2, 4)).transpose(1, 2).numpy()
        return attention(-heads, heads, heads, mask)[:, :, :1]

    return Converted(source, weights, target="cpu"), expected


def test_small_weights_let_a_finite_mask_hide():
    (converted, expected), x = first_token_encoder(gain=3), normal(1, LENGTH, 8)
    wanted = expected(x, mask_of(1e4))
    x[:, ~IS_TEXT] = np.nan  # These would spoil the result, if they were computed.
    assert_close(converted.run(x=x, mask=mask_of(1e4))[0], wanted, 1e-4)


def test_large_weights_do_not():
    converted, expected = first_token_encoder(gain=40)
    x = np.tile(np.float32([1, -1, 1, -1, 0, 0, 0, 0]), (1, LENGTH, 1))
    x[:, ~IS_TEXT] *= -1  # The first head scores these 12,800 above the others.
    wanted = expected(x, mask_of(1e4))
    assert wanted[0, 0, 0, 0] < 0
    assert_close(converted.run(x=x, mask=mask_of(1e4))[0], wanted, 1e-4)
