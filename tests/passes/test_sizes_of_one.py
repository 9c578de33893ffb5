"""A flexible size can be 1 in any run, and then broadcasts. Fused forms must do the same."""

import numpy as np
import pytest
import torch

from mil2onnx.options import TARGETS
from tests.programs import Converted, assert_close, normal, program


def attend(q, k, v, m):
    return torch.tensor(q @ k.swapaxes(-1, -2) + m).softmax(-1).numpy() @ v


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("mask", ["[1, 1, 4, 6]", "[1, 1, ?, ?]", "tiled"])
def test_a_mask_broadcasts_one_query_or_one_key(target, mask):
    is_tiled = mask == "tiled"
    source = program(
        f"q[1, 3, ?, 8], k[1, 3, ?, 8], v[1, 3, ?, 8], m{'[1, 1, 1, 1]' if is_tiled else mask}",
        "y",
        "s[1, 3, ?, ?] = matmul(x=q, y=k, transpose_y=true)",
        "t[1, 1, ?, ?] = " + ("tile(x=m, reps=[1, 1, 4, 6])" if is_tiled else "identity(x=m)"),
        "u[1, 3, ?, ?] = add(x=s, y=t)",
        "p[1, 3, ?, ?] = softmax(x=u, axis=-1)",
        "y[1, 3, ?, 8] = matmul(x=p, y=v)",
    )
    converted = Converted(source, target=target, precision="fp32")
    assert converted.ops()["MultiHeadAttention"] == (target == "cuda")
    m, v = normal(1, 1, 1, 1) if is_tiled else normal(1, 1, 4, 6), normal(1, 3, 6, 8, seed=2)
    for queries, keys in [(4, 6), (1, 6), (4, 1), (1, 1)]:
        q, k = normal(1, 3, queries, 8), normal(1, 3, keys, 8, seed=1)
        expected = attend(q, k, v, np.broadcast_to(m, (1, 1, 4, 6)))
        assert_close(converted.run(q=q, k=k, v=v, m=m)[0], expected)


@pytest.mark.parametrize("target", ["portable", "cuda"])
def test_only_the_first_layer_stretches_its_query(target):
    source = program(
        "x0[1, 2, ?, 4], m[1, 1, 1, ?]",
        "x3",
        "size:int32[4] = shape(x=m)",
        "reps:int32[4] = gather(x=size, indices=[0, 0, 3, 0])",
        "t[1, 1, ?, ?] = tile(x=m, reps=reps)",
        *(
            f"x{i + 1}[1, 2, ?, 4] = scaled_dot_product_attention("
            f"query=x{i}, key=x{i}, value=x{i}, attn_mask=t)"
            for i in range(3)
        ),
    )
    converted = Converted(source, target=target, precision="fp32")
    x, m = normal(1, 2, 5, 4), normal(1, 1, 1, 5)
    (actual,) = converted.run(x0=x, m=m)
    for _ in range(3):
        x = attend(x / 2, x, x, m)
    assert_close(actual, x)
    expanded = [node.input[0] for node in converted.model.graph.node if node.op_type == "Expand"]
    assert len([name for name in expanded if name != "m"]) == 1
    assert ("m" in expanded) == (target == "cuda")


@pytest.mark.parametrize(("positions", "rows"), [(1, 3), (3, 1), (3, 3), (1, 1)])
def test_a_rotary_table_broadcasts_one_position(positions, rows):
    tables = {"c": np.tile(normal(4, 3), 2), "s": np.tile(normal(4, 3, seed=1), 2)}
    source = program(
        "x[1, 2, ?, 6], at:int32[?]",
        "y",
        *(f"{n}0[24] = identity(x={table.ravel().tolist()})" for n, table in tables.items()),
        *(f"{n}1[4, 6] = reshape(x={n}0, shape=[4, 6])" for n in tables),
        *(f"{n}[?, 6] = gather(x={n}1, indices=at)" for n in tables),
        "a[1, 2, ?, 3], b[1, 2, ?, 3] = split(x=x, num_splits=2, axis=-1)",
        "n[1, 2, ?, 3] = mul(x=b, y=-1.0)",
        "t[1, 2, ?, 6] = concat(values=(n, a), axis=-1)",
        "p[1, 2, ?, 6] = mul(x=x, y=c)",
        "q[1, 2, ?, 6] = mul(x=t, y=s)",
        "y[1, 2, ?, 6] = add(x=p, y=q)",
    )
    x, at = normal(1, 2, positions, 6), np.int32([3, 0, 2][:rows])
    converted = Converted(source, target="cpu")
    expected = x * tables["c"][at] + np.concatenate([-x[..., 3:], x[..., :3]], -1) * tables["s"][at]
    assert_close(converted.run(x=x, at=at)[0], expected)
    assert converted.ops()["RotaryEmbedding"] == 1
