"""Attention, norms and rotary embeddings that are written out. Each test has its near misses beside it."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.programs import Converted, assert_close, normal, program, snr

T = torch.tensor


def check(source, expected, feeds, **options):
    converted = Converted(source, **options)
    assert_close(converted.run(**feeds)[0], np.asarray(expected, np.float32))
    return converted.ops()


@pytest.mark.parametrize(("axis", "outputs", "fused"), [(-1, "y", 1), (-2, "y", 0), (-1, "y, p", 0)])
def test_attention(axis, outputs, fused):
    feeds = {name: normal(1, 2, 3, 4, seed=i) for i, name in enumerate("qkv")} | {"m": normal(3, 3)}
    source = program(
        "q[1, 2, ?, 4], k[1, 2, ?, 4], v[1, 2, ?, 4], m[?, ?]",
        outputs,
        "s[1, 2, ?, ?] = matmul(x=q, y=k, transpose_y=true)",
        "t[1, 2, ?, ?] = real_div(x=s, y=3.0)",
        "u[1, 2, ?, ?] = add(x=m, y=t)",
        f"p[1, 2, ?, ?] = softmax(x=u, axis={axis})",
        "y[1, 2, ?, 4] = matmul(x=p, y=v)",
    )
    expected = T(feeds["q"] @ feeds["k"].swapaxes(2, 3) / 3 + feeds["m"]).softmax(axis).numpy() @ feeds["v"]
    check(source, expected, feeds)
    assert check(source, expected, feeds, target="cuda")["MultiHeadAttention"] == fused


@pytest.mark.parametrize(("queries", "expands"), [(3, 0), (1, 1)])
def test_a_mask_is_not_tiled_unless_that_adds_rows(queries, expands):
    feeds = {"q": normal(1, queries, 4), "k": normal(1, 5, 4), "m": normal(1, 1, 5)}
    source = program(
        f"q[1, {queries}, 4], k[1, 5, 4], m[1, 1, 5]",
        "y",
        "t[1, 3, 5] = tile(x=m, reps=[1, 3, 1])",
        "y[1, 3, 4] = scaled_dot_product_attention(query=q, key=k, value=k, attn_mask=t)",
    )
    q, k, m = map(T, feeds.values())
    assert (
        check(source, F.scaled_dot_product_attention(q.expand(1, 3, 4), k, k, m), feeds)["Expand"] == expands
    )


@pytest.mark.parametrize(("axis", "mask_heads", "expands"), [(2, 1, 0), (1, 1, 1), (2, 6, 1)])
def test_grouped_queries(axis, mask_heads, expands):
    feeds = {"q": normal(1, 6, 3, 4), "k": normal(1, 2, 5, 4), "m": normal(1, mask_heads, 3, 5)}
    source = program(
        f"q[1, 6, ?, 4], k[1, 2, 5, 4], m[1, {mask_heads}, ?, 5]",
        "y",
        f"e[1, ?, ?, 5, 4] = expand_dims(x=k, axes=[{axis}])",
        f"t[1, ?, ?, 5, 4] = tile(x=e, reps={[3 if i == axis else 1 for i in range(5)]})",
        "r[1, 6, 5, 4] = reshape(x=t, shape=[1, 6, 5, 4])",
        "y[1, 6, ?, 4] = scaled_dot_product_attention(query=q, key=r, value=r, attn_mask=m)",
    )
    q, k, m = map(T, feeds.values())
    k = k.repeat_interleave(3, 1) if axis == 2 else k.repeat(1, 3, 1, 1)
    assert check(source, F.scaled_dot_product_attention(q, k, k, m), feeds)["Expand"] == expands


@pytest.mark.parametrize(
    ("centred", "axis", "other", "fused"),
    [
        (True, 2, "c", "SkipLayerNormalization"),
        (False, 2, "c", "SkipSimplifiedLayerNormalization"),
        (True, 1, "c", None),
        (False, 2, "a", None),
    ],
)
def test_norms(centred, axis, other, fused):
    feeds, shape = {"a": normal(2, 3, 3), "b": normal(2, 3, 3, seed=1)}, [2, 3, 1] if axis == 2 else [2, 1, 3]
    source = program(
        "a[2, 3, 3], b[2, 3, 3]",
        "y",
        "x[2, 3, 3] = add(x=a, y=b)",
        f"u{shape} = reduce_mean(x=x, axes=[{axis}], keep_dims=true)",
        "c[2, 3, 3] = " + ("sub(x=x, y=u)" if centred else "identity(x=x)"),
        "s[2, 3, 3] = square(x=c)",
        f"v{shape} = reduce_mean(x=s, axes=[{axis}], keep_dims=true)",
        f"e{shape} = add(x=v, y=0.25)",
        f"r{shape} = sqrt(x=e)",
        f"n[2, 3, 3] = real_div(x={other}, y=r)",
        "g[2, 3, 3] = mul(x=n, y=[1.0, 2.0, 3.0])",
        "y[2, 3, 3] = add(x=g, y=[4.0, 5.0, 6.0])",
    )
    x = feeds["a"] + feeds["b"]
    c = x - centred * x.mean(axis, keepdims=True)
    expected = (c if other == "c" else feeds["a"]) / np.sqrt((c * c).mean(axis, keepdims=True) + 0.25) * [
        1,
        2,
        3,
    ] + [4, 5, 6]
    check(source, expected, feeds)
    ops = check(source, expected, feeds, target="cuda")
    assert ops == {fused: 1, **({} if centred else {"Add": 1})} if fused else ops["Sqrt"] == 1


@pytest.mark.parametrize(
    ("target", "shape", "folded"),
    [
        ("cpu", [1, 3, 1], True),
        ("cpu", [2, 3, 1], False),
        ("cpu", [3], False),
        ("portable", [1, 3, 1], False),
        ("coreml", [1, 3, 1], False),
    ],
)
def test_adain(target, shape, folded):
    feeds = {"x": normal(2, 3, 3), "g": normal(*shape), "h": normal(*shape, seed=1)}
    source = program(
        f"x[2, 3, 3], g{shape}, h{shape}",
        "y",
        "n[2, 3, 3] = instance_norm(x=x)",
        "s[2, 3, 3] = mul(x=g, y=n)",
        "y[2, 3, 3] = add(x=s, y=h)",
    )
    ops = check(
        source, F.instance_norm(T(feeds["x"])).numpy() * feeds["g"] + feeds["h"], feeds, target=target
    )
    assert (ops["Mul"], ops["Add"]) == (not folded, not folded)


@pytest.mark.parametrize(
    ("sign", "halves_match", "fused"), [(-1.0, True, 1), (1.0, True, 0), (-1.0, False, 0)]
)
def test_rotary_embedding(sign, halves_match, fused):
    x, rows = normal(2, 2, 3, 4), np.array([2, 0, 1], np.int32)
    cos, sin = (np.tile(normal(3, 2, seed=i), 2) if halves_match else normal(3, 4, seed=i) for i in (0, 1))
    tables = [
        f"{name}[12] = identity(x={values.ravel().tolist()})" for name, values in (("c0", cos), ("s0", sin))
    ]
    source = program(
        "x[2, 2, ?, 4], rows:int32[?]",
        "y",
        *tables,
        *(f"{n}1[3, 4] = reshape(x={n}0, shape=[3, 4])" for n in "cs"),
        *(f"{n}[?, 4] = gather(x={n}1, indices=rows)" for n in "cs"),
        "a[2, 2, ?, 2], b[2, 2, ?, 2] = split(x=x, num_splits=2, axis=-1)",
        f"n[2, 2, ?, 2] = mul(x=b, y={sign})",
        "t[2, 2, ?, 4] = concat(values=(n, a), axis=-1)",
        "p[2, 2, ?, 4] = mul(x=x, y=c)",
        "q[2, 2, ?, 4] = mul(x=t, y=s)",
        "y[2, 2, ?, 4] = add(x=p, y=q)",
    )
    expected = x * cos[rows] + np.concatenate([sign * x[..., 2:], x[..., :2]], -1) * sin[rows]
    assert check(source, expected, {"x": x, "rows": rows}, target="cpu")["RotaryEmbedding"] == fused


def test_heads_that_are_repeated_without_their_batch_are_not_copied():
    lines = [
        "t[2, 3, 5, 4] = tile(x=kv, reps=[1, 3, 1, 1])",
        "h[1, 6, 5, 4] = reshape(x=t, shape=[1, 6, 5, 4])",
        "y[1, 6, 2, 4] = scaled_dot_product_attention(query=q, key=h, value=h)",
    ]
    q, kv = normal(1, 6, 2, 4), normal(2, 1, 5, 4)
    heads = torch.tensor(kv.repeat(3, 1).reshape(1, 6, 5, 4))
    converted = Converted(program("q[1, 6, 2, 4], kv[2, 1, 5, 4]", "y", *lines))
    expected = torch.nn.functional.scaled_dot_product_attention(torch.tensor(q), heads, heads)
    assert snr(converted.run(q=q, kv=kv)[0], expected) > 100
    assert not {"Expand", "Tile"} & converted.ops().keys()
