"""Each layout of language model gives PyTorch's logits, however the text reaches its cache."""

import shutil
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, Session
from mil2onnx.tasks.chat.opening import find_language_model, open_decoder
from tests.examples import example
from tests.programs import program
from tests.tasks.chat_examples import CONTEXT, MODELS, STATEFUL, calls, chunks_in, shared_cache  # noqa: F401

EXPECTED = dict(np.load(MODELS / "expected.npz"))
TEXT = EXPECTED["ids"].tolist()
OTHER = [*TEXT[:5], *reversed(TEXT[5:])]


@contextmanager
def decoder_of(path):
    with ExitStack() as sessions:
        yield open_decoder(find_language_model(path), "cpu", {}, sessions)


def require_logits(decoder, length, key="logits"):
    scores, wanted = decoder.scores(TEXT[:length]), EXPECTED[key][length - 1]
    given = np.isfinite(scores)
    assert given.sum() == (2 if key == "windowed" else len(wanted))
    assert scores.max() == pytest.approx(wanted.max(), abs=0.02)
    np.testing.assert_allclose(scores[given], wanted[given], atol=0.02)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("stateful.mlpackage", "logits"),
        ("stateless.mlpackage", "logits"),
        ("blended.mlpackage", "logits"),
        ("chunks", "logits"),
        ("monolithic.mlpackage", "windowed"),
        ("recurrent.mlpackage", "recurrent"),
    ],
)
def test_logits_are_pytorch_s_as_the_text_grows_shrinks_and_changes(name, key):
    with decoder_of(MODELS / name) as decoder:
        assert decoder.context == CONTEXT or key == "recurrent"
        for length in (1, 2, 7, 8, 17, 23, 24, 25, 26, 38, CONTEXT, CONTEXT, 30, 3, 35):
            require_logits(decoder, length, key)
        decoder.scores(OTHER)
        require_logits(decoder, 20, key)


@pytest.mark.parametrize("name", ["chunks", "monolithic.mlpackage", "recurrent.mlpackage"])
def test_a_call_that_is_stopped_after_it_has_changed_the_state(name, monkeypatch):
    run = Session.run

    def stopped(self, *arguments):
        outputs = run(self, *arguments)
        if self.interface.states:
            raise KeyboardInterrupt
        return outputs

    with decoder_of(MODELS / name) as decoder:
        decoder.scores(TEXT[:24])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Session, "run", stopped)
            decoder.scores([*TEXT[:24], 9])
        require_logits(decoder, 25, {"c": "logits", "m": "windowed", "r": "recurrent"}[name[0]])


def test_only_new_tokens_are_computed_and_under_an_infinite_mask(calls):  # noqa: F811
    with decoder_of(STATEFUL) as decoder:
        for text in TEXT[:10], TEXT[:11], OTHER[:8]:
            decoder.scores(text)
    assert [inputs["inputIds"].tolist() for _, inputs in calls] == [[TEXT[:10]], [TEXT[10:11]], [OTHER[5:8]]]
    np.testing.assert_array_equal(calls[2][1]["causalMask"][0, 0], np.triu(np.full((3, 8), -np.inf), 6))


def test_a_prompt_is_prefilled_but_for_its_last_token(calls):  # noqa: F811
    with decoder_of(MODELS / "chunks") as decoder:
        decoder.scores(TEXT[:22])
    places = [(name, inputs["current_pos"].item()) for name, inputs in calls if "current_pos" in inputs]
    assert places[::2] == [("prefill", 0), ("prefill", 16), ("infer", 21)]


def test_meta_yaml_chooses_among_variants(tmp_path):
    folder = chunks_in(tmp_path)
    shutil.copytree(folder / "tiny_lm_head.mlpackage", folder / "tiny_lm_head_lut6.mlpackage")
    with pytest.raises(Mil2OnnxError, match="(?s)tiny_lm_head_lut6.*ANEMLL"):
        find_language_model(folder)
    (folder / "meta.yaml").write_text("model_info:\n  parameters:\n    lm_head: tiny_lm_head_lut6.mlmodelc\n")
    assert find_language_model(folder).parts["head"].name == "tiny_lm_head_lut6"
    (folder / "meta.yaml").write_text("model_info: [")
    with pytest.raises(Mil2OnnxError, match="not valid YAML"):
        find_language_model(folder)


def test_a_missing_chunk_is_refused(tmp_path):
    shutil.rmtree(chunks_in(tmp_path) / "tiny_FFN_PF_chunk_02of02.mlpackage")
    with pytest.raises(Mil2OnnxError, match="lacks chunk 2 of 2"):
        mil2onnx.Chat(tmp_path / "chunks")
    (tmp_path / "chunks/tiny_FFN_PF_chunk_01of02.mlpackage").rename(tmp_path / "chunks/first.mlpackage")
    (tmp_path / "chunks/meta.yaml").write_text("model_info: {parameters: {num_chunks: 2}}")
    with pytest.raises(Mil2OnnxError, match="lacks chunk"):
        mil2onnx.Chat(tmp_path / "chunks")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (MODELS / "chunks/tiny_FFN_PF_chunk_01of02.mlpackage", "name its whole folder"),
        (example("joint"), "cannot fill the input 'frames'"),
        (example("llm"), "has 261 tokens, but the model has 100"),
        (MODELS, "holds several models"),
    ],
)
def test_what_is_not_a_whole_language_model_is_refused(model, words):
    with pytest.raises(Mil2OnnxError, match=words):
        mil2onnx.Chat(model, "cpu", tokenizer=MODELS)


def test_an_encoder_is_refused(tmp_path):
    lines = [
        "x[1, 4, 1] = expand_dims(x=input_ids, axes=[2])",
        "all[1, 1, 1] = reduce_sum(x=x, axes=[1], keep_dims=true)",
        "mixed[1, 4, 1] = add(x=x, y=all)",
        "logits[1, 4, 261] = tile(x=mixed, reps=[1, 1, 261])",
    ]
    (tmp_path / "model.mil").write_text(program("input_ids[1, 4]", "logits", *lines))
    with pytest.raises(Mil2OnnxError, match="encoder"):
        mil2onnx.Chat(tmp_path / "model.mil", "cpu", tokenizer=MODELS)


def test_last_token_computes_one_row_of_logits():
    model = mil2onnx.to_model(STATEFUL, last_token=True)
    last_product = [node for node in model.graph if node.op_type in ("Gemm", "MatMul")][-1]
    assert "Gather" in [x.producer().op_type for x in last_product.inputs if x.producer()]
    mask = np.triu(np.full((1, 1, 9, 9), -np.inf), 1)
    logits = Session(model, "cpu").run({"inputIds": [TEXT[:9]], "causalMask": mask})["logits"]
    np.testing.assert_allclose(logits, EXPECTED["logits"][None, 8:9], atol=0.02)
    with pytest.raises(Mil2OnnxError, match="unlike embedding"):
        mil2onnx.to_model(example("embedder"), last_token=True)
