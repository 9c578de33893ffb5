import numpy as np
import onnx
import pytest

import mil2onnx
from mil2onnx import targets
from mil2onnx.evaluation import tuning
from mil2onnx.options import ALL_TARGETS
from tests.examples import case, cli, example
from tests.programs import snr


@pytest.mark.parametrize(
    ("times", "verdict", "has_kernel"),
    [((1.0, 2.0), "kept", True), ((1.01, 1.0), "kept", True), ((2.0, 1.0), "dropped", False)],
)
def test_it_keeps_what_is_faster_and_says_so(times, verdict, has_kernel, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "race", lambda first, second: (first(), second()) and times)
    result = cli("convert", example("llm"), "--target", "cpu", "--tune", "-o", tmp_path / "m.onnx")
    assert f"--tune {verdict} four_bit_matmul" in result.stderr
    ops = {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}
    assert ("MatMulNBits" in ops) == has_kernel


def test_a_session_is_tuned_once_and_stays_right(monkeypatch):
    monkeypatch.setattr(tuning, "_SECONDS", 0)
    inputs, expected = case("llm")
    for _ in range(2):
        with pytest.warns(mil2onnx.Mil2OnnxWarning, match="ms with"):
            session = mil2onnx.Session(example("llm"), "cpu", tune=True)
        assert snr(session.run(inputs)["logits"].astype(np.float32), expected["logits"]) > 45
        monkeypatch.setattr(tuning, "race", None)


def test_it_says_when_there_is_nothing_to_time(tmp_path):
    assert "--tune has no effect" in cli("convert", example("joint"), "--tune", "-o", tmp_path).stderr


def test_every_tunable_name_is_a_rule():
    named = {name for target in ALL_TARGETS for group in targets.find(target).tunable for name in group}
    assert named <= {rule.name for rule in targets.all_rules()}
