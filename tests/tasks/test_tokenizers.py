"""Finding a model's tokenizer, checking it, and shipping it."""

import shutil

import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, Mil2OnnxWarning
from mil2onnx.sources import hub
from mil2onnx.tasks.tokenizers import find_tokenizer
from tests.examples import cli, example
from tests.text_models import PIECES, ids_of, write_tagger, write_word_list

SOURCE = "co.huggingface.exporters.name"


def test_the_option_comes_first_then_the_folder_then_the_hub(tmp_path, monkeypatch):
    def with_cat_at(index, folder):
        return write_word_list(tmp_path / folder, [*PIECES[:index], "cat"])

    asked = []
    monkeypatch.setattr(hub, "download_files", lambda name, _: asked.append(name) or with_cat_at(4, "hub"))
    model, metadata = tmp_path / "repo/coreml/task/model.mlpackage", {SOURCE: "owner/repo"}
    with pytest.warns(Mil2OnnxWarning, match="hf://owner/repo, is downloaded"):
        assert find_tokenizer(None, model, metadata).encode("cat") == [2, 4, 3]
    with_cat_at(5, "repo")
    assert find_tokenizer(None, model, metadata).encode("cat") == [2, 5, 3]
    with_cat_at(6, "repo/coreml/task")
    assert find_tokenizer(None, model, metadata).encode("cat") == [2, 6, 3]
    assert find_tokenizer(with_cat_at(7, "named"), model, metadata).encode("cat") == [2, 7, 3]
    assert asked == ["owner/repo"]


def test_a_name_in_the_metadata_is_never_a_path(tmp_path):
    with pytest.raises(Mil2OnnxError, match="give `tokenizer`"):
        find_tokenizer(None, None, {SOURCE: str(write_word_list(tmp_path))})


@pytest.mark.parametrize(
    ("rows", "fits"), [(len(PIECES) - 1, False), (len(PIECES), True), (128, True), (999, False)]
)
def test_a_tokenizer_fills_its_table_but_for_padding(rows, fits, tmp_path):
    if fits:
        find_tokenizer(write_word_list(tmp_path), None, {}, rows=rows)
    else:
        with pytest.raises(Mil2OnnxError, match=f"has {len(PIECES)} tokens, but the model has {rows}"):
            find_tokenizer(write_word_list(tmp_path), None, {}, rows=rows)


def test_a_word_list_is_cased_if_it_has_capitals_or_says_so(tmp_path):
    uncased = write_word_list(tmp_path / "a")
    assert find_tokenizer(uncased, None, {}).encode("Ada Lovelacé.") == ids_of("ada", "love", "##lace", ".")
    cased = write_word_list(tmp_path / "b", [*PIECES, "Ada"])
    assert find_tokenizer(cased, None, {}).encode("Ada") == [2, len(PIECES), 3]
    told = write_word_list(tmp_path / "c", tokenizer_config={"do_lower_case": False})
    assert find_tokenizer(told, None, {}).encode("Ada") == ids_of("[UNK]")


@pytest.mark.parametrize(
    "content", ["[]", "{", '{"model": {}}', '{"model": {"vocab": {"a": 0}, "type": "?"}}']
)
def test_a_damaged_tokenizer_is_refused(content, tmp_path):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(Mil2OnnxError, match="tokenizer"):
        find_tokenizer(tmp_path, None, {})


@pytest.mark.parametrize("target", ["portable", "cpu", "cuda"])
def test_a_converted_model_finds_its_own_tokenizer(target, tmp_path):
    source = write_tagger(tmp_path, [int(piece == "cat") for piece in PIECES], 2)
    tokenizer = write_word_list(tmp_path / "own", config={"id2label": {"0": "O", "1": "PET"}})
    cli("convert", source, "-o", tmp_path / "out/m.onnx", "--tokenizer", tokenizer, "--target", target)
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    write_word_list(moved, PIECES[::-1])  # Another model's.
    (entity,) = mil2onnx.TextEncoder(moved / "m.onnx", "cpu").run("the cat").entities
    assert (entity.label, entity.text) == ("PET", "cat")


def test_converting_again_leaves_nothing_of_the_last_tokenizer(tmp_path):
    output = tmp_path / "out/m.onnx"
    mil2onnx.convert(example("tagger"), output, tokenizer=write_word_list(tmp_path / "a", config={}))
    mil2onnx.convert(example("tagger"), output, tokenizer=write_word_list(tmp_path / "b"))
    assert {file.name for file in output.parent.iterdir()} == {"m.onnx", "m.tokenizer.json"}
    too_large = write_word_list(tmp_path / "c", [*PIECES, *map(str, range(100))])
    with pytest.raises(Mil2OnnxError, match="the model has 100"):
        mil2onnx.convert(example("tagger"), output, tokenizer=too_large)


def test_a_sentence_in_place_of_ids_says_what_to_do():
    assert "--text" in cli("run", example("embedder"), "-i", "input_ids=the cat", status=1).stderr
    with pytest.raises(Mil2OnnxError, match="TextEncoder"):
        mil2onnx.Session(example("embedder"), "cpu").run({"input_ids": ["the cat"]})
