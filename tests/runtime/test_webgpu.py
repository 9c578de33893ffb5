"""Our fp16 rules, placement, binding, fallback and first-run check, on a real second provider."""

import json
import warnings

import numpy as np
import pytest
import torch

import mil2onnx
from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, Session
from mil2onnx.runtime import providers
from mil2onnx.runtime.engine import Engine
from tests.examples import case, cli, example, working_provider
from tests.programs import Input, main_function, normal, program, single_op, snr, write_program

pytestmark = pytest.mark.webgpu
DEFAULT_LAYOUT = {"preferredLayout": "NHWC"}
UNGUARDED = {"without": ["input_channels_in_fours"]}
ROOT_OF_SQUARES = program(
    "x[2, 64]",
    "y",
    "squares[2, 64] = mul(x = x, y = x)",
    "total[2] = reduce_sum(x = squares, axes = [1], keep_dims = false)",
    "y[2] = sqrt(x = total)",
    dtype="fp16",
)


@pytest.fixture(autouse=True)
def _needs_webgpu():
    working_provider("webgpu")


def run(folder, text, feeds, **options):
    """With no check, so that the numbers are the provider's whatever they are."""
    session = Session(write_program(folder, text), "webgpu", no_check=True, **options)
    return session.run(feeds)["y"]


def test_a_sum_of_squares_overflows_only_without_its_rule(tmp_path):
    x = 300 * normal(2, 64)
    kept = run(tmp_path, ROOT_OF_SQUARES, {"x": x}, precision="source")
    assert snr(kept, np.linalg.norm(x, axis=1)) > 55
    lost = run(tmp_path, ROOT_OF_SQUARES, {"x": x}, precision="source", without=["widen_stretch"])
    assert not np.allclose(lost, np.linalg.norm(x, axis=1), rtol=0.1)


def test_small_probabilities_keep_their_logarithms_in_fp16(tmp_path):
    lines = "p[1, 3] = softmax(x = x, axis = 1)", "y[1, 3] = log(x = p, epsilon = 0.0)"
    y = run(
        tmp_path, program("x[1, 3]", "y", *lines, dtype="fp16"), {"x": [[0, -30, -60]]}, precision="source"
    )
    np.testing.assert_allclose(y, [[0, -30, -60]], atol=0.05)


@pytest.mark.parametrize(("precision", "dtype", "offset"), [("fp32", "fp32", 3000), ("source", "fp16", 300)])
def test_an_instance_norm_far_from_zero(precision, dtype, offset, tmp_path):
    x = (offset + normal(1, 3, 50)).astype(np.float16 if dtype == "fp16" else np.float32)
    text = program("x[1, 3, 50]", "y", "y[1, 3, 50] = instance_norm(x = x)", dtype=dtype)
    centred = x - x.mean(-1, np.float64, keepdims=True)
    expected = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5)
    assert snr(run(tmp_path, text, {"x": x}, precision=precision), expected) > 55


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_a_grouped_convolution_of_a_volume(op, tmp_path):
    line = f"y[1, 4, 3, 3, 3] = {op}(x = x, weight = w, groups = 2)"
    x, w = normal(1, 4, 3, 3, 3), normal(4, 2, 1, 1, 1)
    y = run(tmp_path, program("x[1, 4, 3, 3, 3], w[4, 2, 1, 1, 1]", "y", line), {"x": x, "w": w})
    formula = "goi,gin->gon" if op == "conv" else "gio,gin->gon"
    assert snr(y, np.einsum(formula, w.reshape(2, 2, 2), x.reshape(2, 2, -1)).reshape(y.shape)) > 100


def test_a_loop_that_shares_a_constant_with_a_size(tmp_path):
    body = """int32 one = const()[val = int32(1)];
    int32 count = while_loop(loop_vars = int32(0))
        (int32 i) { bool goes_on = less(x = i, y = n); } -> (goes_on)
        (int32 j) { int32 next = add(x = j, y = one); } -> (next);
    tensor<int32, [?]> y = range_1d(start = int32(0), end = count, step = one);"""
    assert run(tmp_path, main_function("int32 n", body, "y"), {"n": 3}).tolist() == [0, 1, 2]


