"""Embeddings, labels and entities from strings."""

import csv
import io
import itertools
import json

import numpy as np
import pytest
import torch

import mil2onnx
from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, TextEncoder
from models.architectures import Embedder, Tagger
from tests.examples import cli, example
from tests.text_models import (
    PIECES,
    TABLE,
    encoded,
    ids_of,
    write_encoder,
    write_model,
    write_sentence_piece,
    write_tagger,
    write_word_list,
)

pytestmark = pytest.mark.filterwarnings("error::mil2onnx.Mil2OnnxWarning")

NAMES = "input_ids", "attention_mask", "token_type_ids", "position_ids"
TEXTS = ["The cat.", "", "ada in new york", "a cat is"]
IDS = [ids_of("the", "cat", "."), ids_of(), ids_of("ada", "in", "new", "york"), ids_of("a", "cat", "is")]
MEANS = [encoded(ids).mean(0) for ids in IDS]


def assert_close(found, wanted, tolerance=1e-5):
    np.testing.assert_allclose(found, np.asarray(wanted), atol=tolerance)


def in_pytorch(kind):
    """The network that an example model was exported from."""
    torch.manual_seed(0)
    return kind().half().float().requires_grad_(False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_word_list(tmp_path)


@pytest.mark.parametrize("is_converted", [False, True])
def test_embeddings_are_pytorch_s_at_every_listed_length(is_converted, folder):
    model = mil2onnx.convert(example("embedder"), "m.onnx").path if is_converted else example("embedder")
    counts = [1, 20, 6, 7, 1, 30]
    found = TextEncoder(model, "cpu", tokenizer=folder).embed("cat " * count for count in counts)
    network = in_pytorch(Embedder)
    assert_close(found, [network(torch.tensor([ids_of(*["cat"] * n)]))[0] for n in counts], 1e-3)


def test_a_tagger_s_scores_are_pytorch_s(folder):
    ids = torch.tensor([IDS[2]])
    scores, tags = in_pytorch(Tagger)(ids, torch.ones_like(ids))[0, 1:-1].softmax(-1).max(-1)
    labels = [f"B-{index}" for index in range(5)]
    found = TextEncoder(example("tagger"), "cpu", tokenizer=folder, labels=labels).run(TEXTS[2]).entities
    assert [int(each.label) for each in found] == tags.tolist()
    assert_close([each.score for each in found], scores, 1e-3)


@pytest.mark.parametrize(
    ("names", "form"),
    [
        (NAMES, {}),
        (("wordIDs", "inputMask", "segmentIds", "pos"), {"ids_type": "fp32", "batch": 3}),
        (("input_1", "input_2", "input_3", "input_4"), {"length": 16}),
        (("text", "key_padding_mask", "wordTypes", "positions"), {"mask_is_inverted": True}),
    ],
)
def test_inputs_are_filled_whatever_their_names_and_types(names, form, folder):
    assert_close(TextEncoder(write_encoder(folder, names, **form), "cpu", pool="mean").embed(TEXTS), MEANS)


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_pooling_leaves_the_padding_out(side, folder):
    write_word_list(folder, tokenizer_config={"padding_side": side})
    model, tokens = write_encoder(folder, NAMES), encoded(IDS[0])
    for pool, wanted in {"first": tokens[0], "last": tokens[-1], "max": tokens.max(0)}.items():
        assert_close(TextEncoder(model, "cpu", pool=pool).run(TEXTS[0]).embedding, wanted)


def test_roberta_s_positions_start_at_two(tmp_path):
    write_sentence_piece(tmp_path, ["▁a", "▁b"])
    found = TextEncoder(write_encoder(tmp_path, NAMES), "cpu", pool="last").run("b a").embedding
    assert_close(found, encoded([0, 5, 4, 2], first_position=2)[-1])


def test_pooling_is_recorded_or_given_and_never_guessed(folder):
    model = write_encoder(folder, NAMES)
    with pytest.raises(Mil2OnnxError, match="give the `pool`"):
        TextEncoder(model, "cpu")
    steps = [{"type": f"sentence_transformers.models.{name}"} for name in ("Pooling", "Normalize", "Dense")]
    write_word_list(folder, modules=steps[:2])
    (folder / "1_Pooling").mkdir()
    modes = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (folder / "1_Pooling/config.json").write_text(json.dumps(modes))
    first = encoded(IDS[0])[0]
    assert_close(TextEncoder(model, "cpu").run(TEXTS[0]).embedding, first / np.linalg.norm(first))
    write_word_list(folder, modules=steps)
    with pytest.raises(Mil2OnnxError, match="the step Dense"):
        TextEncoder(model, "cpu")


def test_a_cut_text_keeps_its_last_special_token_and_is_reported(folder):
    encoder = TextEncoder(write_encoder(folder, NAMES), "cpu", pool="mean")
    with pytest.warns(Mil2OnnxWarning, match="8 tokens, which cut text 2 of 2"):
        whole, cut = encoder.run_many(["cat " * 6, "cat " * 7])
    assert (whole.is_cut, cut.is_cut) == (False, True)
    assert_close(cut.embedding, encoded(ids_of(*["cat"] * 6)).mean(0))


def test_texts_are_read_as_results_are(folder):
    encoder = TextEncoder(write_encoder(folder, NAMES), "cpu", pool="mean")
    assert_close(next(encoder.run_many(itertools.cycle(TEXTS))).embedding, MEANS[0])
    with pytest.raises(Mil2OnnxError, match="list of strings"):
        encoder.embed("one text")


@pytest.mark.parametrize(
    ("last_op", "problem", "activation"),
    [
        ("identity", None, lambda x: x.softmax(0)),
        ("softmax", None, lambda x: x.softmax(0)),
        ("sigmoid", None, torch.sigmoid),
        ("identity", "multi_label_classification", torch.sigmoid),
    ],
)
def test_a_classifier_gives_probabilities(last_op, problem, activation, folder):
    write_word_list(folder, config={"id2label": {"1": "b", "0": "a", "2": "c"}, "problem_type": problem})
    lines = [
        "each[1, 8, 3] = gather(x=table, indices=ids, axis=0)",
        "total[1, 3] = reduce_sum(x=each, axes=[1])",
        f"y[1, 3] = {last_op}(x=total)",
    ]
    model = write_model(folder, "ids:int32[1, 8]", "y", *lines, table=TABLE[:, :3])
    wanted = activation(torch.tensor(TABLE[IDS[0] + [0] * 3, :3].sum(0))).sort(descending=True)
    labels = json.loads(cli("run", model, "--text", TEXTS[0], "--json").stdout)["labels"]
    assert [each["label"] for each in labels] == ["abc"[index] for index in wanted.indices]
    assert_close([each["probability"] for each in labels], wanted.values)


def tagger(folder, pieces, tags):
    labels = ["O", *sorted({*tags.values()})]
    model = write_tagger(folder, [labels.index(tags.get(piece, "O")) for piece in pieces], len(labels))
    encoder = TextEncoder(model, "cpu", labels=labels)
    return lambda text: [(x.label, text[x.start : x.end]) for x in encoder.run(text).entities]


def test_entities_are_whole_words_at_any_place_in_a_long_text(folder):
    tags = {"ada": "B-PER", "love": "I-PER", "##lace": "B-LOC", "new": "B-LOC", "york": "I-LOC"}
    entities = tagger(folder, PIECES, tags)
    for before in range(12):
        found = entities("😀 " * before + "Ada  Lovelace ada in New York")
        assert found == [("PER", "Ada  Lovelace"), ("PER", "ada"), ("LOC", "New York")]
    assert entities("") == []


def test_tags_that_end_an_entity(folder):
    entities = tagger(folder, PIECES, {"paris": "S-LOC", "new": "B-LOC", "york": "E-LOC"})
    assert [text for _, text in entities("paris york new york york")] == ["paris", "york", "new york", "york"]


def test_sentence_piece_s_words_lose_their_spaces_and_punctuation(tmp_path):
    pieces = ["▁in", "▁Par", "is", ".", "▁", "Ö", "l", "北", "京"]
    write_sentence_piece(tmp_path, pieces)
    entities = tagger(tmp_path, [""] * 4 + pieces, {"▁Par": "B-LOC", "▁": "B-ORG", "京": "B-LOC"})
    assert entities("in Paris. Öl in北京") == [("LOC", "Paris"), ("ORG", "Öl"), ("LOC", "京")]


def test_every_format_has_a_row_for_each_line(folder):
    model = write_encoder(folder, NAMES)
    (folder / "in.txt").write_bytes("\r\n".join(TEXTS).encode("utf-16"))
    for suffix in ("npy", "npz", "jsonl", "json", "csv"):
        cli("run", model, "--text-file", "in.txt", "--pool", "mean", "-o", f"e.{suffix}")
    assert_close(np.load("e.npy"), MEANS)
    assert_close(np.load("e.npz")["embeddings"], MEANS)
    reports = list(map(json.loads, (folder / "e.jsonl").read_text().splitlines()))
    assert reports == json.loads((folder / "e.json").read_text())
    assert [(each["line"], each["text"]) for each in reports] == list(enumerate(TEXTS, 1))
    assert_close([each["embedding"] for each in reports], MEANS)
    assert_close(np.loadtxt("e.csv", delimiter=",", skiprows=1, usecols=range(2, 18)), MEANS)


def test_a_pipe_to_a_table_of_entities(folder):
    model = write_tagger(folder, [int(piece == "cat") for piece in PIECES], 2)
    pipe = io.BytesIO("=é cat\n\n".encode("cp1252"))
    mil2onnx.run_text(model, text_file=pipe, labels=["O", "PET"], encoding="cp1252", output="out.csv")
    _, first, second = csv.reader((folder / "out.csv").read_text("utf-8").splitlines())
    assert (first[:6], second[:3]) == (["1", "'=é cat", "PET", "3", "6", "cat"], ["2", "", ""])
    assert not pipe.closed


def test_bad_requests_lose_nothing(folder):
    model = write_encoder(folder, NAMES)
    kept = {
        "old.npy": b"old",
        "in.csv": b"cat\n",
        "latin.txt": b"cat\ncaf\xe9",
        "empty.txt": b"",
        "config.json": b"{}",
    }
    for name, content in kept.items():
        (folder / name).write_bytes(content)
    for source, arguments, message in [
        (model, "--text-file latin.txt -o old.npy", "line 2 of latin.txt is not text in utf-8"),
        (model, "--text-file empty.txt -o old.npy --pool mean", "no text"),
        (model, "--text-file absent.txt", "absent.txt"),
        (model, "--text-file in.csv -o in.csv", "both an input and an output"),
        (model, "--text a --pool mean -o config.json", "into the source"),
        (model, "--text a -o e.png", "end its name in"),
        (model, "--text a --labels x,y", "no output has as many"),
        (example("tagger"), "--text a --tokenizer .", "--labels"),
        (example("embedder"), "--text a --tokenizer . --pool mean", "cannot apply"),
        (example("classifier"), "--text a", "takes no token ids"),
        (example("llm"), "--text a", "use chat"),
    ]:
        assert message in cli("run", source, *arguments.split(), status=1).stderr
    for arguments in ("--text a --text-file in.csv", "--pool mean", "--text a --random-inputs"):
        cli("run", model, *arguments.split(), status=2)
    assert {name: (folder / name).read_bytes() for name in kept} == kept


def test_ids_that_an_input_would_round_are_refused(tmp_path):
    write_word_list(tmp_path, [*PIECES, *map(str, range(2100))])
    lines = "i:int32[1, 8] = cast(x=ids, dtype='int32')", "y[1, 8, 2] = gather(x=table, indices=i, axis=0)"
    model = write_model(tmp_path, "ids:fp16[1, 8]", "y", *lines, table=np.ones((2120, 2)))
    with pytest.raises(Mil2OnnxError, match="float16, which cannot hold 2049"):
        TextEncoder(model, "cpu", pool="mean").run(str(2049 - len(PIECES)))


def test_convert_says_when_the_cpu_target_would_skip_much_padding(tmp_path):
    def notices(length, **options):
        tokens = f"[1, {length}, 16]"
        lines = [
            f"x{tokens} = gather(x=table, indices=ids, axis=0)",
            f"a{tokens} = scaled_dot_product_attention(query=x, key=x, value=x, attn_mask=mask)",
            "y[1, 1, 16] = slice_by_size(x=a, begin=[0, 0, 0], size=[1, 1, 16])",
        ]
        inputs = f"ids:int32[1, {length}], mask[1, 1, {length}]"
        source = write_model(tmp_path, inputs, "y", *lines, table=TABLE)
        return mil2onnx.convert(source, tmp_path / "m.onnx", **options).notices

    assert "skips the padding of its 512 tokens" in notices(512)[0]
    assert notices(512, target="portable") == notices(16) == []
