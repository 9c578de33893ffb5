"""`verify`'s reference in NumPy: what it sees, what it lets pass, and when it gives way to ONNX Runtime."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

import mil2onnx
from mil2onnx.evaluation.fp64 import budget, kernels
from mil2onnx.evaluation.fp64.evaluator import Evaluator
from mil2onnx.runtime.engine import Engine
from tests.examples import cli, example
from tests.programs import normal, program, write_program

IMAGE, STEPS = normal(2, 4, 6, 7), normal(5, 2, 3)
BOXES = np.sort(normal(2, 30, 2, 2), 2).reshape(2, 30, 4)
WINDOW = {"strides": [2, 1], "pads": [1, 0, 2, 1]}
INDICES = np.int64([[0, 2, -1], [1, 2, 0]])


def recurrent(gates, sides, states):
    weights = [normal(sides, 4 * gates, 3), normal(sides, 4 * gates, 4), normal(sides, 8 * gates)]
    return [STEPS, *weights, None, *[normal(sides, 2, 4, seed=seed) for seed in range(states)]]


def resize(mode):
    attributes = {"mode": "linear", "coordinate_transformation_mode": mode}
    return "Resize", [IMAGE, None, None, np.int64([2, 4, 11, 3])], attributes


def grid_sample(mode, padding, aligned):
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    return "GridSample", [IMAGE, 2 * normal(2, 3, 5, 2)], attributes


NODES = [
    ("Conv", [IMAGE, normal(6, 2, 3, 2), normal(6)], {"group": 2, "dilations": [1, 2], **WINDOW}),
    ("Conv", [IMAGE, normal(4, 1, 3, 3)], {"group": 4}),
    ("ConvTranspose", [IMAGE, normal(4, 3, 3, 2)], {"group": 2, "output_padding": [1, 0], **WINDOW}),
    ("MaxPool", [IMAGE], {"kernel_shape": [3, 2], **WINDOW}),
    *[("AveragePool", [IMAGE], {"kernel_shape": [3, 2], "count_include_pad": n, **WINDOW}) for n in (0, 1)],
    *map(resize, ("asymmetric", "align_corners", "half_pixel")),
    *[grid_sample("bilinear", way, n) for way in ("zeros", "border", "reflection") for n in (0, 1)],
    grid_sample("nearest", "zeros", 0),
    ("RNN", recurrent(1, 1, 1), {"hidden_size": 4, "activations": ["Relu"]}),
    *[("GRU", recurrent(3, 1, 1), {"hidden_size": 4, "linear_before_reset": n}) for n in (0, 1)],
    ("LSTM", recurrent(4, 2, 2), {"hidden_size": 4, "direction": "bidirectional"}),
    ("Pad", [IMAGE, np.int64([1, -2, -1, 3]), np.float32(5), np.int64([1, -1])], {}),
    ("Slice", [IMAGE, *np.int64([[-9, 5], [-99, 1], [1, 3], [-1, -2]])], {}),
    ("GatherElements", [normal(4, 3), INDICES], {}),
    ("GatherND", [IMAGE, INDICES[:, None, :2]], {"batch_dims": 1}),
    ("ScatterElements", [normal(4, 3), INDICES, normal(2, 3)], {"reduction": "add"}),
    ("ScatterND", [IMAGE, INDICES, normal(2, 7)], {}),
    ("ReverseSequence", [STEPS, np.int64([3, 5])], {}),
    ("LayerNormalization", [IMAGE, normal(6, 7)], {"axis": 2}),
    ("NonMaxSuppression", [BOXES, normal(2, 3, 30), np.int64([9]), *np.float32([[0.1], [0]])], {}),
    *[
        ("TopK", [np.rint(IMAGE), np.int64([k])], {"axis": 2, "largest": n})
        for k, n in ((0, 1), (3, 1), (3, 0))
    ],
    ("Div", [np.int32([7, -7]), np.int32([-2, 2])], {}),
    *[(op, [60 * IMAGE], {}) for op in ("Erf", "LogSoftmax", "Sigmoid", "Softplus")],
]


@pytest.mark.parametrize(("op", "operands", "attributes"), NODES, ids=[node[0] for node in NODES])
def test_a_kernel_agrees_with_onnx_runtime(op, operands, attributes, tmp_path):
    names = ["" if x is None else f"x{index}" for index, x in enumerate(operands)]
    stored = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in zip(names, operands) if name]
    node = helper.make_node(op, names, ["y", "indices"] if op == "TopK" else ["y"], **attributes)
    graph = helper.make_graph([node], op, [], [onnx.ValueInfoProto(name="y")], stored)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    onnx.save(model, tmp_path / "m.onnx")
    (wanted,) = ort.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"]).run(None, {})
    got = Evaluator(tmp_path / "m.onnx").values(["y"], {}, is_noisy=False)["y"]
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, strict=True)


def verified(folder, text, **inputs):
    return mil2onnx.verify(write_program(folder, text), "cpu", inputs=inputs, against="lowering")


def test_a_long_sum_that_drifts_is_caught_and_named(tmp_path):
    x = np.full((1 << 20, 3), 200.3, np.float32)
    source = write_program(tmp_path, program(f"x[{len(x)}, 3]", "y", "y[3] = reduce_sum(x=x, axes=[0])"))
    path = mil2onnx.convert(source, tmp_path / "m.onnx").path
    model = onnx.load(path)
    # One fp32 running sum, whatever the conversion does about it.
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.int64(n), f"n{n}") for n in (0, -1))
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.append(helper.make_node("CumSum", ["x", "n0"], ["sums"]))
    model.graph.node.append(helper.make_node("Gather", ["sums", "n-1"], ["y"]))
    onnx.save(model, path)
    result = mil2onnx.verify(path, "cpu", inputs={"x": x}, against=source, save_case=tmp_path / "case")
    assert (result.passed, result.reference_engine, result.first_divergence.op) == (
        False,
        "numpy",
        "reduce_sum",
    )
    np.testing.assert_allclose(np.load(tmp_path / "case.expected.npz")["y"], x.sum(0, np.float64), rtol=1e-6)


def test_an_error_that_both_runs_of_the_runtime_share_is_caught(tmp_path, monkeypatch):
    run = Engine.run
    monkeypatch.setattr(Engine, "run", lambda *a: {name: 1.01 * y for name, y in run(*a).items()})
    result = verified(tmp_path, program("x[8]", "y", "y[8] = tanh(x=x)"))
    assert (result.passed, result.first_divergence.op) == (False, "tanh")
    assert "the error is in its kernels" in result.notes[-1]


SUMS = "s[64] = cumsum(x=x, axis=0)"


@pytest.mark.parametrize(
    "lines",
    [
        [SUMS, "y[64] = floor(x=s)"],
        [SUMS, "i:int32[64] = cast(x=s, dtype='int32')", "y[64] = cast(x=i, dtype='fp32')"],
        [SUMS, "b:bool[64] = less(x=s, y=whole)", "y[64] = select(cond=b, a=x, b=s)"],
        [SUMS, "y[64] = sub(x=s, y=whole)"],
    ],
    ids=["floor", "cast", "comparison", "cancellation"],
)
def test_a_near_tie_or_a_cancellation_is_no_fault(lines, tmp_path):
    x = np.full(64, 0.1, np.float32)  # Its sums land on either side of whole numbers.
    whole = np.cumsum(x, dtype=np.float64).astype(np.float32)
    result = verified(tmp_path, program("x[64], whole[64]", "y", *lines), x=x, whole=whole)
    assert (result.passed, result.reference_engine) == (True, "onnxruntime")
    assert "only by a near tie" in result.notes[0]


@pytest.mark.parametrize(("last", "passed"), [(0.9999999, True), (0.9, False)])
def test_a_file_may_break_only_a_near_tie_its_own_way(last, passed, tmp_path):
    def ranking(folder, weight):
        lines = f"s[3] = mul(x=x, y=[1.0, 1.0, {weight}])", "v[1], i:int32[1] = topk(x=s, k=1)"
        return write_program(tmp_path / folder, program("x[3]", "i", *lines))

    path = mil2onnx.convert(ranking("ours", last), tmp_path / "m.onnx").path
    result = mil2onnx.verify(path, "cpu", inputs={"x": [0, 1, 1]}, against=ranking("theirs", 1.0000001))
    assert (result.passed, result.reference_engine) == (passed, "numpy")
    assert any("near ties" in note for note in result.notes) == passed


def test_the_program_s_own_overflow_and_rounding_are_kept(tmp_path):
    lines = "e[3] = exp(x=x)", "y[3] = real_div(x=e, y=1e30)", "h:fp16[3] = cast(x=e, dtype='fp16')"
    result = verified(tmp_path, program("x[3]", "y, h", *lines), x=np.float32([1, 20, 100]))
    assert (result.passed, result.reference_engine) == (True, "numpy")


def test_both_sides_get_the_same_random_values(tmp_path):
    lines = "r[8] = random_normal(shape=[8])", "y[8] = mul(x=x, y=r)"
    result = verified(tmp_path, program("x[8]", "y", *lines), x=normal(8))
    assert (result.passed, result.reference_engine) == (True, "numpy")
    assert "the same random values: r" in result.notes[0]


@pytest.mark.parametrize(
    ("limit", "reason"),
    [
        ("MOST_WORK", "the work of over"),
        ("MOST_ELEMENTS", "a tensor of over"),
        ("MOST_HELD_BYTES", "at once"),
    ],
)
def test_a_large_model_is_compared_on_the_runtime(limit, reason, monkeypatch):
    monkeypatch.setattr(budget, limit, 1)
    result = json.loads(
        cli("verify", example("joint"), "--ep", "cpu", "--against", "lowering", "--json").stdout
    )
    assert (result["passed"], result["reference_engine"]) == (True, "onnxruntime")
    assert any("fp64 was not used" in note and reason in note for note in result["notes"])


def test_so_is_one_that_numpy_cannot_run(tmp_path, monkeypatch):
    monkeypatch.setitem(kernels.KERNELS, "Tanh", lambda x, needed: x)
    result = verified(tmp_path, program("x[8]", "y", "y[8] = tanh(x=x)"), x=normal(8))
    assert (result.passed, result.reference_engine) == (True, "onnxruntime")
    assert "NumPy failed at the Tanh 'y'" in result.notes[0]
