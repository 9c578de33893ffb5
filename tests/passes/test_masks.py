"""Masks whose lowest number became -inf in fp16 give what PyTorch gives with the finite one."""

import numpy as np
import pytest
import torch

from tests.programs import Converted, normal, program

SCORES = normal(3, 3).astype(np.float16)
HIDE = np.array([[0, 1, 0], [0, 0, 0], [1, 1, 1]], np.float16)
LOWEST = torch.finfo(torch.float32).min
PRODUCT = "m[3, 3] = mul(x=hide, y=-inf)"
SUM = "s[3, 3] = add(x=x, y=m)"
SOFTMAX = "y[3, 3] = softmax(x=t, axis=-1)"


@pytest.fixture(params=[("portable", "fp32"), ("cpu", "fp32"), ("portable", "source"), ("coreml", "source")])
def check(request):
    target, precision = request.param

    def check(expected, *lines, outputs="y"):
        text = program("x[3, 3], hide[3, 3]", outputs, *lines, dtype="fp16")
        y, *others = Converted(text, target=target, precision=precision).run(x=SCORES, hide=HIDE)
        assert np.isfinite(y).all()
        # In fp16 the finite mask is too small to swallow the scores of the wholly masked row.
        rows = 3 if precision == "fp32" else 2
        np.testing.assert_allclose(y[:rows], expected[:rows], atol=2e-3)
        return others

    return check


def masked():
    return torch.tensor(SCORES).float() + torch.tensor(HIDE).float() * LOWEST


@pytest.mark.parametrize(
    ("lines", "between"),
    [
        (["t[3, 3] = identity(x=s)"], lambda s: s),
        (["t[3, 3] = maximum(x=s, y=-65504.0)"], lambda s: s.clamp(min=-65504)),
        (["t[3, 3] = clip(x=s, alpha=-100.0, beta=0.5)"], lambda s: s.clamp(-100, 0.5)),
        (["t[3, 3] = mul(x=s, y=0.5)"], lambda s: s * 0.5),
        (
            ["c:bool[3, 3] = less(x=x, y=9.0)", "t[3, 3] = select(cond=c, a=s, b=x)"],
            lambda s: s,
        ),
        (
            [
                "w[3, 6] = concat(values=(s, s), axis=1)",
                "p[3, 7] = pad(x=w, pad=[0, 1], constant_val=0.0)",
                "t[3, 3] = slice_by_size(x=p, begin=[0, 3], size=[3, 3])",
            ],
            lambda s: s,
        ),
        (
            ["top[3, 1] = reduce_max(x=s, axes=[1], keep_dims=true)", "t[3, 3] = sub(x=s, y=top)"],
            lambda s: s - s.amax(1, keepdim=True),
        ),
    ],
)
@pytest.mark.parametrize("outputs", ["y", "y, m"])
def test_whatever_lies_between_the_product_and_the_softmax(lines, between, outputs, check):
    others = check(between(masked()).softmax(-1), PRODUCT, SUM, *lines, SOFTMAX, outputs=outputs)
    for mask in others:  # An infinity that is an output stays one.
        np.testing.assert_array_equal(mask, np.where(HIDE, -np.inf, 0))


def test_a_softmax_that_is_written_out(check):
    check(
        masked().softmax(-1),
        "c:bool[3, 3] = cast(x=hide, dtype='bool')",
        "s[3, 3] = select(cond=c, a=-inf, b=x)",
        "top[3, 1] = reduce_max(x=s, axes=[1], keep_dims=true)",
        "d[3, 3] = sub(x=s, y=top)",
        "e[3, 3] = exp(x=d)",
        "total[3, 1] = reduce_sum(x=e, axes=[1], keep_dims=true)",
        "y[3, 3] = real_div(x=e, y=total)",
    )


def test_a_positive_infinity_times_negative_flags(check):
    lines = "n[3, 3] = mul(x=hide, y=-1.0)", "m[3, 3] = mul(x=n, y=inf)"
    check(masked().softmax(-1), *lines, "t[3, 3] = add(x=x, y=m)", SOFTMAX)


def test_a_mask_that_is_constant(check):
    expected = (torch.tensor(SCORES).float() + torch.tensor([0, LOWEST, 0])).softmax(-1)
    check(expected, "m[3] = mul(x=[0.0, 1.0, 0.0], y=-inf)", "t[3, 3] = add(x=x, y=m)", SOFTMAX)


