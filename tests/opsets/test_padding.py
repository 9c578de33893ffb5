import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mil2onnx import Mil2OnnxError
from tests.opsets.test_gather import PRECISIONS, shapes
from tests.programs import Converted, Input, main_function, normal, run_and_compare


@given(
    st.data(),
    shapes(1, 5),
    st.sampled_from(["constant", "reflect", "replicate"]),
    st.sampled_from([np.float32, np.float16]),
    st.booleans(),
    PRECISIONS,
)
def test_pad(data, shape, mode, dtype, at_run_time, options):
    x, value = normal(*shape, dtype=dtype), data.draw(st.sampled_from([None, dtype(-2.5), dtype(-np.inf)]))
    skipped = 0 if at_run_time else data.draw(st.integers(0, len(shape) - 1))
    most = [{"constant": 4, "reflect": size - 1, "replicate": size}[mode] for size in shape[skipped:]]
    pairs = [data.draw(st.tuples(st.integers(0, n), st.integers(0, n))) for n in most]
    how = {"constant_values": value or 0} if mode == "constant" else {}
    expected = np.pad(x, [(0, 0)] * skipped + pairs, mode.replace("replicate", "edge"), **how)
    amounts = np.ravel(pairs).astype(np.int32)
    amounts = Input(amounts) if at_run_time else amounts
    run_and_compare("pad", expected, x=Input(x), pad=amounts, mode=mode, constant_val=value, options=options)


def test_padding_is_one_node():
    run_and_compare("pad", [0.0, 1.0, 0.0, 0.0], x=Input([1.0]), pad=[1, 2], nodes=1)


def test_a_max_pool_sees_the_zeros_of_a_pad():
    pair = "tensor<int32, [2]>([2, 2])"
    body = f"""
        tensor<fp32, [1, 1, 4, 4]> p = pad(x = x, pad = tensor<int32, [4]>([1, 1, 1, 1]));
        tensor<fp32, [1, 1, 2, 2]> y = max_pool(
            x = p, kernel_sizes = {pair}, strides = {pair}, pad_type = string("valid"));
    """
    converted = Converted(main_function("tensor<fp32, [1, 1, 2, 2]> x", body, "y"))
    assert not converted.run(x=np.full((1, 1, 2, 2), -1, np.float32))[0].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pad": [3, 0], "mode": "reflect"}, "too short"),
        ({"pad": [-1, 1]}, "negative"),
        ({"pad": [1, 1, 1, 1]}, "do not suit"),
        ({"pad": [1, 1], "mode": "wrap"}, "unknown mode"),
    ],
)
def test_pad_refusals(arguments, message):
    with pytest.raises(Mil2OnnxError, match=message):
        run_and_compare("pad", normal(3), x=Input(normal(3)), **arguments)


@pytest.mark.parametrize(
    ("lower", "upper", "dtype"),
    [
        (-1, -1, "float32"),
        (0, -1, "float16"),
        (-1, 0, "int32"),
        (0, 0, "bool"),
        (1, 2, "float32"),
        (9, 1, "int32"),
    ],
)
def test_band_part(lower, upper, dtype):
    x = (normal(2, 4, 5) * 9).astype(dtype)
    expected = np.tril(np.triu(x, -lower if lower >= 0 else -9), upper if upper >= 0 else 9)
    run_and_compare(
        "band_part", expected, x=Input(x), lower=lower, upper=upper, options={"precision": "source"}
    )


def test_padding_between_transposes():
    body = """
        tensor<fp32, [3, 1, 2]> t = transpose(x = x, perm = tensor<int32, [3]>([2, 0, 1]));
        tensor<fp32, [3, 1, 5]> p = pad(x = t, pad = tensor<int32, [2]>([1, 2]));
        tensor<fp32, [1, 5, 3]> y = transpose(x = p, perm = tensor<int32, [3]>([1, 2, 0]));"""
    x = normal(1, 2, 3)
    (y,) = Converted(main_function("tensor<fp32, [1, 2, 3]> x", body, "y")).run(x=x)
    np.testing.assert_array_equal(y, np.pad(x, [(0, 0), (1, 2), (0, 0)]))
