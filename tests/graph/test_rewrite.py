import json

import numpy as np
import pytest

import mil2onnx
from mil2onnx import targets
from mil2onnx.build import build
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import F32
from mil2onnx.graph.rewrite import rewrite, rule
from mil2onnx.options import TARGETS, Options
from mil2onnx.sources.opening import open_model
from tests.examples import cli, example
from tests.programs import Converted, program


@pytest.mark.parametrize("name", ["llm", "decoder", "detector"])
def test_one_lowering_can_be_rewritten_several_ways(name, tmp_path):
    with open_model(example(name), Options()) as opened:
        for target in TARGETS:
            shared = build(opened, Options(target=target, precision="fp32"), tmp_path / "shared.onnx").path
            alone = mil2onnx.convert(example(name), tmp_path / "alone.onnx", target=target, precision="fp32")
            assert shared.read_bytes() == alone.path.read_bytes()


def test_a_rule_replaces_several_values_at_once():
    @rule("Sin")
    def both_at_once(b, node):
        (cosine,) = (user for user in b.users(node[0]) if user.op == "Cos")
        results = b.emit("test.SinCos", [node[0]], {}, [(F32, (2,))] * 2)
        return dict(zip((node.output, cosine.output), results))

    b = GraphBuilder()
    x = b.input(F32, (2,))
    graph = b.finish([x], [b.Sub(b.Sin(x), b.Cos(x))])
    both, difference = rewrite(graph, [[both_at_once]]).nodes
    assert (both.op, difference.inputs) == ("test.SinCos", both.outputs)
    assert [node.op for node in graph.nodes] == ["Sin", "Cos", "Sub"]


def test_a_rule_can_be_switched_off():
    text = program("x[2]", "y", "p[2] = softmax(x=x, axis=-1)", "y[2] = log(x=p, epsilon=0.0)")
    x = np.float32([0, -200])
    assert Converted(text).run(x=x)[0].tolist() == [0, -200]
    assert Converted(text, without=["log-softmax"]).run(x=x)[0].tolist() == [0, -np.inf]
    for name in ("log_sofmax", "dequantize"):
        with pytest.raises(mil2onnx.Mil2OnnxError, match=f"no rule {name} to switch off"):
            Converted(text, without=[name])


def test_rules_are_listed_by_target_with_what_they_do():
    assert not [each.name for each in targets.all_rules() if not each.summary.endswith(".")]
    names = [each["name"] for each in json.loads(cli("rules", "--target", "cpu", "--json").stdout)["rules"]]
    assert "winograd" in names
    assert "fused_attention" not in names
    assert "winograd (speed; cpu, genai)" in cli("rules").stdout


@pytest.mark.parametrize("target", TARGETS)
def test_a_model_is_right_with_every_rule_for_speed_off(target):
    speed = [each.name for each in targets.all_rules() if each.purpose == "speed"]
    assert mil2onnx.verify(example("llm"), "cpu", against="lowering", target=target, without=speed).passed
