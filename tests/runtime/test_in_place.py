"""State is updated in place, for each layout of cache, with the numbers of the plain program."""

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, Session
from mil2onnx.runtime import providers
from tests import decoders
from tests.programs import normal, snr, write_program

ROWS = 160
FAILING = "y[1, 1, ?, 8] = gather(x=q2, indices=pick, axis=1)"  # Fails at the very end, for a large pick.
layers_in_place = pytest.mark.skipif(
    not providers.find("cpu").updates_caches_in_place(), reason="needs ONNX Runtime 1.32"
)


@pytest.fixture(params=["source", "cpu file", "portable file"])
def open_session(request, tmp_path):
    def open_session(text):
        model = write_program(tmp_path, text)
        if request.param != "source":
            model = mil2onnx.convert(model, tmp_path / "m.onnx", target=request.param.split()[0]).path
        return Session(model, "cpu")

    return open_session


def ops_run(session):
    (engine,) = session._supervisor._engines.values()
    return [op for _, nodes in engine.groups for _, op in nodes]


def sliced_inputs(tokens, mask, pick=0):
    return {"qkv": np.concatenate(list(tokens.values()), 1), "mask": mask, "pick": [pick]}


def causal(start, count, rows):
    return np.triu(np.full((1, 1, count, rows), -np.inf, np.float32), start + 1)


def test_slices_with_any_mask_and_a_step_back(open_session):
    session, reference = open_session(decoders.sliced(ROWS)), decoders.Reference(ROWS)
    for seed, (start, count) in enumerate([(0, 5), (5, 1), (6, 3), (2, 2), (0, 2), (8, 1), (9, ROWS - 9)]):
        tokens, end = decoders.new_tokens(count, seed), start + count
        mask = causal(start, count, end) if seed % 2 else normal(1, 1, count, end)
        (output,) = session.run(sliced_inputs(tokens, mask)).values()
        assert snr(output, reference.step(tokens, mask, start)) > 100
    for name, cache in session.get_state().items():
        np.testing.assert_allclose(cache, reference.caches[name], rtol=1e-6)
    assert "ScatterND" not in ops_run(session)


@layers_in_place
def test_apple_s_layout_becomes_one_node_for_each_layer(tmp_path):
    ops = ops_run(Session(write_program(tmp_path, decoders.sliced(ROWS)), "cpu"))
    assert ops.count("GroupQueryAttention") == decoders.LAYERS
    assert not {"Slice", "Softmax"} & set(ops)


@layers_in_place
def test_a_read_in_several_steps_is_still_apple_s_layout(tmp_path):
    session = Session(write_program(tmp_path, decoders.sliced(ROWS, read=decoders.read_in_steps)), "cpu")
    reference = decoders.Reference(ROWS)
    for seed, (start, count) in enumerate([(0, 5), (5, 1)]):
        tokens, mask = decoders.new_tokens(count, seed), causal(start, count, start + count)
        (output,) = session.run(sliced_inputs(tokens, mask)).values()
        assert snr(output, reference.step(tokens, mask, start)) > 100
    assert ops_run(session).count("GroupQueryAttention") == decoders.LAYERS


def test_a_cache_with_another_reader_stays_whole(tmp_path):
    also = [f"total[] = reduce_sum(x=kw{decoders.LAYERS - 1})"]
    session = Session(write_program(tmp_path, decoders.sliced(ROWS, also, "q2, total")), "cpu")
    tokens = decoders.new_tokens(2, 0)
    total = session.run(sliced_inputs(tokens, causal(0, 2, 2)))["total"]
    assert total == pytest.approx(3 * tokens["k"].sum(), abs=1e-4)


def test_a_failed_call_leaves_rows_that_it_would_have_overwritten(open_session):
    session = open_session(decoders.sliced(ROWS, [FAILING], "y"))
    session.run(sliced_inputs(decoders.new_tokens(4, 0), causal(0, 4, 4)))
    before = session.get_state()
    with pytest.raises(Mil2OnnxError, match="failed on these inputs"):
        session.run(sliced_inputs(decoders.new_tokens(3, 1), causal(2, 3, 5), pick=9))
    np.testing.assert_equal(session.get_state(), before)


def test_set_state_and_reset_reach_a_cache_that_is_updated_in_place(open_session):
    session, inputs = (
        open_session(decoders.sliced(ROWS)),
        sliced_inputs(decoders.new_tokens(1, 1), causal(3, 1, 4)),
    )
    fresh = session.run(inputs)
    session.run(sliced_inputs(decoders.new_tokens(3, 0), causal(0, 3, 3)))
    saved, after_prompt = session.get_state(), session.run(inputs)
    session.reset_state()
    np.testing.assert_equal(session.run(inputs), fresh)
    session.set_state(saved)
    np.testing.assert_equal(session.run(inputs), after_prompt)
    assert not np.array_equal(fresh["q2"], after_prompt["q2"])


