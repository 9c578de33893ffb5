import json

import pytest

from mil2onnx.runtime import providers
from tests.examples import cli, example


def test_figures_and_the_ops_behind_them():
    arguments = "--ep", "cpu", "--runs", "7", "--top", "999", "--shape", "features=1x18x50", "--json"
    (result,) = json.loads(cli("bench", example("decoder"), *arguments).stdout)["results"]
    latency, ops = list(result["latency_ms"].values()), result["slowest_ops"]
    assert (result["provider"], result["runs"], result["shapes"]["features"]) == ("cpu", 7, [1, 18, 50])
    assert latency == sorted(latency)
    assert min(latency[0], result["load_ms"], result["peak_memory"]) > 0
    assert sum(op["share"] for op in ops) == pytest.approx(1)
    text, convolutions = (
        (example("decoder") / "model.mil").read_text(),
        [op for op in ops if op["op"] == "conv"],
    )
    assert len(convolutions) >= 2
    lines = [line for line in text.splitlines() if " = conv(" in line]
    assert all(any(f'("{op["name"]}")' in line for line in lines) for op in convolutions)
    (total,) = (kind for kind in result["slowest_kinds"] if kind["op"] == "conv")
    assert total["count"] == len(convolutions)
    assert total["ms"] == pytest.approx(sum(op["ms"] for op in convolutions))


def test_percentiles_need_enough_runs():
    text = cli("bench", example("joint"), "--ep", "cpu", "--runs", "12").stdout
    assert ("p90" in text, "p99" in text) == (True, False)


def test_failures_are_errors():
    absent = next(ep for ep in ("cuda", "coreml") if not providers.find(ep).is_present())
    assert "not available" in cli("bench", example("joint"), "--ep", "cpu", "--ep", absent, status=1).stderr
    bad_ids = "input_ids=[[999, 1, 1, 1, 1, 1, 1, 1]]"
    assert (
        "failed on these inputs"
        in cli("bench", example("tagger"), "--ep", "cpu", "-i", bad_ids, status=1).stderr
    )