def test_state_stays_on_the_device_and_can_be_saved():
    (inputs, expected), session = case("llm"), Session(example("llm"), "webgpu")
    ids, mask = inputs["input_ids"], inputs["causal_mask"]
    session.run({"input_ids": ids[:, :4], "causal_mask": mask[:, :, :4, :4]})
    session.set_state(session.get_state())
    outputs = session.run({"input_ids": ids[:, 4:], "causal_mask": mask[:, :, 4:]})
    assert snr(outputs["logits"], expected["logits"][:, 4:]) > 45


def test_a_fallback_takes_the_state_off_the_device(monkeypatch):
    (inputs, expected), real_run = case("llm"), Engine._run_bound
    session = Session(example("llm"), "webgpu", precision="source", allow_fallback=True)
    ids, mask = inputs["input_ids"], inputs["causal_mask"]
    session.run({"input_ids": ids[:, :4], "causal_mask": mask[:, :, :4, :4]})

    def fail_off_the_cpu(engine, *arguments):
        if not engine.provider.is_cpu:
            raise RuntimeError("out of memory")
        return real_run(engine, *arguments)

    monkeypatch.setattr(Engine, "_run_bound", fail_off_the_cpu)
    with pytest.warns(Mil2OnnxWarning, match="falling back to cpu"):
        outputs = session.run({"input_ids": ids[:, 4:], "causal_mask": mask[:, :, 4:]})
    assert snr(outputs["logits"], expected["logits"][:, 4:]) > 35


def test_placement_is_real_under_either_spelling():
    placement = mil2onnx.inspect(example("detector"), "WebGpuExecutionProvider").placement
    assert (placement.provider, placement.is_forecast) == ("webgpu", False)
    assert "NonMaxSuppression" in [node.op for node in placement.cpu_nodes]
    assert placement.nodes > len(placement.cpu_nodes)
    listed = {each["name"]: each for each in json.loads(cli("providers", "--json").stdout)["providers"]}
    assert listed["webgpu"]["present"]


@pytest.fixture
def _faulty_convolution():
    inputs, expected = case("decoder")
    outputs = Session(example("decoder"), "webgpu", **UNGUARDED, no_check=True).run(inputs)
    if snr(outputs["audio"], expected["audio"]) > 35:
        pytest.skip("this plugin or driver computes convolutions correctly in the default layout")


@pytest.mark.usefixtures("_faulty_convolution")
def test_the_check_catches_the_convolution_fault():
    inputs, expected = case("decoder")
    with pytest.raises(Mil2OnnxError, match="first op to diverge is conv '"):
        Session(example("decoder"), "webgpu", **UNGUARDED).run(inputs)
    with pytest.warns(Mil2OnnxWarning, match="earlier run.*falling back to cpu"):
        session = Session(example("decoder"), "webgpu", **UNGUARDED, allow_fallback=True)
    assert snr(session.run(inputs)["audio"], expected["audio"]) > 50


def test_auto_tries_fp32_when_fp16_overflows(tmp_path, monkeypatch):
    webgpu = providers.find("webgpu")
    monkeypatch.setattr(providers, "automatic", lambda: [webgpu, providers.find("cpu")])
    monkeypatch.setattr(webgpu, "precision", "source")
    x = 300 * normal(2, 64)
    session = Session(write_program(tmp_path, ROOT_OF_SQUARES), without=["widen_stretch"])
    with pytest.warns(Mil2OnnxWarning, match="diverge is mul 'squares'.*trying it at fp32"):
        y = session.run({"x": x})["y"]
    assert (session.provider, session.interface.precision) == ("webgpu", "fp32")
    assert snr(y, np.linalg.norm(x, axis=1)) > 55


