"""Sizes that no tensor has are computed, and what a branch or a loop says of a size stays in it."""

import numpy as np
import pytest
import torch

import mil2onnx
from tests.programs import Converted, assert_close, main_function, normal, program, write_program

UPSAMPLE = "y[1, 1, ?, ?] = upsample_nearest_neighbor(x=t, scale_factor_height=3, scale_factor_width=2)"


def upsampled(x):
    return x.repeat(3, 2).repeat(2, 3)


@pytest.mark.parametrize("step", [1, 2, -1])
def test_a_size_after_a_slice_with_bounds_from_the_run(step):
    source = program(
        "x[1, 1, ?, 3], begin:int32[4], end:int32[4]",
        "y",
        f"t[1, 1, ?, 3] = slice_by_index(x=x, begin=begin, end=end, stride=[1, 1, {step}, 1], "
        "begin_mask=[true, true, false, true], end_mask=[true, true, false, true])",
        UPSAMPLE,
    )
    converted, x = Converted(source), normal(1, 1, 7, 3)
    for bounds in [(1, 5), (-4, 99), (-99, -2), (2, -1)]:
        start, stop = bounds[:: np.sign(step)]
        (y,) = converted.run(x=x, begin=np.int32([0, 0, start, 0]), end=np.int32([0, 0, stop, 0]))
        assert_close(y, upsampled(x[:, :, start:stop:step]))


def test_a_size_after_a_ceil_mode_pool():
    source = program(
        "x[1, 1, ?, ?]",
        "y",
        "t[1, 1, ?, ?] = max_pool(x=x, kernel_sizes=[5, 5], strides=[2, 2], pad_type='valid', "
        "ceil_mode=true)",
        UPSAMPLE,
    )
    x = normal(1, 1, 8, 9)
    pooled = torch.max_pool2d(torch.tensor(x), 5, 2, ceil_mode=True).numpy()
    assert_close(Converted(source).run(x=x)[0], upsampled(pooled))


@pytest.mark.parametrize(("first", "second"), [(1, 4), (4, 1), (4, 4), (1, 0), (0, 1)])
def test_a_size_after_a_broadcast_that_may_be_empty(first, second):
    source = program(
        "a[?], b[?]",
        "y",
        "t[?] = add(x=a, y=b)",
        "size:int32[1] = shape(x=t)",
        "more:int32[1] = add(x=size, y=2)",
        "zeros[?] = fill(shape=more, value=0.0)",
        "joined[?] = concat(values=(t, zeros), axis=0)",
        "y[?, 2] = reshape(x=joined, shape=[-1, 2])",
    )
    a, b = normal(first), normal(second, seed=1)
    assert_close(Converted(source).run(a=a, b=b)[0], np.pad(a + b, (0, len(a + b) + 2)).reshape(-1, 2))


@pytest.mark.parametrize("declaring", ["identity(x = found)", "non_zero(x = x)"])
def test_a_shape_declared_in_a_branch_stays_in_it(declaring):
    body = f"""tensor<int32, [?, 1]> found = non_zero(x = x);
    tensor<int32, [?, 1]> y = cond(pred = one)() {{ tensor<int32, [1, 1]> only = {declaring}; }} -> (only)
        () {{ tensor<int32, [?, 1]> twice = mul(x = found, y = int32(2)); }} -> (twice);
    tensor<int32, [2]> size = shape(x = found);"""
    converted = Converted(main_function("tensor<fp32, [5]> x, tensor<bool, []> one", body, "y, size"))
    y, size = converted.run(x=np.float32([0, 1, 1, 0, 1]), one=np.array(False))
    assert (y.tolist(), size.tolist()) == ([[2], [4], [8]], [3, 1])
    y, size = converted.run(x=np.float32([0, 0, 0, 1, 0]), one=np.array(True))
    assert (y.tolist(), size.tolist()) == ([[3]], [1, 1])


def test_a_loop_that_may_not_run_requires_no_size(tmp_path):
    body = """tensor<fp32, [2]> pair = reshape(x = w, shape = tensor<int32, [1]>([2]));
    tensor<fp32, []> y = while_loop(loop_vars = (start))
        (tensor<fp32, []> a) { tensor<bool, []> more = less(x = a, y = fp32(1)); } -> (more)
        (tensor<fp32, []> c) {
            tensor<fp32, [3]> three = reshape(x = x, shape = tensor<int32, [1]>([3]));
            tensor<fp32, []> total = reduce_sum(x = three, keep_dims = bool(false));
        } -> (total);"""
    source = main_function(
        "tensor<fp32, [?]> x, tensor<fp32, [?]> w, tensor<fp32, []> start", body, "y, pair"
    )
    session = mil2onnx.Session(write_program(tmp_path, source), "cpu")
    assert session.interface.required_sizes == {"w_dim0": 2}
    assert session.run({"x": [1, 2, 3], "w": [0, 0], "start": 0})["y"] == 6
    assert session.run({"x": [1, 2, 3, 4], "w": [0, 0], "start": 5})["y"] == 5
