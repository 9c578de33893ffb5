import json

import numpy as np
import pytest

from mil2onnx import Mil2OnnxError, Session
from tests.examples import case, cli, example
from tests.programs import main_function, snr, write_program

COUNTER = main_function(
    "tensor<fp16, [2]> x, state<tensor<fp16, [2]>> total",
    """tensor<fp16, [2]> before = read_state(input = total);
    tensor<fp16, [2]> sum = add(x = before, y = x);
    write_state(data = sum, input = total);
    tensor<fp16, [2]> after = read_state(input = total);""",
    "before, after",
)


@pytest.mark.parametrize("target", ["portable", "cpu", "cuda", "coreml"])
def test_token_by_token_gives_what_pytorch_gives_at_once(target):
    inputs, expected = case("llm")
    session, ids, mask = (
        Session(example("llm"), "cpu", target=target),
        inputs["input_ids"],
        inputs["causal_mask"],
    )
    for start, end in ((0, 3), (3, 4), (4, 6)):
        outputs = session.run({"input_ids": ids[:, start:end], "causal_mask": mask[:, :, start:end, :end]})
        assert list(outputs) == ["logits"]
        assert snr(outputs["logits"], expected["logits"][:, start:end]) > 45


def test_reset_save_and_restore(tmp_path):
    session = Session(write_program(tmp_path, COUNTER), "cpu")

    def step():
        return session.run({"x": [1, 2]})["after"].tolist()

    assert [step(), step()] == [[1, 2], [2, 4]]
    kept = session.get_state()
    session.save_state(tmp_path / "state.npz")
    assert [step(), step(), kept["total"].tolist()] == [[3, 6], [4, 8], [2, 4]]
    session.reset_state()
    assert step() == [1, 2]
    session.set_state(kept)
    assert [step(), step(), kept["total"].tolist()] == [[3, 6], [4, 8], [2, 4]]
    session.load_state(tmp_path / "state.npz")
    assert step() == [3, 6]


def test_an_input_may_be_optional(tmp_path):
    source = write_program(tmp_path, COUNTER)
    port = {"name": "x", "type": "MultiArray", "dataType": "Float16", "shape": "[2]", "isOptional": "1"}
    (source / "metadata.json").write_text(json.dumps([{"inputSchema": [port], "outputSchema": []}]))
    session = Session(source, "cpu")
    assert session.run({"x": [1, 2]})["after"].tolist() == [1, 2]
    assert session.run({})["after"].tolist() == [1, 2]


def test_what_fails_leaves_the_state_alone(tmp_path):
    session = Session(example("llm"), "cpu")
    session.run(case("llm")[0])
    before = session.get_state()
    with pytest.raises(Mil2OnnxError, match="failed on these inputs"):
        session.run({"input_ids": [[1000]], "causal_mask": np.zeros((1, 1, 1, 7))})
    with pytest.raises(Mil2OnnxError, match="the saved state has keys, but"):
        session.set_state({"keys": before["keys"]})
    with pytest.raises(Mil2OnnxError, match="state 'values' has the shape"):
        session.set_state({"keys": before["keys"] + 1, "values": [1.0]})
    np.testing.assert_equal(session.get_state(), before)


def test_the_command_carries_state_between_runs(tmp_path):
    source, state = write_program(tmp_path, COUNTER), tmp_path / "state.npz"
    cli("run", source, "-i", "x=1,2", "--save-state", state)
    cli("run", source, "-i", "x=10,10", "--load-state", state, "--save-state", state)
    assert np.load(state)["total"].tolist() == [11, 12]
    assert "no state" in cli("run", example("joint"), "--load-state", state, status=1).stderr
