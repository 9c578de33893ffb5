"""Nodes whose fp16 kernels are inaccurate. The numbers bite on Arm and WebGPU, and the types anywhere."""

import platform
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F

from mil2onnx import Session, convert
from mil2onnx.onnx_format.messages import all_nodes
from mil2onnx.runtime import providers
from mil2onnx.runtime.onnx_file import OnnxFile
from models.printer import WeightWriter
from tests.examples import working_provider
from tests.programs import (
    Converted,
    forecast,
    main_function,
    normal,
    program,
    snr,
    stored,
    with_ranges,
    write_program,
)

SUMS_AND_CURVES = {
    *("AveragePool", "Conv", "ConvTranspose", "Gemm", "MatMul", "ReduceMean", "ReduceProd", "Softmax"),
    *("Atanh", "Elu", "Erf", "Sigmoid", "Sinh", "Tanh"),
}


def half(*shape, mean=0, spread=1):
    return (mean + spread * normal(*shape, seed=sum(shape))).astype(np.float16)


@dataclass
class Case:
    call: str
    expected: np.ndarray
    feeds: dict

    @property
    def text(self):
        inputs = ", ".join(f"{name}{list(x.shape)}" for name, x in self.feeds.items())
        return program(inputs, "y", f"y{list(self.expected.shape)} = {self.call}", dtype="fp16")


def case(call, function, **feeds):
    return Case(call, function(*(torch.tensor(x).double() for x in feeds.values())).numpy(), feeds)


def pool(*window, mean):
    call = f"avg_pool(x=x, kernel_sizes={list(window)}, strides={list(window)}, pad_type='valid')"
    axes = tuple(range(2, 2 + len(window)))
    return case(call, lambda x: x.mean(axes, keepdim=True), x=half(1, 2, *window, mean=mean))


def conv(function, x, w, op="conv"):
    return case(f"{op}(x=x, weight=w, pad_type='valid')", function, x=half(*x), w=half(*w))


SMALL = half(64, spread=0.002)
CASES = {
    "large pool": pool(112, 112, mean=1),
    "small pool of large values": pool(2, 2, mean=20000),
    "3-D pool": pool(4, 4, 4, mean=3000),
    "matmul": case("matmul(x=x, y=w)", torch.matmul, x=half(4, 4096), w=half(4096, 8)),
    "matrix and vector": case("matmul(x=x, y=w)", torch.matmul, x=half(4, 4096), w=half(4096)),
    "conv": conv(F.conv2d, (1, 256, 4, 4), (4, 256, 3, 3)),
    "long conv": conv(F.conv1d, (1, 8, 16400), (1, 8, 15)),
    "3-D conv": conv(F.conv3d, (1, 64, 4, 4, 4), (4, 64, 3, 3, 3)),
    "transposed conv": conv(F.conv_transpose2d, (1, 256, 4, 4), (256, 4, 3, 3), "conv_transpose"),
    "attention": case(
        "scaled_dot_product_attention(query=q, key=k, value=v)",
        F.scaled_dot_product_attention,
        q=half(1, 2, 8, spread=0.1),
        k=half(1, 4096, 8),
        v=half(1, 4096, 8, mean=1),
    ),
    "mean": case("reduce_mean(x=x, axes=[1])", lambda x: x.mean(1), x=half(2, 4096, mean=30)),
    "product": case("reduce_prod(x=x, axes=[1])", lambda x: x.prod(1), x=half(2, 4096, mean=1, spread=0.002)),
    "softmax": case("softmax(x=x, axis=1)", lambda x: x.softmax(1), x=half(1, 70000, spread=0.01)),
    "elu": case("elu(x=x, alpha=1.0)", F.elu, x=SMALL),
    "gelu": case("gelu(x=x)", F.gelu, x=half(64, mean=-3, spread=0.1)),
    "sigmoid": case("sigmoid(x=x)", torch.sigmoid, x=half(64, mean=-5, spread=0.1)),
    **{op: case(f"{op}(x=x)", getattr(torch, op), x=SMALL) for op in ("atanh", "erf", "sinh", "tanh")},
}
# The smallest of these probabilities are subnormal numbers, which have fewer digits.
FLOORS = dict.fromkeys(CASES, 65) | {"softmax": 55}