def test_a_causal_mask_that_is_compared_before_padding_joins_it(check):
    causal = torch.full((3, 3), LOWEST).triu(1) * (1 - torch.tensor(HIDE).float())
    mask = causal.masked_fill(causal + 1 - torch.tensor(HIDE) == 0, LOWEST)
    check(
        (torch.tensor(SCORES) + mask).softmax(-1),
        "f[3, 3] = fill(shape=[3, 3], value=-inf)",
        "low[3, 3] = band_part(x=f, lower=-1, upper=0)",
        "up[3, 3] = sub(x=f, y=low)",
        "keep[3, 3] = sub(x=1.0, y=hide)",
        "causal[3, 3] = mul(x=up, y=keep)",
        "both[3, 3] = add(x=causal, y=keep)",
        "c:bool[3, 3] = equal(x=both, y=0.0)",
        "m[3, 3] = select(cond=c, a=-inf, b=causal)",
        "t[3, 3] = add(x=x, y=m)",
        SOFTMAX,
    )


def test_the_shape_of_masked_scores_may_be_read():
    lines = "m[?] = mul(x=hide, y=-inf)", "s[?] = add(x=x, y=m)", "y[?] = softmax(x=s, axis=-1)"
    converted = Converted(program("x[?], hide[?]", "y, n", *lines, "n:int32[1] = shape(x=s)"))
    y, size = converted.run(x=np.float32([1, 5, 1]), hide=np.float32([0, 1, 0]))
    assert (y.tolist(), size.tolist()) == ([0.5, 0, 0.5], [3])
    assert "Where" not in converted.ops()


@pytest.mark.parametrize("score", [5e4, 1e20, 1e38])
def test_at_fp32_a_mask_hides_a_large_score(score):
    text = program("x[3, 3], hide[3, 3]", "y", PRODUCT, "t[3, 3] = add(x=x, y=m)", SOFTMAX)
    hide = HIDE.astype(np.float32)
    assert Converted(text).run(x=hide * np.float32(score), hide=hide)[0][0].tolist() == [0.5, 0, 0.5]


def test_an_infinity_that_reaches_no_softmax_is_taken_literally():
    (y,) = Converted(program("x[2]", "y", "y[2] = mul(x=x, y=-inf)")).run(x=np.float32([0, 1]))
    np.testing.assert_array_equal(y, [np.nan, -np.inf])


@pytest.mark.parametrize(
    ("band", "triangle"),
    [("lower=-1, upper=0", lambda x: np.triu(x, 1)), ("lower=1, upper=-1", lambda x: np.tril(x, -2))],
)
def test_the_other_triangle_keeps_infinities(band, triangle):
    x = np.where(normal(4, 5) > 0, normal(4, 5), -np.inf).astype(np.float32)
    text = program("x[4, 5]", "y", f"b[4, 5] = band_part(x=x, {band})", "y[4, 5] = sub(x=x, y=b)")
    np.testing.assert_array_equal(Converted(text).run(x=x)[0], triangle(x))


def test_in_fp16_a_deeper_mask_never_outranks_another():
    source = program(
        "x[1, 4], times[1, 4], is_scaled:bool[1, 4]",
        "y",
        "scaled[1, 4] = mul(x=times, y=-65504.0)",
        "mask[1, 4] = select(cond=is_scaled, a=scaled, b=-65504.0)",
        "scores[1, 4] = add(x=x, y=mask)",
        "y[1, 4] = softmax(x=scores, axis=-1)",
        dtype="fp16",
    )
    feeds = {"x": np.zeros((1, 4), np.float16), "times": np.float16([[2, 1, 0, 0]])}
    (y,) = Converted(source, precision="source").run(**feeds, is_scaled=np.bool_([[1, 1, 0, 0]]))
    assert y.tolist() == [[0.25] * 4]


@pytest.mark.parametrize("depth", [-np.inf, -65504])
def test_a_high_score_does_not_show_through_an_fp16_mask(depth):
    line = "y[1, 1, 1, 1] = scaled_dot_product_attention(query=q, key=k, value=v, attn_mask=mask)"
    source = program("q[1, 1, 1, 1], k[1, 1, 2, 1], v[1, 1, 2, 1], mask[1, 2]", "y", line, dtype="fp16")
    q, k, v = (np.float16(values).reshape(1, 1, -1, 1) for values in ([1], [0, 40_000], [3, 7]))
    (y,) = Converted(source, precision="source").run(q=q, k=k, v=v, mask=np.float16([[0, depth]]))
    assert y.item() == 3
