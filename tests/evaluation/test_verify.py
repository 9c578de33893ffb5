import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import mil2onnx
from mil2onnx.evaluation import apple
from mil2onnx.evaluation.comparison import compare
from mil2onnx.interface import Port
from tests.examples import EXAMPLES, case, cli, example
from tests.programs import program, write_program
from tests.test_pipelines import BOXES, SCORES, compiled_detector

LOWERING = ("--ep", "cpu", "--against", "lowering")


@pytest.mark.parametrize(
    ("actual", "expected", "passed", "snr"),
    [
        ([3.0, 4.005], [3.0, 4.0], True, 60),
        ([3.0, 4.5], [3.0, 4.0], False, 20),
        ([-np.inf, 1.0], [-np.inf, 1.0], True, np.inf),
        ([-3e38, 2.0], [-3e38, 1.0], False, 0),
        ([np.inf, 1.0], [-np.inf, 1.0], False, np.inf),
        ([np.nan, 1.0], [0.0, 1.0], False, np.inf),
        ([np.nan], [np.nan], False, np.inf),
        ([1.0], [0.0], False, -np.inf),
        ([1001], [1000], False, 60),
        ([[1.0, 2.0]], [1.0, 2.0], False, None),
        (["cat"], ["dog"], False, None),
    ],
)
def test_comparison(actual, expected, passed, snr):
    result = compare("y", np.array(actual), np.array(expected), 50)
    assert (result.passed, result.snr_db) == (passed, pytest.approx(snr))


def test_it_says_what_it_compared_against():
    text = cli("verify", example("llm"), "--target", "coreml", *LOWERING).stdout
    assert "target coreml at source precision on cpu against a simple conversion, computed in fp64" in text
    assert all(f"ok  {name}" in text for name in ("logits", "keys_out"))


def test_expected_outputs(tmp_path):
    inputs, expected = EXAMPLES / "cases/joint.inputs.npz", tmp_path / "expected.npz"
    arguments = "verify", example("joint"), "--inputs", inputs, "--expected", expected, "--json"
    np.savez(expected, **case("joint")[1])
    assert "expected.npz" in json.loads(cli(*arguments).stdout)["against"]
    np.savez(expected, scores=case("joint")[1]["scores"] + 1)
    assert json.loads(cli(*arguments, status=1).stdout)["outputs"][0]["max_error"] == pytest.approx(
        1, abs=0.02
    )
    np.savez(expected, other=[1])
    assert "the model's are scores" in cli(*arguments, status=1).stderr


def test_the_first_op_to_diverge_is_named(tmp_path):
    rounding = program(
        "x[64]",
        "y",
        "a[64] = add(x=x, y=1000.0)",
        "h:fp16[64] = cast(x=a, dtype='fp16')",
        "f[64] = cast(x=h, dtype='fp32')",
        "d[64] = sub(x=f, y=1000.0)",
        "y[64] = relu(x=d)",
    )
    source = write_program(tmp_path, rounding.replace("-> (y)", "-> (y, h)"))
    text = cli("verify", source, "--precision", "source", *LOWERING, status=1).stdout
    assert "first op to diverge: sub 'd' at model.mil:7" in text
    (tmp_path / "out.onnx").write_text("earlier")
    cli("convert", source, "--precision", "source", "--verify", "-o", tmp_path / "out.onnx", status=1)
    assert (tmp_path / "out.onnx").read_text() == "earlier"
    assert "passed" in cli("convert", source, "--verify", "-o", tmp_path / "out.onnx").stdout


def test_on_a_mac_it_asks_core_ml_and_can_save_the_case(tmp_path, monkeypatch):
    inputs, expected = case("classifier")
    scores = dict(zip(("red", "green", "blue"), expected["classLabel_probs"][0]))

    def predict(given):
        assert given["image"].getpixel((5, 5)) == (255, 0, 0)
        return {"classLabel": "red", "classLabel_probs": dict(sorted(scores.items()))}

    models = SimpleNamespace(MLModel=lambda *_, **__: SimpleNamespace(predict=predict))
    monkeypatch.setitem(
        sys.modules, "coremltools", SimpleNamespace(models=models, ComputeUnit=SimpleNamespace(CPU_ONLY=1))
    )
    monkeypatch.setattr(apple, "sys", SimpleNamespace(platform="darwin", modules=sys.modules))
    result = mil2onnx.verify(example("classifier"), "cpu", inputs=inputs, save_case=tmp_path / "mac")
    assert result.passed
    assert "Core ML" in result.against

    monkeypatch.setattr(apple, "sys", SimpleNamespace(platform="linux"))
    cli(
        "verify",
        example("classifier"),
        "--inputs",
        tmp_path / "mac.inputs.npz",
        "--expected",
        tmp_path / "mac.expected.npz",
    )
    assert "only on macOS" in cli("verify", example("classifier"), "--against", "coreml", status=1).stderr


def test_core_ml_takes_and_gives_a_half_precision_image_as_floats():
    port = Port(name="depth", dtype="float16", shape=(1, 1, 1, 3), color="GRAY")
    pixels = np.float16([[[[-0.5, 0.25, 300]]]])
    image = apple._for_core_ml(pixels, port)
    assert image.mode == "F"
    np.testing.assert_array_equal(apple._from_core_ml(image, port, None), pixels)


