import numpy as np
import pytest
import torch

from mil2onnx import Mil2OnnxError
from tests.programs import Converted, Input, assert_close, main_function, normal, program, run_and_compare

SOURCE = {"precision": "source"}
X, Y = normal(2, 3, 4), normal(3, 1, seed=1)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, 0.5, -0.5, 1, -1, 1.5, 2.5, -20, 20], np.float32)
INTEGERS = np.array([[-7], [-6], [0], [5], [2**24 + 1], [2**31 - 9], [-(2**31) + 8]], np.int32)
DIVISORS = np.array([-3, -1, 1, 2, 7], np.int32)

UNARY = {
    **{op: getattr(np, op) for op in ("abs", "ceil", "floor", "round", "sign", "sqrt", "square")},
    **{op: getattr(np, op) for op in ("cos", "cosh", "exp", "exp2", "sin", "sinh", "tan", "tanh")},
    **{op: getattr(np, f"arc{op[1:]}") for op in ("acos", "asin", "atan", "atanh")},
    "erf": lambda x: torch.from_numpy(x).erf().numpy(),
}
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
BINARY = {
    **{op: getattr(np, op) for op in ("add", "maximum", "minimum", *COMPARISONS)},
    "mod": np.fmod,
    "sub": np.subtract,
    "mul": np.multiply,
    "floor_div": np.floor_divide,
}
FLOAT_BINARY = BINARY | {"real_div": np.divide, "pow": np.power, "floor_div": lambda x, y: np.floor(x / y)}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("op", UNARY)
def test_unary(op, dtype):
    x, is_fp32 = np.concatenate([X.ravel(), SPECIAL]).astype(dtype), dtype == np.float32
    run_and_compare(op, UNARY[op](x), x=Input(x), nodes=1 if is_fp32 else 3, options=SOURCE, flexible=is_fp32)


@pytest.mark.parametrize("op", ["abs", "sign", "square", "exp2"])
def test_unary_on_integers(op):
    x = np.array([-5, -1, 0, 1, 13, 30], np.int32)
    run_and_compare(op, UNARY[op](x).astype(np.int32), x=Input(x), flexible=False)


@pytest.mark.parametrize(
    ("op", "function", "default"),
    [("inverse", np.reciprocal, 1e-4), ("log", np.log, 1e-45), ("rsqrt", lambda x: x**-0.5, 1e-12)],
)
def test_epsilon(op, function, default):
    x = np.array([0, 1e-3, 1, 7], np.float32)
    run_and_compare(op, function(x + np.float32(default)), x=Input(x))
    run_and_compare(op, function(x + 0.5), x=Input(x), epsilon=0.5, flexible=False)


def test_an_fp32_epsilon_survives_fp16():
    x = np.array([0, 1], np.float16)
    expected = np.log([1e-12, 1]).astype(np.float16)
    run_and_compare("log", expected, x=Input(x), epsilon=1e-12, options=SOURCE)


@pytest.mark.parametrize("op", FLOAT_BINARY)
def test_binary(op):
    function = FLOAT_BINARY[op]
    run_and_compare(op, function(X, Y), x=Input(X), y=Input(Y))
    x, y = SPECIAL.astype(np.float16)[:, None], SPECIAL.astype(np.float16)
    run_and_compare(op, function(x, y), x=Input(x), y=Input(y), options=SOURCE, flexible=False)
    run_and_compare(
        op, function(SPECIAL[:, None], SPECIAL), x=Input(SPECIAL[:, None]), y=SPECIAL, flexible=False
    )


@pytest.mark.parametrize("op", [*BINARY, "real_div"])
def test_binary_on_integers(op):
    expected = BINARY.get(op, lambda x, y: (x / y).astype(np.int32))(INTEGERS, DIVISORS)
    run_and_compare(op, expected, x=Input(INTEGERS), y=Input(DIVISORS), flexible=False)
    run_and_compare(op, expected, x=INTEGERS, y=DIVISORS, flexible=False)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_mod_has_the_sign_of_the_dividend(dtype):
    """These values were printed by Core ML, in apple/coremltools pull 2778."""
    x, y, expected = np.array([[-7, 7, -7, 7], [2, -2, -2, 2], [-1, 1, -1, 1]], dtype)
    run_and_compare("mod", expected, x=Input(x), y=Input(y), nodes=1)
    run_and_compare("mod", expected, x=x, y=y, flexible=False)


def test_mod_of_a_flexible_size_has_the_sign_of_the_dividend():
    lines = "n[1] = shape(x=x)", "less[1] = sub(x=n, y=4)", "y[1] = mod(x=less, y=3)", "z[1] = mod(x=-2, y=n)"
    converted = Converted(program("x[?]", "y, z", *lines, dtype="int32"))
    for n in (1, 2, 5, 9):
        assert converted.run(x=np.zeros(n, np.int32)) == [np.fmod(n - 4, 3), np.fmod(-2, n)]


def test_integer_powers_are_exact():
    run_and_compare("pow", [3**19, -(7**11), 1, 1], x=Input([3, -7, 0, 5]), y=Input([19, 11, 0, 0]))


