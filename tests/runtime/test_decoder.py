"""A decoder's fast forms give NumPy's numbers, and each runs only where it may."""

import shutil

import numpy as np
import pytest

from mil2onnx import Mil2OnnxError, Session
from mil2onnx.runtime import providers
from mil2onnx.session import decoder
from tests.examples import cli
from tests.programs import normal, snr
from tests.rotary_decoder import HIDDEN, LAYERS, ROWS, RotaryDecoder

pytestmark = pytest.mark.skipif(
    not providers.fallback().updates_caches_in_place(), reason="needs ONNX Runtime 1.32"
)
INT4, INT8 = ("int4", False), ("int8", False)


def causal(start, count, depth=-np.inf):
    return np.triu(np.full((1, 1, count, start + count), depth, np.float32), start + 1)


def decibels(session, model, count, mask):
    feeds = {"x0": normal(1, count, HIDDEN, seed=mask.shape[-1]), "mask": mask}
    return snr(session.run(feeds)[f"x{LAYERS}"], model.step(**feeds))


def attributes(session, op, name):
    """For each loaded engine, the values that its nodes of one kind have."""
    graphs = (engine.file.read().graph for engine in session._supervisor.engines)
    return [
        [each.i for node in graph.node if node.op_type == op for each in node.attribute if each.name == name]
        for graph in graphs
    ]


@pytest.mark.parametrize(
    ("settings", "products", "rotations"),
    [
        ({}, 1, 0),
        ({"has_bias": True}, 1, 0),
        ({"rotation": None}, 1, 0),
        ({"forms": [INT4, ("uint4", True), ("int4", True)]}, 1, 0),
        ({"forms": [INT8, ("int8", True), INT8]}, 1, 0),
        ({"forms": [INT4, INT4, INT8]}, 3, 2),
        ({"rotation": "shifted table"}, 3, 2),
        ({"rotation": "computed"}, 3, 2),
    ],
)
def test_packed_projections(settings, products, rotations, tmp_path):
    model = RotaryDecoder(**settings)
    session = Session(model.write(tmp_path), "cpu")
    for start, count in [(0, 5), (5, 1), (6, 3), (2, 2), (0, 1), (1, ROWS - 1)]:
        assert decibels(session, model, count, causal(start, count)) > 100
    for name, cache in session.get_state().items():
        assert snr(cache, model.caches[name]) > 100
    (engine,) = session._supervisor.engines
    ops = [op for _, nodes in engine.groups for _, op in nodes]
    assert ops.count("MatMulNBits") == LAYERS * products
    # The first layer's query may be left written out, where later nodes read their length from it.
    assert LAYERS * rotations - 1 <= ops.count("RotaryEmbedding") <= LAYERS * rotations


def with_one_later_token_shown():
    mask = causal(4, 3)
    mask[..., 1, 6] = -2
    return mask


@pytest.mark.parametrize(
    ("count", "mask", "stays_causal"),
    [
        (3, causal(4, 3, -1e4), False),
        (3, causal(4, 3) + normal(1, 1, 3, 7), True),
        (1, normal(1, 1, 1, 5), True),
        (3, causal(4, 3, -5), False),
        (3, causal(4, 3, 0), False),
        (3, with_one_later_token_shown(), False),
        (3, normal(1, 1, 1, 7), False),
    ],
)
def test_attention_is_causal_until_a_mask_is_not(count, mask, stays_causal, tmp_path):
    model = RotaryDecoder()
    session = Session(model.write(tmp_path), "cpu")
    assert decibels(session, model, 4, causal(0, 4)) > 100
    assert decibels(session, model, count, mask) > 100
    assert decibels(session, model, 2, causal(mask.shape[-1], 2)) > 100
    assert attributes(session, "GroupQueryAttention", "causal") == [[stays_causal] * LAYERS]


def test_another_form_loads_after_the_source_and_the_cache_are_cleared(tmp_path):
    model = RotaryDecoder()
    source = model.write(tmp_path)
    session = Session(source, "cpu")
    shutil.rmtree(source)
    cli("cache", "clear")
    assert decibels(session, model, 3, causal(0, 3, 0)) > 100


def test_a_mask_with_too_many_rows_fails_and_leaves_the_state(tmp_path):
    session = Session(RotaryDecoder().write(tmp_path), "cpu")
    with pytest.raises(Mil2OnnxError, match="failed on these inputs"):
        session.run({"x0": normal(1, 2, HIDDEN), "mask": causal(0, 3)})
    assert not any(cache.any() for cache in session.get_state().values())


@pytest.mark.parametrize(
    ("is_slow", "form", "levels"), [(True, INT4, [4, 0]), (False, INT4, [4]), (True, INT8, [4])]
)
def test_a_prompt_stays_in_fp32_where_8_bits_are_slower(is_slow, form, levels, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "has_slow_int8_products", lambda: is_slow)
    model = RotaryDecoder([form] * 3)
    session = Session(model.write(tmp_path), "cpu", int8_activations=True)
    assert (decibels(session, model, 80, causal(0, 80)) > 100) == (0 in levels)
    assert 30 < decibels(session, model, 1, causal(80, 1)) < 100
    assert attributes(session, "MatMulNBits", "accuracy_level") == [[level] * LAYERS for level in levels]
