import json

import numpy as np
import onnx
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError
from mil2onnx.options import TARGETS
from tests.examples import ALL, case, example
from tests.programs import Converted, main_function, snr, write_program


@pytest.mark.parametrize("precision", ["fp32", "source"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ALL)
def test_examples_match_pytorch(name, target, precision, tmp_path):
    report = mil2onnx.convert(example(name), tmp_path / "m.onnx", target=target, precision=precision)
    inputs, expected = case(name)
    outputs = mil2onnx.Session(report.path, "cpu").run(inputs)
    # The programs hold scalars such as attention's scale in fp16, and PyTorch does not.
    assert min(snr(outputs[key], expected[key]) for key in expected) > (70 if precision == "fp32" else 50)


@pytest.mark.parametrize("name", ALL)
def test_output_contract(name, tmp_path):
    first, second = (mil2onnx.convert(example(name), tmp_path / f"{n}.onnx") for n in "ab")
    assert first.path.read_bytes() == second.path.read_bytes()
    onnx.checker.check_model(first.path, full_check=True)
    model = onnx.load(first.path)
    assert (model.ir_version, [(o.domain, o.version) for o in model.opset_import]) == (8, [("", 18)])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.onnx", "b.onnx"]


def dims_of(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


def test_one_file_serves_every_enumerated_shape():
    converted, (inputs, expected) = Converted(example("embedder")), case("embedder")
    assert dims_of(converted.model.graph.input[0]) == [1, "input_ids_dim1"]
    for length in (8, 16, 32):  # Padding changes nothing.
        padded = np.pad(inputs["input_ids"], ((0, 0), (0, length - 8)))
        assert snr(converted.run(input_ids=padded)[0], expected["embedding"]) > 70
    metadata = {entry.key: entry.value for entry in converted.model.metadata_props}
    assert json.loads(metadata["mil2onnx.interface"])["inputs"][0]["flexible"]["enumerated"] == [
        [1, 8],
        [1, 16],
        [1, 32],
    ]
    assert metadata["license"] == "MIT"


@pytest.mark.parametrize("name", ["embedder", "joint", "decoder"])
def test_pinned_shapes_leave_nothing_flexible(name):
    inputs, expected = case(name)
    converted = Converted(example(name), shapes={key: value.shape for key, value in inputs.items()})
    graph = converted.model.graph
    checks = {node.output[0] for node in graph.node if node.name.startswith("assertion")}
    values = [value for value in (*graph.output, *graph.value_info) if value.name not in checks]
    assert all(isinstance(size, int) for value in values for size in dims_of(value))
    assert "Shape" not in converted.ops()
    assert snr(converted.run(**inputs)[0], next(iter(expected.values()))) > 70


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("embedder", {"input_ids": (1, 9)}, r"takes only \[1, 8\], \[1, 16\], \[1, 32\]"),
        ("decoder", {"features": (1, 18, 513)}, "axis 2 must be 1 to 512"),
        ("decoder", {"features": (1, 18)}, r"the input is \[1, 18, \?\]"),
        ("decoder", {"feature": (1,)}, "the inputs are features, style"),
        ("joint", {"frames": (1, 1, 3)}, "inner sizes of a matrix product differ: 3 and 24"),
    ],
)
def test_shapes_that_the_model_does_not_take(name, shapes, message):
    with pytest.raises(Mil2OnnxError, match=message):
        Converted(example(name), shapes=shapes)


ROUND_TRIP = main_function(
    "tensor<fp32, [1]> x",
    """tensor<fp16, [1]> h = cast(x = x, dtype = string("fp16"));
    tensor<fp16, [1]> g = relu(x = h)[name = string("my_relu")];
    tensor<fp32, [1]> y = cast(x = g, dtype = string("fp32"));""",
    "y, h",
)


def test_fp32_precision_never_rounds_in_between():
    x = np.array([1 + 2**-20], np.float32)
    exact, half = Converted(ROUND_TRIP).run(x=x)
    assert (exact, half.dtype) == (x, np.float16)
    source = Converted(ROUND_TRIP, precision="source").model.graph
    assert {value.name: value.type.tensor_type.elem_type for value in source.value_info}[
        "g"
    ] == onnx.TensorProto.FLOAT16


