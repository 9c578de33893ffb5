import numpy as np
import pytest
import torch
from torch.nn import functional as F

from mil2onnx import Mil2OnnxError
from tests.programs import Input, Weight, normal, run_and_compare

SOURCE = {"precision": "source"}


@pytest.mark.parametrize("shape", [(4,), (2, 4), (2, 3, 4), (2, 1, 3, 4), (0, 4), (2, 0, 4)])
@pytest.mark.parametrize("bias", [None, normal(5)])
def test_linear(shape, bias):
    x, weight = normal(*shape), normal(5, 4)
    expected = x @ weight.T + (0 if bias is None else bias)
    run_and_compare("linear", expected, x=Input(x), weight=Weight(weight), bias=bias, nodes=2)


def test_a_bias_of_zeros_costs_nothing():
    x, weight = normal(2, 3, 4), normal(5, 4)
    run_and_compare("linear", x @ weight.T, x=Input(x), weight=weight, bias=np.zeros(5, np.float32), nodes=1)


@pytest.mark.parametrize("x_type", [np.float16, np.float32, np.int32])
@pytest.mark.parametrize("weight_type", [np.float16, np.float32, np.int32])
def test_mixed_types_give_the_type_of_the_variable(x_type, weight_type):
    x, weight = (
        np.arange(-5, 3).reshape(2, 4).astype(x_type),
        (np.arange(12).reshape(3, 4) / 4).astype(weight_type),
    )
    bias, common = np.arange(3).astype(weight_type), {"options": SOURCE, "flexible": False}
    product = x.astype(float) @ weight.T
    run_and_compare("linear", (product + bias).astype(x_type), x=Input(x), weight=weight, bias=bias, **common)
    run_and_compare("matmul", product.T.astype(x_type), x=weight, y=Input(x), transpose_y=True, **common)


def test_integer_products_are_exact():
    x, y = np.array([[4097, 1]], np.int32), np.array([[4099], [2]], np.int32)
    run_and_compare("matmul", x @ y, x=Input(x), y=Input(y))
    run_and_compare("linear", x @ y + 2, x=Input(x), weight=y.T, bias=[2])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((4,), (4,)),
        ((4,), (4, 3)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 3, 4), (4, 5)),
        ((2, 0), (0, 3)),
        ((2, 1, 3, 4), (5, 4, 2)),
    ],
)
@pytest.mark.parametrize(("transpose_x", "transpose_y"), [(False, False), (True, False), (True, True)])
def test_matmul(left, right, transpose_x, transpose_y):
    x, y = normal(*left), normal(*right, seed=1)
    given_x = x.swapaxes(-1, -2).copy() if transpose_x and x.ndim > 1 else x
    given_y = y.swapaxes(-1, -2).copy() if transpose_y and y.ndim > 1 else y
    flags = {"transpose_x": transpose_x, "transpose_y": transpose_y}
    run_and_compare("matmul", x @ y, x=Input(given_x), y=Input(given_y), **flags)
    run_and_compare("matmul", x @ y, x=Input(given_x), y=given_y, flexible=False, **flags)


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("nchw,nwhu->nchu", (2, 3, 4, 5), (2, 5, 4, 6)),
        ("abcd, adce -> abce", (1, 3, 4, 5), (2, 5, 1, 6)),
        ("chw,whr->chr", (3, 1, 5), (5, 4, 2)),
    ],
)
def test_einsum(equation, left, right):
    x, y = normal(*left), normal(*right)
    run_and_compare(
        "einsum", np.einsum(equation, x, y), values=[Input(x), Input(y)], equation=equation, nodes=4
    )


@pytest.mark.parametrize("equation", ["chw,whr->crh", "chw,hwr->chr", "nchw,nwhu->nchu", ""])
def test_einsum_refuses_other_equations(equation):
    x = normal(2, 2, 2)
    with pytest.raises(Mil2OnnxError, match="equation must|two values of rank 4"):
        run_and_compare("einsum", x, values=[Input(x), Input(x)], equation=equation)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("batch", [(2,), (2, 3)])
@pytest.mark.parametrize(
    "mask", [None, np.tri(4, 5, dtype=bool), normal(1, 5)], ids=["none", "bool", "float"]
)
def test_attention(batch, mask, dtype):
    query, key, value = (normal(*batch, *shape, dtype=dtype) for shape in ((4, 8), (5, 8), (5, 6)))
    tensors = (torch.from_numpy(each).float() for each in (query, key, value))
    expected = F.scaled_dot_product_attention(*tensors, None if mask is None else torch.from_numpy(mask))
    run_and_compare(
        "scaled_dot_product_attention",
        expected.numpy().astype(dtype),
        query=Input(query),
        key=Input(key),
        value=Input(value),
        attn_mask=None if mask is None else Input(mask),
        options=SOURCE,
    )
