"""The first-run check, against a stand-in provider that can be made to err."""

import numpy as np
import onnxruntime as ort
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, Session
from mil2onnx.evaluation import agreement
from mil2onnx.runtime.engine import Engine
from tests.examples import case, cli, example
from tests.programs import normal, program, write_program
from tests.stand_in import CPU, CUDA

X = {"x": normal(2, 8)}
CHAIN = "wave[2, 8] = sin(x = x)", "y[2, 8] = exp(x = wave)"


@pytest.fixture
def source(tmp_path, fake):
    fake.providers = [CUDA, CPU]
    return write_program(tmp_path, program("x[2, 8]", "y", *CHAIN, dtype="fp16"))


def doubling(*names):
    return lambda name, value: value * 2 if name in names else value


def test_a_named_provider_that_disagrees_is_an_error(source, fake):
    fake.distort = doubling("wave", "y")
    with pytest.raises(Mil2OnnxError, match="first op to diverge is sin 'wave' at model.mil:4"):
        Session(source, "cuda").run(X)
    assert "earlier run" in cli("run", source, "--ep", "cuda", "--random-inputs", status=1).stderr
    assert "ran on cuda" in cli("run", source, "--ep", "cuda", "--random-inputs", "--no-check").stderr


def test_auto_tries_fp32_and_then_the_next_provider(source, fake):
    fake.distort = lambda _, value: value * 2 if len(fake.loads) == 1 else value  # The first keeps fp16.
    with pytest.warns(Mil2OnnxWarning, match="trying it at fp32"):
        (session := Session(source)).run(X)
    assert (session.provider, session.interface.precision) == ("cuda", "fp32")
    mil2onnx.clear_cache()
    fake.distort = doubling("y")
    with pytest.warns(Mil2OnnxWarning, match="falling back to cpu|trying it at fp32"):
        y = (session := Session(source)).run(X)["y"]
    assert session.provider == "cpu"
    np.testing.assert_allclose(y, np.exp(np.sin(X["x"])), rtol=2e-3)


def test_a_verdict_holds_until_something_changes(source, monkeypatch):
    checks = []
    monkeypatch.setattr(agreement, "fault_of", lambda *_: checks.append(1))

    def is_checked(**options):
        checks.clear()
        session = Session(source, "cuda", **options)
        session.run(X)
        session.run(X)
        return bool(checks)

    assert [is_checked(), is_checked()] == [True, False]
    assert [is_checked(device=1), is_checked(precision="fp32"), is_checked(ep_options={"a": "1"})] == [
        True
    ] * 3
    monkeypatch.setattr(ort, "__version__", "9.0.0")
    assert is_checked()
    (source / "model.mil").write_text((source / "model.mil").read_text().replace("sin(", "cos("))
    assert is_checked()
    monkeypatch.setenv("MIL2ONNX_NO_CHECK", "1")
    assert not is_checked(device=2)


def test_zeros_leave_no_verdict(fake, tmp_path):
    source = write_program(
        tmp_path, program("x[2, 8]", "y", "wave[2, 8] = sin(x = x)", "y[2, 8] = relu(x = wave)")
    )
    fake.distort = doubling("y")
    Session(source, "cuda").run({"x": np.zeros((2, 8))})
    with pytest.raises(Mil2OnnxError, match="disagrees"):
        Session(source, "cuda").run(X)


def test_an_onnx_file_is_compared_with_itself_on_the_cpu(source, fake, tmp_path):
    path = mil2onnx.convert(source, tmp_path / "out.onnx").path
    fake.distort = doubling("wave", "y")
    with pytest.raises(Mil2OnnxError, match="diverge is sin 'wave' at node 'wave'"):
        Session(path, "cuda").run(X)


def test_the_state_is_that_of_one_call(fake):
    inputs = case("llm")[0]
    checked, unchecked = (Session(example("llm"), "cuda", no_check=no_check) for no_check in (False, True))
    start = {name: array + 1 for name, array in checked.get_state().items()}
    for session in (checked, unchecked):
        session.set_state(start)
        session.run({"input_ids": inputs["input_ids"][:, 4:], "causal_mask": inputs["causal_mask"][:, :, 4:]})
    np.testing.assert_equal(checked.get_state(), unchecked.get_state())


def test_a_disagreement_is_traced_in_a_model_with_a_cache(fake, monkeypatch):
    real_run = Engine.run

    def run(engine, *arguments):
        outputs = real_run(engine, *arguments)
        if "logits" in outputs and not engine.provider.is_cpu:
            outputs["logits"] *= 2
        return outputs

    monkeypatch.setattr(Engine, "run", run)
    session = Session(example("llm"), "cuda")
    with pytest.raises(Mil2OnnxError, match="first op to diverge is .* 'logits'"):
        session.run(case("llm")[0])
    assert not any(array.any() for array in session.get_state().values())


def test_what_follows_a_random_op_is_compared_on_the_same_draws(fake, tmp_path):
    lines = "noise[2, 8] = random_normal(shape = [2, 8])", "y[2, 8] = add(x = x, y = noise)"
    source = write_program(tmp_path, program("x[2, 8]", "y", *lines))
    assert (Session(source, "cuda").run(X)["y"] - X["x"]).std() > 0.2
    fake.distort = doubling("y")
    with pytest.raises(Mil2OnnxError, match="diverge is add 'y'"):
        Session(source, "cuda", device=1).run(X)


def test_a_wrong_decision_is_not_taken_for_a_tie(fake, tmp_path):
    lines = "wave[2, 8] = sin(x = x)", "y:int32[2] = reduce_argmax(x = wave, axis = 1, keep_dims = false)"
    fake.distort = lambda name, value: value + 1 if name == "y" else value
    with pytest.raises(Mil2OnnxError, match="diverge is reduce_argmax"):
        Session(write_program(tmp_path, program("x[2, 8]", "y", *lines)), "cuda").run(X)


def test_logarithms_may_magnify_the_rounding_of_small_values_but_add_no_error(fake, tmp_path):
    lines = "power[16] = abs(x = x)", "y[16] = log(x = power)"
    source = write_program(tmp_path, program("x[16]", "y", *lines, dtype="fp16"))
    x, wrong = {"x": np.linspace(0.004, 1, 16)}, {"y": lambda y: np.log(np.exp(y) + 0.002)}
    fake.distort = lambda name, value: wrong.get(name, np.copy)(value)
    with pytest.raises(Mil2OnnxError, match=r"'y' differs \(2\d\.\d dB"):
        Session(source, "cuda", device=1).run(x)
    wrong["power"] = lambda power: power + 0.002
    assert Session(source, "cuda").run(x)["y"][0] == pytest.approx(np.log(0.006), abs=0.01)