def in_fp16(model):
    """The kinds of sum and curve that a model computes in fp16."""
    graphs = [model.graph, *(each.g for node in all_nodes(model.graph) for each in node.attribute)]
    values = [value for graph in graphs for value in (*graph.value_info, *graph.output)]
    halves = {value.name for value in values if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    return {node.op_type for node in all_nodes(model.graph) if node.output[0] in halves} & SUMS_AND_CURVES


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_a_file_is_accurate_in_plain_onnx_runtime(name, target):
    converted = Converted(CASES[name].text, target=target, precision="source")
    assert not in_fp16(converted.model)
    (y,) = converted.run(**CASES[name].feeds)
    assert y.dtype == np.float16
    assert snr(y, CASES[name].expected) > FLOORS[name]


@pytest.mark.webgpu
@pytest.mark.parametrize("name", CASES)
def test_webgpu_is_accurate(name, tmp_path):
    working_provider("webgpu")
    source = write_program(tmp_path, CASES[name].text)
    session = Session(source, "webgpu", precision="source", no_check=True, allow_fallback=True)
    assert snr(session.run(CASES[name].feeds)["y"], CASES[name].expected) > FLOORS[name]


def test_a_widened_layer_keeps_its_weights_in_fp16():
    x, weight, weights = half(1, 4096), half(64, 4096), WeightWriter()
    body = f"tensor<fp16, [1, 64]> y = linear(x = x, weight = {stored(weights, weight, 'fp16')});"
    converted = Converted(main_function("tensor<fp16, [1, 4096]> x", body, "y"), weights, precision="source")
    assert not in_fp16(converted.model)
    assert converted.model.ByteSize() < 1.1 * weight.nbytes
    assert snr(converted.run(x=x)[0], x.astype(float) @ weight.T) > 65


@pytest.mark.parametrize("name", ["large pool", "matmul", "3-D conv", "mean", "softmax", "erf"])
def test_cuda_keeps_fp16(name):
    assert Converted(CASES[name].text, target="cuda").ops().total() == 1


@pytest.mark.parametrize("name", ["small pool of large values", "matmul", "conv", "attention", "gelu"])
def test_what_core_ml_takes_stays_in_fp16(name):
    converted = Converted(CASES[name].text, target="coreml")
    assert in_fp16(converted.model)
    assert "Cast" not in converted.ops()


@pytest.mark.parametrize(
    "name", ["3-D pool", "matrix and vector", "long conv", "3-D conv", "large pool", "erf"]
)
def test_the_coreml_target_widens_for_the_cpu_and_adds_no_partition(name):
    converted = Converted(CASES[name].text, target="coreml")
    assert not in_fp16(converted.model)
    assert snr(converted.run(**CASES[name].feeds)[0], CASES[name].expected) > FLOORS[name]
    rules = ["widen_what_core_ml_leaves", "widen_large_pool_and_erf"]
    narrow = Converted(CASES[name].text, target="coreml", without=rules)
    assert forecast(converted.model, "coreml").partitions == forecast(narrow.model, "coreml").partitions


BRANCH = main_function(
    "tensor<fp16, [4, 4096]> x, tensor<fp16, [4096, 8]> w, bool p",
    """tensor<fp16, [4, 8]> y = cond(pred = p)
        () { tensor<fp16, [4, 8]> a = matmul(x = x, y = w); } -> (a)
        () { tensor<fp16, [4, 8]> b = matmul(x = x, y = w); tensor<fp16, [4, 8]> c = erf(x = b); } -> (c);""",
    "y",
)


def test_the_coreml_target_widens_within_a_branch():
    assert not in_fp16(Converted(BRANCH, target="coreml").model)


def test_the_coreml_target_widens_a_layer_that_it_fences_off_as_possibly_empty():
    x, weight, weights = half(4, 4096), half(64, 4096), WeightWriter()
    body = f"tensor<fp16, [?, 64]> y = linear(x = x, weight = {stored(weights, weight, 'fp16')});"
    text = with_ranges(main_function("tensor<fp16, [?, 4096]> x", body, "y"), x=[(0, 8), (4096, 4096)])
    converted = Converted(text, weights, target="coreml")
    assert "Loop" in converted.ops()
    assert not in_fp16(converted.model)
    assert snr(converted.run(x=x)[0], x.astype(float) @ weight.T) > 65
    assert converted.run(x=x[:0])[0].shape == (0, 64)


@pytest.mark.parametrize(
    ("machine", "left"), [("arm64", set()), ("aarch64", set()), ("AMD64", {"MatMul", "Erf"})]
)
def test_an_arm_cpu_widens_a_file_that_was_made_for_a_gpu(machine, left, tmp_path, monkeypatch):
    path = convert(write_program(tmp_path, BRANCH), tmp_path / "out.onnx", target="cuda").path
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert in_fp16(providers.find("cpu").adapted(OnnxFile.at(path)).read()) == left


@pytest.mark.parametrize("name", ["large pool", "matmul", "conv", "attention", "softmax", "elu", "erf"])
def test_a_session_on_an_arm_cpu_is_accurate_with_the_coreml_targets_file(name, tmp_path, monkeypatch):
    source = write_program(tmp_path, CASES[name].text)
    path = convert(source, tmp_path / "out.onnx", target="coreml").path
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert snr(Session(path, "cpu").run(CASES[name].feeds)["y"], CASES[name].expected) > FLOORS[name] - 5