def test_nodes_keep_their_mil_names():
    (node,) = [node for node in Converted(ROUND_TRIP).model.graph.node if node.op_type == "Relu"]
    assert (node.name, node.doc_string) == ("my_relu", "relu")


def test_outputs_may_be_inputs_constants_or_equal():
    body = "fp32 c = const()[val = fp32(3)]; fp32 a = relu(x = x); fp32 b = relu(x = x);"
    body += "fp32 i = identity(x = x);"
    assert Converted(main_function("fp32 x", body, "x, c, a, b, i")).run(x=np.array(-2, np.float32)) == [
        -2,
        3,
        0,
        0,
        -2,
    ]


def test_unsupported_ops_are_reported_together_before_anything_is_written(tmp_path):
    body = "fp32 a = frob(x = x);\nfp32 b = twiddle(x = a);\nfp32 y = frob(x = b);"
    with pytest.raises(
        Mil2OnnxError,
        match=r"(?s)frob \(2 times, first 'a' at model.mil:4\).*twiddle \(1 time, 'b' at model.mil:5",
    ):
        mil2onnx.convert(write_program(tmp_path, main_function("fp32 x", body, "y")), tmp_path / "out/m.onnx")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tensor<fp32, [4]> y = relu(x = z);", "relu .*model.mil:4.*'z' is undefined"),
        ("tensor<fp32, [4]> w = relu(x = x);", "'y' is undefined"),
        ("tensor<fp32, [4]> y = relu(x = x); tensor<fp32, [4]> y = relu(x = x);", "'y' is defined twice"),
        ("tensor<fp32, [4]> y = relu(x = x, slope = x);", "unknown argument slope"),
        ("tensor<fp32, [4]> y = add(x = x);", "argument 'y' is missing"),
        (
            "tensor<fp32, [5]> y = relu(x = x);",
            r"declared as tensor<fp32, \[5\]>, but the op gives float32\[4\]",
        ),
        ("tensor<int32, [4]> y = relu(x = x);", "declared as tensor<int32"),
        ("tensor<fp16, [4]> y = relu(x = x);", "no operand has that type"),
        ("tensor<fp32, [4]> y = add(x = x, y = int32(1));", "operands must have one type"),
        ("tensor<fp32, [4]> y = softmax(x = x, axis = x);", "'axis': it must be a constant"),
        ("tensor<fp32, [4]> y = softmax(x = x, axis = int32(1));", "axis 1 is out of range"),
        ("tensor<fp32, [3]> y = const()[val = fp32(1)];", "but its value is"),
        (
            "tensor<fp32, [?]> y = tile(x = x, reps = tensor<int32, [1]>([2000000000]));",
            "over the limit of 4 GiB",
        ),
    ],
)
def test_invalid_programs_are_refused(body, message):
    with pytest.raises(Mil2OnnxError, match=message):
        Converted(main_function("tensor<fp32, [4]> x", body, "y"))


def test_failures_in_several_ops_come_in_one_report():
    body = 'fp32 a = gelu(x = x, mode = string("FAST")); fp32 b = relu(x = a); fp32 y = relu(x = b, k = b);'
    with pytest.raises(Mil2OnnxError, match="(?s)2 ops.*FAST.*unknown argument k"):
        Converted(main_function("fp32 x", body, "y"))


def test_a_constant_may_be_repeated_but_not_changed():
    body = "fp32 c = const()[val = fp32(2)]; fp32 c = const()[val = fp32({})]; fp32 y = add(x = x, y = c);"
    assert Converted(main_function("fp32 x", body.format(2), "y")).run(x=np.array(1, np.float32)) == [3]
    with pytest.raises(mil2onnx.Mil2OnnxError, match="'c' is defined twice"):
        Converted(main_function("fp32 x", body.format(3), "y"))


def test_the_repeats_that_coremltools_makes_of_expand_minus_one():
    body = """
        tensor<int32, [2]> reps = real_div(x = tensor<int32, [2]>([3, -1]), y = tensor<int32, [2]>([1, 2]));
        tensor<fp32, [?, ?]> y = tile(x = x, reps = reps);"""
    converted = Converted(main_function("tensor<fp32, [1, 2]> x", body, "y"))
    assert converted.run(x=np.array([[1, 2]], np.float32))[0].tolist() == [[1, 2]] * 3
    assert "read as 1" in converted.report.notices[0]
