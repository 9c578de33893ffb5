import json

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError
from mil2onnx.options import Options
from mil2onnx.sources.opening import open_model
from models.printer import print_program
from tests import decoders
from tests.examples import case, cli, example
from tests.programs import snr, write_program

genai = pytest.importorskip("onnxruntime_genai")


def write_tokenizer(folder, size=100):
    """A byte-level one, whose tokens are single letters and then words that nothing merges into."""
    pieces = [*"abcdefghijklmnopqrstuvwxyz", *(f"word{i}" for i in range(26, size - 1))]
    end = {"id": size - 1, "content": "<end>", "special": True}
    level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    model = {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": []}
    folder.mkdir()
    content = {"model": model, "added_tokens": [end], "pre_tokenizer": level, "decoder": level}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    settings = {"tokenizer_class": "GPT2Tokenizer", "eos_token": {"content": "<end>"}, "unk_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [99, 98]}))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    top = tmp_path_factory.mktemp("genai")
    tokenizer = write_tokenizer(top / "tokenizer")
    cli("convert", example("llm"), "--target", "genai", "-o", top / "out", "--tokenizer", tokenizer)
    return top / "out"


def generator_for(folder, length):
    model = genai.Model(str(folder))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=length, min_length=length)
    return genai.Generator(model, settings)


def test_the_engine_gives_pytorch_s_logits(folder):
    inputs, expected = case("llm")
    generator = generator_for(folder, 12)
    for start, end in ((0, 3), (3, 4), (4, 6)):
        generator.append_tokens(inputs["input_ids"][0, start:end])
        assert snr(generator.get_output("logits"), expected["logits"][:, start:end]) > 45


@pytest.mark.parametrize(
    "turns", [[[5, 7, 99]], [[99, 5, 99, 7]], [[99, 99]], [[5, 98], [7, 99], [99]]], ids=str
)
def test_an_end_token_in_a_prompt_counts_as_any_other(turns, folder):
    generator, tokens = generator_for(folder, 12), [token for turn in turns for token in turn]
    for turn in turns:
        generator.append_tokens(turn)
    mask = np.triu(np.full((1, 1, len(tokens), len(tokens)), -np.inf), 1)
    logits = mil2onnx.Session(example("llm"), "cpu").run({"input_ids": [tokens], "causal_mask": mask})[
        "logits"
    ]
    assert snr(generator.get_logits(), logits[:, -1:]) > 45


def test_its_greedy_tokens_are_a_session_s(folder):
    session, tokens = mil2onnx.Session(example("llm"), "cpu"), [5, 17, 42]
    generator, new = generator_for(folder, 16), list(tokens)
    generator.append_tokens(tokens)
    while len(tokens) < 16:
        mask = np.triu(np.full((1, 1, len(new), len(tokens)), -np.inf), len(tokens) - len(new) + 1)
        logits = session.run({"input_ids": [new], "causal_mask": mask})["logits"][0, -1]
        new = [int(logits[:98].argmax())]  # min_length keeps the engine from the two end tokens.
        tokens += new
        generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == tokens


def test_a_model_that_gives_only_the_last_token_s_logits(tmp_path):
    with open_model(example("llm"), Options()) as opened:
        (stage,) = opened.model.stages
    described = stage.description.signature("main").inputs
    stage.functions["main"].flexible_shapes = {feature.name: feature.shape for feature in described}
    last = (
        "tensor<fp32, [1, 100]> last = slice_by_index(x = logits, begin = tensor<int32, [3]>([0, -1, 0]), "
        "end = tensor<int32, [3]>([1, 0, 100]), squeeze_mask = tensor<bool, [3]>([false, true, false]));"
    )
    source = write_program(
        tmp_path, print_program(stage.program).replace("} -> (logits)", f"{last} }} -> (last)")
    )
    options = {
        "target": "genai",
        "tokenizer": write_tokenizer(tmp_path / "tokenizer"),
        "weights": example("llm"),
    }
    generator = generator_for(mil2onnx.convert(source, tmp_path / "out", **options).path.parent, 12)
    inputs, expected = case("llm")
    generator.append_tokens(inputs["input_ids"][0])
    assert snr(generator.get_logits(), expected["logits"][:, -1:]) > 45


def test_the_folder_has_the_tokenizer_and_its_end_tokens(folder):
    assert genai.Tokenizer(genai.Model(str(folder))).encode("cab").tolist() == [2, 0, 1]
    model = json.loads((folder / "genai_config.json").read_text())["model"]
    assert (model["eos_token_id"], model["context_length"], model["vocab_size"]) == ([99, 98], 16, 100)


def test_what_does_not_fit_is_refused_and_nothing_is_written(tmp_path):
    tokenizer, too_large = write_tokenizer(tmp_path / "fits"), write_tokenizer(tmp_path / "large", 200)
    for source, options, reason in [
        (example("tagger"), {"tokenizer": tokenizer}, "its layers do not write to state"),
        (
            write_program(tmp_path / "a", decoders.positioned(16, 1)),
            {"tokenizer": tokenizer},
            "its layers do not",
        ),
        (
            write_program(tmp_path / "b", decoders.sliced(16)),
            {"tokenizer": tokenizer},
            "its inputs are not token",
        ),
        (example("llm"), {}, "needs `tokenizer`"),
        (example("llm"), {"tokenizer": too_large}, "has 200 tokens, but the model has 100"),
        (example("llm"), {"tokenizer": tmp_path}, "tokenizer.json is missing"),
        (
            example("llm"),
            {"tokenizer": tokenizer, "all_functions": True},
            "does not go with the genai target",
        ),
    ]:
        with pytest.raises(Mil2OnnxError, match=reason):
            mil2onnx.convert(source, tmp_path / "out", target="genai", **options)
    assert not (tmp_path / "out").exists()
    assert "another engine" in cli("run", example("llm"), "--target", "genai", status=1).stderr


def test_quantising_says_how_to_measure_its_error(tmp_path):
    options = (
        "--target",
        "genai",
        "--quantize",
        "int8",
        "--tokenizer",
        write_tokenizer(tmp_path / "tokenizer"),
    )
    assert "with the cpu target" in cli("convert", example("llm"), "-o", tmp_path / "out", *options).stderr
