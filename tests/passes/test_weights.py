import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.quantization import quantize_dynamic

import mil2onnx
from mil2onnx import notices, targets
from mil2onnx.mil.program import Variable
from mil2onnx.mil.types import DType, TensorType
from tests.examples import case, cli, example
from tests.programs import Converted, Input, Weight, normal, run_op, snr, write_program
from tests.storage_forms import FORMS, READERS, Writer, stored_weight_program

FAMILIES = [
    "affine-int8",
    "blockwise-uint4-offsets",
    "palette-6-rows",
    "palette-4-ios16",
    "sparse",
    "joint-sparse-int4",
]


@pytest.fixture
def _every_model_is_large(monkeypatch):
    monkeypatch.setattr(targets, "MOST_COPIED_BYTES", 1000)


def load_steps(model):
    """The ops that read nothing but stored tensors."""
    stored = {tensor.name for tensor in model.graph.initializer}
    return [node.op_type for node in model.graph.node if stored.issuperset(node.input)]


def test_an_fp16_table_is_widened_only_after_the_lookup():
    function, weights, feeds, expected = stored_weight_program("fp16", "Gather")
    converted = Converted([function], weights, without=["checked_indices"])
    assert [node.op_type for node in converted.model.graph.node] == ["Gather", "Cast"]
    np.testing.assert_array_equal(converted.run(**feeds)[0], expected)


@pytest.mark.parametrize("name", ["embedder", "tagger", "prologue", "joint", "decoder"])
def test_onnx_runtime_quantises_expanded_weights(name, tmp_path):
    dense, quantised = tmp_path / "dense.onnx", tmp_path / "quantised.onnx"
    mil2onnx.convert(example(name), dense, expand_weights=True)
    quantize_dynamic(dense, quantised)
    assert {"DequantizeLinear", "DynamicQuantizeLinear"} & {
        node.op_type for node in onnx.load(quantised).graph.node
    }
    inputs, expected = case(name)
    outputs = ort.InferenceSession(quantised, providers=["CPUExecutionProvider"]).run(list(expected), inputs)
    assert min(snr(got, want) for got, want in zip(outputs, expected.values(), strict=True)) > 15


@pytest.mark.usefixtures("_every_model_is_large")
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("form", FAMILIES)
def test_costly_weights_are_stored_dense_in_fp16(form, reader):
    function, weights, feeds, expected = stored_weight_program(form, reader)
    converted = Converted([function], weights, without=["checked_indices"])
    (stored,) = converted.model.graph.initializer
    assert stored.data_type == onnx.TensorProto.FLOAT16
    assert load_steps(converted.model) == ([] if reader == "Gather" else ["Cast"])
    is_rounded = converted.report.models[0].interface.rounded_weights
    assert is_rounded == (not form.startswith(("palette", "sparse")))
    assert snr(converted.run(**feeds)[0], expected) > (65 if is_rounded else 110)


@pytest.mark.usefixtures("_every_model_is_large")
def test_an_fp32_source_is_never_rounded_to_fp16():
    data = np.random.default_rng(0).integers(-128, 128, (64, 64), np.int8)
    scale = normal(64, 1, dtype=np.float16).astype(np.float32)  # It would fit, but its products would not.
    (got,), converted = run_op(
        "constexpr_blockwise_shift_scale", [data * scale], data=Weight(data), scale=Weight(scale)
    )
    np.testing.assert_array_equal(got, data * scale)
    assert not load_steps(converted.model).count("Cast")


@pytest.mark.usefixtures("_every_model_is_large")
def test_keep_compressed_gives_the_small_file_and_inspect_both_figures(tmp_path):
    function, weights, feeds, expected = stored_weight_program("blockwise-int4-blocks", "MatMul")
    kept, dense = Converted([function], weights, keep_compressed=True), Converted([function], weights)
    assert snr(kept.run(**feeds)[0], expected) > 110
    assert "stay compressed, so loading them takes about" in kept.report.notices[0]
    assert "stored dense, in 6 KiB" in dense.report.notices[0]
    source = write_program(tmp_path, [function], weights)
    (summary,) = mil2onnx.inspect(source).functions
    for converted, size in ((kept, summary.footprints.compressed), (dense, summary.footprints.dense)):
        assert size.file_bytes == sum(len(tensor.raw_data) for tensor in converted.model.graph.initializer)
    assert summary.footprints.dense.load_bytes == 6 * 48 * 64 < summary.footprints.compressed.load_bytes
    assert "dense 6 KiB 18 KiB convert writes this" in " ".join(cli("inspect", source).stdout.split())
    assert "35 dB" in cli("convert", source, "-o", tmp_path / "out.onnx", "--verify").stdout


