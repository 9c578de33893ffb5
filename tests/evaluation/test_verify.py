import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import mil2onnx
from mil2onnx.evaluation import apple
from mil2onnx.evaluation.comparison import compare
from tests.examples import EXAMPLES, case, cli, example
from tests.programs import program, write_program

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
    assert "target coreml at source precision on cpu against the plain fp32 lowering" in text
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