def test_a_position_input_with_any_mask(open_session):
    session, reference = open_session(decoders.positioned(ROWS, 2)), decoders.Reference(ROWS)
    steps = [
        (0, causal(0, 2, ROWS)),
        (2, causal(2, 2, ROWS)),
        (50, causal(1, 2, ROWS)),
    ]  # The last is unseen.
    steps += [(4, normal(1, 1, 2, ROWS)), (6, np.maximum(causal(50, 2, ROWS), -1e4))]
    steps += [(ROWS - 2, np.full((1, 1, 2, ROWS), -30.0, np.float32))]
    for seed, (start, mask) in enumerate(steps):
        tokens = decoders.new_tokens(2, seed)
        (output,) = session.run({**tokens, "mask": mask, "position": [start]}).values()
        assert snr(output, reference.step(tokens, mask, start)) > 90
    for name, cache in session.get_state().items():
        np.testing.assert_allclose(cache, reference.caches[name], rtol=1e-6)


def test_a_blend_with_any_weights(open_session):
    session, reference = open_session(decoders.blended(ROWS)), decoders.Reference(ROWS)
    one_hot = np.eye(ROWS, dtype=np.float32)
    for seed, weights in enumerate([one_hot[0], one_hot[1], 0 * one_hot[0], 0.25 * one_hot[1] + one_hot[90]]):
        tokens, where, mask = (
            decoders.new_tokens(1, seed),
            weights.reshape(1, 1, -1, 1),
            causal(seed, 1, ROWS),
        )
        (output,) = session.run({**tokens, "mask": mask, "where": where}).values()
        assert snr(output, reference.step(tokens, mask, weights=where)) > 100
    np.testing.assert_allclose(session.get_state()["v_cache1"][0], reference.caches["v_cache"][1], atol=1e-6)


@pytest.mark.parametrize("layout", ["positioned", "blended"])
def test_unused_rows_are_neither_read_nor_copied(layout, tmp_path):
    text = decoders.positioned(ROWS, 1) if layout == "positioned" else decoders.blended(ROWS)
    session = Session(write_program(tmp_path, text), "cpu")
    state = session.get_state()
    for cache in state.values():
        cache[..., 1:, :] = np.nan
    session.set_state(state)
    arrays = dict(session._supervisor.state.on_host())
    first = {"position": [0]} if layout == "positioned" else {"where": np.eye(ROWS)[0].reshape(1, 1, -1, 1)}
    outputs = session.run({**decoders.new_tokens(1, 0), "mask": causal(0, 1, ROWS), **first})
    assert np.isfinite(outputs["q2"]).all()
    assert all(session._supervisor.state.on_host()[name] is array for name, array in arrays.items())


def test_writing_past_the_end_names_the_state_the_position_and_the_size(open_session):
    message = f"positions {ROWS - 1} to {ROWS} of the state '[kv]_cache', whose size on axis 2 is {ROWS}"
    tokens = decoders.new_tokens(2, 0)
    with pytest.raises(Mil2OnnxError, match=message):
        open_session(decoders.sliced(ROWS)).run(sliced_inputs(tokens, causal(0, 2, ROWS + 1)))
    session = open_session(decoders.positioned(ROWS, 2))
    with pytest.raises(Mil2OnnxError, match=message):
        session.run({**tokens, "mask": causal(0, 2, ROWS), "position": [ROWS - 1]})
    assert not any(cache.any() for cache in session.get_state().values())


def test_the_functions_of_a_model_share_their_state(tmp_path):
    def function(name, count):
        text = decoders.positioned(ROWS, count).replace("func main", f"func {name}")
        return text[text.index("func") : text.rindex("}")]

    source = write_program(tmp_path, f"program(1.3) {{ {function('prefill', 4)} {function('infer', 1)} }}")
    session, reference = Session(source, "cpu", all_functions=True), decoders.Reference(ROWS)
    assert session.interfaces.keys() == {"prefill", "infer"}
    for name, start, count in [("prefill", 0, 4), ("infer", 4, 1), ("prefill", 5, 4), ("infer", 9, 1)]:
        tokens, mask = decoders.new_tokens(count, start), causal(start, count, ROWS)
        (output,) = session.run({**tokens, "mask": mask, "position": [start]}, name).values()
        assert snr(output, reference.step(tokens, mask, start)) > 100
    with pytest.raises(Mil2OnnxError, match="all_functions=True"):
        Session(source, "cpu", function="infer").run({}, "prefill")