@pytest.mark.parametrize("shape", [(), (0, 3)])
@pytest.mark.parametrize("op", ["add", "mod", "maximum", "not_equal"])
def test_scalars_and_empty_tensors(op, shape):
    x = np.full(shape, -2.5, np.float32)
    run_and_compare(op, BINARY[op](x, np.float32(2)), x=Input(x), y=Input(2.0))


@pytest.mark.parametrize("op", ["logical_and", "logical_or", "logical_xor"])
def test_logic(op):
    x, y = np.array([[False], [True]]), np.array([False, True])
    run_and_compare(op, getattr(np, op)(x, y), x=Input(x), y=Input(y), nodes=1)


def test_logical_not():
    run_and_compare("logical_not", X <= 0, x=Input(X > 0), nodes=1)


@pytest.mark.parametrize(("low", "high"), [(-0.5, 1.0), (-np.inf, 0.0), (0.0, np.inf), (2.0, 1.0)])
def test_clip(low, high):
    expected = np.minimum(np.maximum(SPECIAL, low), high)
    run_and_compare("clip", expected, x=Input(SPECIAL), alpha=low, beta=high, opset="ios15", nodes=1)


@pytest.mark.parametrize("x", [SPECIAL, DIVISORS])
def test_threshold(x):
    run_and_compare("threshold", np.maximum(x, 1), x=Input(x), alpha=x.dtype.type(1))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.bool_])
def test_select(dtype):
    a, b = (3 * X).astype(dtype), (3 * Y).astype(dtype)
    cond = normal(4) > 0
    run_and_compare("select", np.where(cond, a, b), cond=Input(cond), a=Input(a), b=Input(b), options=SOURCE)


def test_select_leaves_out_what_is_not_chosen():
    cond = np.isfinite(SPECIAL)
    run_and_compare("select", np.where(cond, SPECIAL, -np.inf), cond=Input(cond), a=Input(SPECIAL), b=-np.inf)


TYPES = {"fp16": np.float16, "fp32": np.float32} | {
    name: np.dtype(name) for name in ("int8", "uint8", "int16", "uint16", "int32", "bool")
}


@pytest.mark.parametrize("source", TYPES)
def test_cast(source):
    x = np.array([0, 0.75, 1, 2.5, 127]).astype(TYPES[source])
    for name, dtype in TYPES.items():
        run_and_compare("cast", x.astype(dtype), x=Input(x), dtype=name, options=SOURCE, flexible=False)


@pytest.mark.parametrize(
    ("source", "middle", "values"),
    [
        ("fp32", "int32", [-1.75, 0.5, 2.5]),
        ("fp16", "int32", [-1.75, 0.5, 2.5]),
        ("fp32", "bool", [-2, 0, 0.25]),
        ("int32", "uint8", [-1, 3, 300]),
        ("int32", "fp32", [2**24 + 1, 0, -3]),
        ("fp32", "fp16", [1.0001, 2049, 1e-9]),
    ],
)
def test_a_cast_there_and_back_loses_what_it_should(source, middle, values):
    body = f"""tensor<{middle}, [3]> y = cast(x = x, dtype = string("{middle}"));
        tensor<{source}, [3]> z = cast(x = y, dtype = string("{source}"));"""
    x = np.array(values, TYPES[source])
    (z,) = Converted(main_function(f"tensor<{source}, [3]> x", body, "z"), **SOURCE).run(x=x)
    assert_close(z, x.astype(TYPES[middle]).astype(x.dtype), 0)


def test_a_cast_must_give_the_declared_type():
    with pytest.raises(Mil2OnnxError, match="cannot give the declared"):
        run_and_compare("cast", X, x=Input(X), dtype="int32")


@pytest.mark.parametrize(
    ("op", "arguments", "function"),
    [
        ("linear_activation", {"alpha": 1e5, "beta": 0.0}, lambda x: 1e5 * x),
        ("scaled_tanh", {"alpha": 1e7, "beta": 1e-8}, lambda x: 1e7 * np.tanh(1e-8 * x)),
        ("thresholded_relu", {"alpha": 0.25001}, lambda x: np.where(x < 0.25001, 0, x)),
    ],
)
def test_fp32_parameters_of_fp16_activations(op, arguments, function):
    x = np.array([0, 0.25, 0.5, np.nan], np.float16)
    expected = function(x.astype(np.float64)).astype(np.float16)
    run_and_compare(op, expected, x=Input(x), options=SOURCE, flexible=False, **arguments)


@pytest.mark.parametrize("op", ["relu", "relu6", "sigmoid", "silu", "softplus", "softsign", "elu", "gelu"])
def test_activations_far_from_zero(op):
    x = np.array([-1e9, -6e4, -100, -19, 19, 100, 6e4, 1e9, np.nan], np.float32)
    expected = getattr(torch.nn.functional, op)(torch.from_numpy(x)).numpy()
    run_and_compare(op, expected, x=Input(x), flexible=False)