@pytest.mark.parametrize("without", [(), ["four_bit_matmul", "quantized_embedding"]])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("form", ["fp16", "blockwise-int4-blocks", "palette-6-rows", "sparse"])
@pytest.mark.filterwarnings("ignore:--without")
def test_a_session_expands_nothing_at_load(form, reader, without, tmp_path, monkeypatch):
    monkeypatch.setenv("MIL2ONNX_CACHE_DIR", str(tmp_path / "cache"))
    function, weights, feeds, expected = stored_weight_program(form, reader)
    session = mil2onnx.Session(write_program(tmp_path, [function], weights), "cpu", without=without)
    assert snr(session.run(feeds)["out"], expected) > 110
    (path,) = (tmp_path / "cache").rglob("*.onnx")
    assert not load_steps(onnx.load(path))


@pytest.mark.usefixtures("_every_model_is_large")
@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("flexible", [False, "unbounded"])
@pytest.mark.parametrize("places", [(1,), (1, 1), (40,), (3, 5)])
def test_a_large_model_has_products_for_pointwise_convolutions(places, flexible, target):
    x, weight, bias = normal(2, 128, *places), normal(144, 128, *[1] * len(places)), normal(144)
    expected = np.moveaxis(np.moveaxis(x, 1, -1) @ weight.reshape(144, 128).T + bias, -1, 1)
    (got,), converted = run_op(
        "conv", [expected], flexible=flexible, options={"target": target},
        x=Input(x), weight=Weight(weight), bias=Weight(bias),
    )  # fmt: skip
    assert snr(got, expected) > 110
    assert not converted.ops()["Conv"]


@pytest.mark.parametrize("target", ["portable", "cpu", "cuda"])
@pytest.mark.parametrize(
    ("difference", "layers"), [(None, 1), ("input", 2), ("padding", 2), ("read twice", 2)]
)
def test_a_palette_and_its_outliers_become_one_convolution(difference, layers, target):
    writer, shape = Writer(), (48, 16, 2)
    x, bias = writer.floats((1, 16, 5)).array, writer.floats((48,))
    inliers, outliers = FORMS["palette-4"](writer, shape), FORMS["sparse"](writer, shape)
    writer.operations[0].outputs[0] = Variable("inliers", TensorType(DType.fp16, shape))
    writer.op("relu", ("other", "fp16", x.shape), x="x")
    pads = [(1, 0), (0, 1) if difference == "padding" else (1, 0)]
    result, custom = ("fp16", (1, 48, 5)), np.array("custom")
    writer.op("conv", ("a", *result), x="x", weight="inliers", bias=bias, pad_type=custom, pad=pads[0])
    second = "other" if difference == "input" else "x"
    writer.op("conv", ("b", *result), x=second, weight="w", pad_type=custom, pad=pads[1])
    writer.op("add", ("y", *result), x="a", y="b")
    outputs = ["y", "a"] if difference == "read twice" else ["y"]
    function = writer.function([Variable("x", TensorType(DType.fp16, x.shape))], outputs)

    def convolved(x, weight, pad):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], [(0, 0), pad]), 2, 1)
        return np.einsum("clk,ock->ol", windows.astype(float), weight)

    expected = convolved(x, inliers, pads[0]) + bias.array[:, None]
    expected += convolved(np.maximum(x, 0) if difference == "input" else x, outliers, pads[1])
    converted = Converted([function], writer.weights, target=target)
    assert snr(converted.run(x=x)[0][0], expected) > 60
    assert converted.ops()["Conv"] == layers


@pytest.mark.parametrize(("form", "is_told"), [("palette-6-rows", True), ("fp16", False)])
def test_a_session_says_what_quantizing_a_large_compressed_model_would_save(
    form, is_told, tmp_path, monkeypatch
):
    monkeypatch.setattr(notices, "NOTABLE_WEIGHT_BYTES", 1000)
    writer = Writer()
    FORMS[form](writer, (252, 1024))
    writer.op("linear", ("y", "fp16", (1, 252)), x="x", weight="w")
    function = writer.function([Variable("x", TensorType(DType.fp16, (1, 1024)))], ["y"])
    with warnings.catch_warnings(record=True, action="always") as caught:
        mil2onnx.Session(write_program(tmp_path, [function], writer.weights), "cpu").close()
    assert (
        any('to 1008 KiB; `quantize="int8"` would keep them in' in str(x.message) for x in caught) == is_told
    )
