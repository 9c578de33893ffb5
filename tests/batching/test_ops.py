"""Ops that would mix samples if they were simply given a larger first size."""

import numpy as np
import pytest

from tests.programs import Converted, Input, assert_close, main_function, normal, program, single_op

X = normal(3, 4, 2)  # Three samples of [1, 4, 2].


def batched(text, feeds, loops=0, **options):
    """The outputs, which must be the same with a fixed batch and a flexible one."""
    size = len(next(iter(feeds.values())))
    fixed, flexible = (Converted(text, batch=batch, **options) for batch in (size, "any"))
    assert fixed.ops()["Loop"] == flexible.ops()["Loop"] == loops
    results = flexible.run(**feeds)
    for got, want in zip(fixed.run(**feeds), results, strict=True):
        assert_close(got, want)
    return results


def loop_notices(text):
    return [notice for notice in Converted(text, batch="any").report.notices if "loop" in notice]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("y[] = reduce_sum(x = x, keep_dims = false)", X.sum((1, 2))),
        ("y[1, 1, 1] = reduce_max(x = x, keep_dims = true)", X.max((1, 2), keepdims=True)),
        ("y[1, 4, 2] = softmax(x = x, axis = 0)", np.ones_like(X)),
        ("y[1, 4, 2] = cumsum(x = x, axis = 0)", X),
        ("y[2, 4, 2] = concat(values = (x, x), axis = 0)", np.stack([X, X], 1)),
        ("y[2, 4] = reshape(x = x, shape = [2, -1])", X.reshape(3, 2, 4)),
        ("y[2, 1, 4] = transpose(x = x, perm = [2, 0, 1])", X.transpose(0, 2, 1)[:, :, None]),
        ("y[2, 4, 2] = gather(x = x, indices = [0, -1], axis = 0)", np.stack([X, X], 1)),
        ("y[2, 4, 2] = pad(x = x, pad = [1, 0, 0, 0, 0, 0])", np.stack([0 * X, X], 1)),
        ("y[2, 4, 2] = tile(x = x, reps = [2, 1, 1])", np.stack([X, X], 1)),
        ("y:int32[3] = shape(x = x)", np.tile(np.int32([1, 4, 2]), (3, 1))),
    ],
)
def test_an_op_on_the_first_axis_stays_within_its_sample(line, expected):
    (y,) = batched(program("x[1, 4, 2]", "y", line), {"x": X})
    assert_close(y, expected)


def test_each_sample_gathers_by_its_own_indices():
    indices = np.int32([[0, -1], [2, 2], [1, 3]])
    text = program("x[1, 4, 2], i:int32[1, 2]", "y", "y[1, 1, 2, 2] = gather(x = x, indices = i, axis = 1)")
    (y,) = batched(text, {"x": X, "i": indices})
    assert_close(y, np.stack([x[None, i] for x, i in zip(X, indices)]))


def test_a_loop_covers_only_the_ops_that_need_it():
    text = program(
        "x[1, 4, 2], n:int32[1]",
        "y",
        "a[1, 4, 2] = exp(x = x)",
        "end:int32[3] = concat(values = (tensor<int32, [1]>([1]), n, tensor<int32, [1]>([2])), axis = 0)",
        "head[1, ?, 2] = slice_by_index(x = a, begin = [0, 0, 0], end = end)",
        "total[1, 2] = reduce_sum(x = head, axes = [1], keep_dims = false)",
        "y[1, 2] = tanh(x = total)",
    )
    counts = np.int32([1, 4, 2])
    (y,) = batched(text, {"x": X, "n": counts}, loops=1)
    assert_close(y, np.stack([np.tanh(np.exp(x[:n]).sum(0)) for x, n in zip(X, counts)]))
    assert {"Exp", "Tanh"} <= Converted(text, batch="any").ops().keys()
    assert loop_notices(text) == [
        "slice_by_index 'head' runs in a loop over the samples: "
        "its sizes, bounds or weights differ between samples"
    ]