def test_core_ml_takes_and_gives_dictionaries_numbers_and_lists():
    words = Port(name="words", dtype="float64", shape=(2,), keys=("a", "b"))
    assert apple._for_core_ml(np.array([0, 2.5]), words, is_array=False) == {"b": 2.5}
    assert apple._from_core_ml({"b": 2.5}, words, None).tolist() == [0, 2.5]
    count = Port(name="count", dtype="int64", shape=(1,))
    assert type(apple._for_core_ml(np.array([3]), count, is_array=False)) is int
    assert apple._from_core_ml(3, count, None).tolist() == [3]
    items = Port(name="items", dtype="object", shape=("n",))
    assert apple._for_core_ml(np.array(["a"], object), items, is_array=False) == ["a"]


def test_cosine_and_the_count_of_values():
    result = compare("y", np.array([1.0, 0.0]), np.array([1.0, 1.0]), 0)
    assert (result.cosine, result.values) == (pytest.approx(0.5**0.5), 2)
    assert compare("y", np.zeros(2), np.zeros(2), 0).cosine is None


def test_it_never_passes_on_empty_outputs(tmp_path):
    source = write_program(tmp_path, program("x[3]", "y", "y:int32[?, 1] = non_zero(x=x)"))
    assert "nothing was compared" in cli("verify", source, "-i", "x=[0, 0, 0]", *LOWERING, status=1).stdout
    assert "passed: 2 values compared" in cli("verify", source, "-i", "x=[0, 1, 1]", *LOWERING).stdout


def test_a_detector_that_finds_nothing_is_compared_before_its_suppression(tmp_path):
    nothing = {"inputs": {"confidenceThreshold": 2.0}, "ep": "cpu"}
    result = mil2onnx.verify(example("detector"), against="lowering", **nothing)
    assert [each.values for each in result.outputs] == [0, 0]
    assert result.passed
    assert len(result.suppression_inputs) == 2
    assert result.values == sum(each.values for each in result.suppression_inputs) > 0

    other_weights = mil2onnx.convert(example("detector"), tmp_path, synthetic_weights=True).path
    assert not mil2onnx.verify(example("detector"), against=other_weights, **nothing).passed


def test_two_files_and_a_file_with_its_source(tmp_path):
    plain = mil2onnx.convert(example("tagger"), tmp_path / "a.onnx", external_data=True).path
    fast = mil2onnx.convert(example("tagger"), tmp_path / "b.onnx", target="cpu").path
    other = mil2onnx.convert(example("tagger"), tmp_path / "c.onnx", synthetic_weights=True).path
    assert "cosine 1.0000" in cli("verify", fast, "--ep", "cpu", "--against", plain).stdout
    assert "computed in fp64" in cli("verify", fast, "--ep", "cpu", "--against", example("tagger")).stdout
    assert "first op to diverge" in cli("verify", other, "--ep", "cpu", "--against", plain, status=1).stdout
    assert "--against" in cli("verify", fast, status=1).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.onnx", "a.onnx.data", "b.onnx", "c.onnx"]


@pytest.mark.parametrize(
    ("first_row", "passed"),
    [([2, 1, 0], True), ([1, 2, 0], True), ([0, 2, 1], False), ([2, 1, 3], False)],
)
@pytest.mark.parametrize("outputs", ["v, i", "i"])
def test_the_rows_of_a_top_k_may_swap_only_where_they_tie(outputs, first_row, passed, tmp_path):
    source = write_program(tmp_path, program("x[2, 4]", outputs, "v[2, 3], i:int32[2, 3] = topk(x=x, k=3)"))
    x = np.float32([[1, 5, 5.0001, 0], [4, 3, 2, 1]])
    indices = np.int32([first_row, [0, 1, 2]])
    expected = {"i": indices, "v": np.take_along_axis(x, indices, 1)}
    expected = {name: expected[name] for name in outputs.split(", ")}
    assert mil2onnx.verify(source, "cpu", inputs={"x": x}, expected=expected).passed == passed


def test_the_rows_of_the_suppression_op_are_matched_in_each_image(tmp_path):
    call = "non_maximum_suppression(boxes=b, scores=s, iou_threshold=0.5, max_boxes=3)"
    text = program("b[2, 4, 3], s[2, 1, 3]", "k, c, i", f"k[2, 4, 3], c[2, 1, 3], i:int32[2, 3] = {call}")
    boxes = np.float32([[[0, 5, 9], [0, 5, 9], [1, 1, 1], [1, 1, 1]]] * 2)
    scores, order = np.float32([[[0.9, 0.9, 0.1]], [[0.3, 0.2, 0.1]]]), np.int32([[1, 0, 2], [0, 1, 2]])
    kept = {name: np.take_along_axis(x, order[:, None], 2) for name, x in (("k", boxes), ("c", scores))}
    given = {"inputs": {"b": boxes, "s": scores}, "expected": kept | {"i": order}}
    assert mil2onnx.verify(write_program(tmp_path, text), "cpu", **given).passed


def test_boxes_are_matched_together_with_their_scores(tmp_path):
    source, inputs = compiled_detector(tmp_path), {"scores": SCORES, "boxes": BOXES}

    def passes(score_rows, box_rows):
        expected = {"confidence": SCORES[score_rows], "coordinates": BOXES[box_rows]}
        return mil2onnx.verify(source, "cpu", inputs=inputs, expected=expected).passed

    assert passes([3, 1, 2], [3, 1, 2])
    assert not passes([3, 1, 2], [1, 2, 3])
    assert not passes([0, 1, 2], [0, 1, 2])
