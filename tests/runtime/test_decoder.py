"""A decoder whose caches are updated in place gives NumPy's numbers."""

import numpy as np
import pytest

from mil2onnx import Mil2OnnxError, Session
from mil2onnx.runtime import providers
from tests.programs import normal, snr
from tests.rotary_decoder import HIDDEN, LAYERS, ROWS, RotaryDecoder

pytestmark = pytest.mark.skipif(
    not providers.find("cpu").updates_caches_in_place(), reason="needs ONNX Runtime 1.32"
)
INT4, INT8 = ("int4", False), ("int8", False)


def causal(start, count, depth=-np.inf):
    return np.triu(np.full((1, 1, count, start + count), depth, np.float32), start + 1)


def decibels(session, model, count, mask):
    feeds = {"x0": normal(1, count, HIDDEN, seed=mask.shape[-1]), "mask": mask}
    return snr(session.run(feeds)[f"x{LAYERS}"], model.step(**feeds))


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
    (engine,) = session._supervisor._engines.values()
    ops = [op for _, nodes in engine.groups for _, op in nodes]
    assert ops.count("MatMulNBits") == LAYERS * products
    # The first layer's query may be left written out, where later nodes read their length from it.
    assert LAYERS * rotations - 1 <= ops.count("RotaryEmbedding") <= LAYERS * rotations


def with_one_later_token_shown():
    mask = causal(4, 3)
    mask[..., 1, 6] = -2
    return mask


@pytest.mark.parametrize(
    ("count", "mask"),
    [
        (3, causal(4, 3, -1e4)),
        (3, causal(4, 3) + normal(1, 1, 3, 7)),
        (1, normal(1, 1, 1, 5)),
        (3, causal(4, 3, -5)),
        (3, causal(4, 3, 0)),
        (3, with_one_later_token_shown()),
        (3, normal(1, 1, 1, 7)),
    ],
)
def test_attention_follows_any_mask(count, mask, tmp_path):
    model = RotaryDecoder()
    session = Session(model.write(tmp_path), "cpu")
    assert decibels(session, model, 4, causal(0, 4)) > 100
    assert decibels(session, model, count, mask) > 100
    assert decibels(session, model, 2, causal(mask.shape[-1], 2)) > 100


def test_a_mask_with_too_many_rows_fails_and_leaves_the_state(tmp_path):
    session = Session(RotaryDecoder().write(tmp_path), "cpu")
    with pytest.raises(Mil2OnnxError, match="failed on these inputs"):
        session.run({"x0": normal(1, 2, HIDDEN), "mask": causal(0, 3)})
    assert not any(cache.any() for cache in session.get_state().values())