def test_results_of_different_sizes_are_padded_with_zeros():
    text = program("x[1, 3]", "y", "y:int32[?, 2] = non_zero(x = x)")
    (y,) = batched(text, {"x": np.float32([[0, 0, 0], [0, 5, 5], [0, 0, 5]])}, loops=1)
    assert y.tolist() == [[[0, 0], [0, 0]], [[0, 1], [0, 2]], [[0, 2], [0, 0]]]
    assert "padded with zeros" in Converted(text, batch=2).report.notices[-1]


def branching(*lines):
    """The lines define `test`."""
    body = """tensor<fp32, [1, 4, ?]> y = cond(pred = test)
        () { tensor<fp32, [1, 4, ?]> a = abs(x = x); } -> (a)
        () { tensor<fp32, [1, 4, ?]> c = square(x = x); } -> (c);"""
    return main_function("tensor<fp32, [1, 4, ?]> x, bool flag", "\n".join([*lines, body]), "y")


def test_each_sample_takes_its_own_branch():
    text = branching("bool test = identity(x = flag);")
    (y,) = batched(text, {"x": X, "flag": np.array([True, False, True])}, loops=1)
    assert_close(y, np.stack([abs(X[0]), X[1] ** 2, abs(X[2])]))
    assert "cond 'y'" in loop_notices(text)[0]


def test_a_condition_on_a_size_needs_no_loop():
    text = branching(
        "tensor<int32, [3]> sizes = shape(x = x);",
        "int32 width = gather(x = sizes, indices = int32(2));",
        "bool test = greater(x = width, y = int32(1));",
    )
    for x, expected in ((X, abs(X)), (X[..., :1].copy(), X[..., :1] ** 2)):
        assert_close(batched(text, {"x": x, "flag": np.ones(3, bool)})[0], expected)


def test_a_loop_with_a_shared_count_takes_the_whole_batch_in_each_turn():
    carried = "int32 {}, tensor<fp32, [1, 4, 2]> {}"
    body = f"""tensor<fp32, [1, 4, 2]> zeros = fill(shape = tensor<int32, [3]>([1, 4, 2]), value = fp32(0));
    {carried.format("n", "y")} = while_loop(loop_vars = (int32(0), zeros))
        ({carried.format("i", "a")}) {{ bool more = less(x = i, y = int32(5)); }} -> (more)
        ({carried.format("j", "s")}) {{
            int32 k = add(x = j, y = int32(1));
            tensor<fp32, [1, 4, 2]> t = add(x = s, y = x);
        }} -> (k, t);"""
    text = main_function("tensor<fp32, [1, 4, 2]> x", body, "n, y")
    turns, y = batched(text, {"x": X}, loops=1)
    assert_close(y, 5 * X)
    assert turns.tolist() == [5, 5, 5]
    assert not loop_notices(text)


@pytest.mark.parametrize("batch", [3, "any"])
@pytest.mark.parametrize(
    "line",
    [
        "y[1, 64] = random_normal(shape = [1, 64], seed = 1)",
        "y[64] = random_bernoulli(shape = [64])",
        "y[64] = random_categorical(x = [0.0, 0.0, 0.0], size = 64)",
    ],
)
def test_each_sample_gets_its_own_random_draws(line, batch):
    (y,) = Converted(program("x[1]", "y", line), batch=batch).run(x=np.zeros(3, np.float32))
    assert y.shape == (3, 64)
    assert len({row.tobytes() for row in y}) == 3


@pytest.mark.parametrize("clip", [None, 0.4])
def test_an_lstm_takes_the_batch_on_its_own_axis(clip):
    """With a clip, it is a loop over the steps, whose results are collected."""
    x, state = normal(3, 1, 2, 5), normal(2, 3)  # One step of two sequences in each sample.
    arguments = {"x": Input(x[0]), "initial_h": state, "initial_c": state, "output_sequence": True}
    arguments |= {"weight_ih": normal(12, 5), "weight_hh": normal(12, 3), "clip": clip}
    function, weights, _ = single_op("lstm", [state[None], state, state], arguments)
    single, together = (Converted([function], weights, batch=batch) for batch in (None, "any"))
    assert together.ops()["Loop"] == single.ops()["Loop"]
    for got, want in zip(together.run(x=x[:, 0]), zip(*(single.run(x=sample) for sample in x))):
        assert_close(got, np.stack(want).reshape(got.shape))
