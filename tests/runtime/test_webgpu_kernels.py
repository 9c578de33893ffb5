"""Single ops that WebGPU's kernels get wrong, unless the webgpu target rewrites them."""

import math

import numpy as np
import pytest

from mil2onnx import Session
from tests.differential import engines
from tests.examples import working_provider
from tests.programs import Input, main_function, normal, program, single_op, write_program

pytestmark = pytest.mark.webgpu


@pytest.fixture
def check(tmp_path):
    def check(op, expected, tolerance=1e-5, **arguments):
        function, weights, feeds = single_op(op, [expected], arguments)
        source = write_program(tmp_path, [function], weights)
        session = Session(source, working_provider("webgpu"), no_check=True)
        np.testing.assert_allclose(session.run(feeds)["out0"], expected, rtol=tolerance)

    return check


@pytest.mark.parametrize(("begin", "end", "step"), [(5, 2, -1), (-3, 0, -2), (1, -100, -1)])
def test_a_backward_slice_starts_at_its_start(begin, end, step, check):
    x = normal(3, 7)
    bounds = {"begin": [1, begin], "end": [3, end], "stride": [1, step]}
    check("slice_by_index", x[1:, begin:end:step], x=Input(x), **bounds)


@pytest.mark.parametrize(("bases", "exponents"), [((2, 4), (1, 1)), ((4,), (2, 1)), ((2, 1), (2, 4))])
def test_a_power_broadcasts_its_last_axis(bases, exponents, check):
    x, y = np.abs(normal(*bases)) + 1, normal(*exponents)
    check("pow", x**y, x=Input(x), y=Input(y))


def test_a_layer_norm_of_values_far_from_0(check):
    x = np.float32([[999.3, 1000.7, 1001.1, 998.9]])
    check("layer_norm", (x - 1000) / np.float32(x.std(dtype=float)), 1e-3, x=Input(x), axes=[-1])


@pytest.mark.parametrize("op", ["atanh", "erf", "sinh", "tanh"])
def test_an_odd_function_near_0(op, check):
    x = np.float32([1e-12, -1e-6, 0.03, 0.5])
    check(op, np.float32(list(map(getattr(math, op), x))), x=Input(x))


@pytest.mark.parametrize("target", ["webgpu", "portable"])
@pytest.mark.parametrize(("kind", "size"), [("fp32", "2"), ("fp32", "?"), ("int32", "2")])
def test_a_branch_that_the_cpu_computes_gives_its_result_on_every_call(kind, size, target, tmp_path):
    vector = f"tensor<{kind}, [{size}]>"
    body = f"""{vector} d = add(x = x, y = x); {vector} y = cond(pred = c)
        () {{ {vector} a = sign(x = d); }} -> (a) () {{ {vector} b = identity(x = d); }} -> (b);"""
    source = write_program(tmp_path, main_function(f"{vector} x, bool c", body, "y"))
    session = Session(source, working_provider("webgpu"), no_check=True, target=target)
    for x, is_sign in enumerate([True, False, True, False], 2):
        assert session.run({"x": [x, -3], "c": is_sign})["y"].tolist() == (
            [1, -1] if is_sign else [2 * x, -6]
        )


@pytest.mark.parametrize("target", ["webgpu", "portable"])
def test_a_cpu_node_in_a_branch_reads_this_calls_values_in_plain_onnx_runtime(target, tmp_path):
    vector = "tensor<fp32, [2]>"
    taken, other = (
        f"() {{ {vector} {x} = sign(x = d); {vector} {x}2 = mul(x = {x}, y = fp32({factor})); }} -> ({x}2)"
        for x, factor in (("a", 2.0), ("b", 3.0))
    )
    body = f"{vector} d = add(x = x, y = x); {vector} y = cond(pred = c) {taken} {other};"
    source = write_program(tmp_path, main_function(f"{vector} x, bool c", body, "y"))
    working_provider("webgpu")
    calls = [{"x": np.float32([sign, -sign]), "c": np.array(sign > 0)} for sign in (1, -1, 1)]
    results = engines.webgpu(source, {"target": target}, calls)
    assert [y.tolist() for (y,) in results] == [[2, -2], [-3, 3], [2, -2]]


def test_a_power_after_a_convolution(tmp_path):
    lines = "h[1, 1, 2, 3] = conv(x=x, weight=w)", "y[1, 1, 2, 3] = pow(x=h, y=[3.0])"
    source, x = (
        write_program(tmp_path, program("x[1, 1, 2, 3], w[1, 1, 1, 1]", "y", *lines)),
        normal(1, 1, 2, 3),
    )
    result = Session(source, working_provider("webgpu"), no_check=True).run({"x": x, "w": 2})
    np.testing.assert_allclose(result["y"], (2 * x) ** 3, rtol=1e-4)
