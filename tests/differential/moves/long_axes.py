"""Sums, norms and pools over 10,000 to 1,000,000 elements, where rounding errors can pile up."""

import math

import numpy as np

from tests.differential.draft import RUNS, is_fixed, per_run, size_from


def _long_size(g, root=1):
    """Mostly at the cheaper end. A flexible size is long in one run. `root` is 2 for a picture's side."""
    size = round(10 ** ((4 + 2 * g.numbers.random() ** 1.5) / root))
    size = g.choice(size, size, 2 ** round(math.log2(size)))
    return size_from(g.shuffled([size, g.integer(2, 9), g.integer(10, 60)])) if g.chance(0.6) else size


def _long_input(g, shape):
    """Terms of one sign drift most, and equal ones more so."""
    draw = g.choice(
        lambda sizes: np.rint(g.numbers.normal(200, 12, sizes)),
        lambda sizes: g.numbers.random(sizes),
        lambda sizes: g.numbers.normal(0.01, 0.001, sizes),
        lambda sizes: np.full(sizes, 0.1),
        g.numbers.standard_normal,
    )
    shapes = [tuple(per_run(size)[run] for size in shape) for run in range(RUNS)]
    return g.feed(list(map(draw, shapes)), g.float_type)


def _with_long_axes(g, most=2):
    """A tensor, and the axes of it that are long together: first, last or in the middle."""
    count = g.integer(1, most)
    before, after = (g.choice([], [], [1], [2], [3]) for _ in range(2))
    x = _long_input(g, [*before, *(_long_size(g, count) for _ in range(count)), *after])
    return x, list(range(len(before), len(before) + count))


def _long_image(g):
    count = g.choice(1, 2, 2)
    return _long_input(g, [1, g.choice(1, 2, 3), *(_long_size(g, count) for _ in range(count))])


def long_reduction(g):
    x, axes = _with_long_axes(g)
    kind = g.choice(
        "sum", "sum", "mean", "mean", "l1_norm", "l2_norm", "sum_square", "log_sum", "log_sum_exp"
    )
    g.apply(f"reduce_{kind}", x=x, axes=g.usually(axes, None), keep_dims=g.chance())


def long_running_sum(g):
    x, (axis,) = _with_long_axes(g, most=1)
    sums = g.cumsum(x, axis=axis, exclusive=g.chance(0.3), reverse=g.chance(0.3))
    if g.chance(0.3):  # A vocoder's phase.
        g.sin(sums * (2 * math.pi))


def long_softmax(g):
    x, (axis,) = _with_long_axes(g, most=1)
    shares = g.softmax(x, axis=axis)
    if g.chance(0.3):
        g.log(shares, epsilon=0.0)


def long_norm(g):
    match g.integer(0, 3):
        case 0:
            g.instance_norm(_long_image(g), epsilon=1e-5)
        case 1:
            g.l2_norm(_long_image(g), epsilon=1e-6)
        case 2:
            x, axes = _with_long_axes(g)
            g.layer_norm(x, axes=axes, epsilon=1e-5)
        case _:
            x, axes = _with_long_axes(g)
            x = x - g.reduce_mean(x, axes=axes, keep_dims=True) if g.chance() else x
            x / g.sqrt(g.reduce_mean(x**2.0, axes=axes, keep_dims=True) + 1e-5)


def long_pool(g):
    """Its window is the whole image, or half of it."""
    count = g.choice(1, 2, 2)
    kernel = [int(per_run(_long_size(g, count)).max()) for _ in range(count)]
    x = _long_input(g, [1, g.choice(1, 3, 8), kernel[0] * g.choice(1, 1, 2), *kernel[1:]])
    where = {"kernel_sizes": kernel, "strides": kernel, "pad_type": "valid"}
    if g.chance(0.7):
        g.avg_pool(x, exclude_padding_from_average=g.chance(), **where)
    else:
        g.l2_pool(x, **where)


def long_product(g):
    size = _long_size(g)
    x = _long_input(g, [g.choice(1, 2), size])
    if is_fixed(size) and g.chance():
        g.linear(x, weight=g.numbers.random((g.choice(1, 3), size)) / 64)
    else:
        g.matmul(x, y=_long_input(g, [size, g.choice(1, 2)]))


def long_attention(g):
    """Attention with a flexible number of keys is left as runtimes know it, and is accurate only so far."""
    keys = _long_size(g)
    keys = keys if is_fixed(keys) else size_from(np.minimum(keys, 2**14))
    key, value = (_long_input(g, [1, 1, keys, 2]) for _ in range(2))
    g.scaled_dot_product_attention(query=g.input([1, 1, g.choice(1, 3), 2]), key=key, value=value)


MOVES = [
    *[long_reduction, long_norm] * 3,
    *[long_running_sum] * 2,
    long_softmax,
    long_pool,
    long_product,
    long_attention,
]