def test_a_model_with_state_that_disagrees_falls_back_with_one_call_s_state(tmp_path):
    body = """tensor<fp16, [2]> before = read_state(input = total);
    tensor<fp16, [1]> large = mul(x = x, y = x);
    tensor<fp16, [1]> y = real_div(x = large, y = x);
    tensor<fp16, [1]> first = slice_by_size(x = before, begin = tensor<int32, [1]>([0]),
        size = tensor<int32, [1]>([1]));
    tensor<fp16, [1]> sum = add(x = first, y = y);
    tensor<fp16, [2]> after = slice_update(x = before, update = sum, begin = tensor<int32, [1]>([0]),
        end = tensor<int32, [1]>([1]));
    write_state(data = after, input = total);"""
    source = write_program(
        tmp_path, main_function("tensor<fp16, [1]> x, state<tensor<fp16, [2]>> total", body, "y")
    )
    session = Session(source, "webgpu", precision="source", allow_fallback=True)
    session.set_state({"total": [1, 2]})
    with pytest.warns(Mil2OnnxWarning, match="diverge is mul 'large'.*falling back to cpu"):
        session.run({"x": [300]})
    assert session.get_state()["total"].tolist() == [301, 2]


def test_a_tie_that_only_fp16_sees_is_no_fault(tmp_path):
    lines = (
        "sum[1, 2] = add(x = a, y = b)",
        "y:int32[1] = reduce_argmax(x = sum, axis = 1, keep_dims = false)",
    )
    session = Session(
        write_program(tmp_path, program("a[1, 2], b[1, 2]", "y", *lines, dtype="fp16")),
        "webgpu",
        precision="source",
    )
    with warnings.catch_warnings(action="error"):
        assert session.run({"a": [[100, 100]], "b": [[0, 0.01]]})["y"].tolist() == [0]


@pytest.mark.parametrize("target", ["webgpu", "portable"])
@pytest.mark.parametrize(
    ("op", "groups", "inputs", "outputs"),
    [("conv", 1, 6, 4), ("conv", 1, 9, 8), ("conv", 2, 3, 5), ("conv", 2, 2, 6), ("conv_transpose", 2, 8, 1)],
)
def test_convolutions_are_right_in_the_default_layout(op, groups, inputs, outputs, target, tmp_path):
    x, bias = normal(2, groups * inputs, 9), normal(groups * outputs)
    weight = normal(groups * outputs, inputs, 3) if op == "conv" else normal(groups * inputs, outputs, 3)
    expected = getattr(torch, f"{op}1d")(*map(torch.from_numpy, (x, weight, bias)), groups=groups).numpy()
    arguments = {"x": Input(x), "weight": weight, "bias": bias, "groups": groups, "pad_type": "valid"}
    function, weights, feeds = single_op(op, [expected], arguments)
    source = write_program(tmp_path, [function], weights)
    session = Session(source, "webgpu", target=target, ep_options=DEFAULT_LAYOUT, no_check=True)
    assert snr(session.run(feeds)["out0"], expected) > 100


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("is_apart", [False, True])
def test_padding_at_the_end_is_not_overlooked(kernel, is_apart, tmp_path):
    x, w, size = normal(1, 4, 3, 3), normal(4, 4, kernel, kernel), 5 - kernel
    expected = torch.conv2d(
        torch.from_numpy(np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)])), torch.from_numpy(w)
    )
    result = f"y[1, 4, {size}, {size}]"
    lines = [f"{result} = conv(x=x, weight=w, pad_type='custom', pad=[0, 1, 0, 1])"]
    if is_apart:
        lines = [
            "p[1, 4, 4, 4] = pad(x=x, pad=[0, 1, 0, 1])",
            f"{result} = conv(x=p, weight=w, pad_type='valid')",
        ]
    source = program(f"x[1, 4, 3, 3], w{list(w.shape)}", "y", *lines)
    assert snr(run(tmp_path, source, {"x": x, "w": w}), expected) > 100
