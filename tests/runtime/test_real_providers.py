"""The example models on each provider that this machine has. Pick one with `pytest -m cuda`."""

import numpy as np
import pytest

import mil2onnx
from mil2onnx.options import PROVIDERS
from mil2onnx.runtime.providers.provider import is_older_than
from tests.examples import ALL, case, example, working_provider
from tests.programs import snr


@pytest.fixture(params=[pytest.param(ep, marks=getattr(pytest.mark, ep)) for ep in PROVIDERS])
def ep(request):
    return working_provider(request.param)


@pytest.mark.parametrize(("precision", "floor"), [("fp32", 50), ("source", 35)])
@pytest.mark.parametrize("name", ALL)
def test_examples_match_pytorch(name, precision, floor, ep):
    inputs, expected = case(name)
    session = mil2onnx.Session(example(name), ep, precision=precision)
    outputs = session.run(inputs)
    assert is_older_than(1, 24) or session.placement[ep] > 0
    assert min(snr(outputs[key], value) for key, value in expected.items()) > floor


def test_state_carries_over(ep):
    (inputs, expected), session = case("llm"), mil2onnx.Session(example("llm"), ep)
    steps = [
        session.run({"input_ids": [[token]], "causal_mask": np.zeros((1, 1, 1, seen))})
        for seen, token in enumerate(inputs["input_ids"][0], 1)
    ]
    assert snr(np.concatenate([step["logits"] for step in steps], 1), expected["logits"]) > 35


def test_verify_passes(ep):
    """On a Mac this compares with Core ML itself."""
    assert mil2onnx.verify(example("classifier"), ep, inputs=case("classifier")[0]).passed
