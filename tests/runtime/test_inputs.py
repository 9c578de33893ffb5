import cProfile
import json
import pstats

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.runtime import random_inputs
from tests.examples import ALL, case, cli, example
from tests.programs import snr

INPUTS, EXPECTED = case("embedder")
IDS = INPUTS["input_ids"].tolist()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return mil2onnx.convert(example("embedder"), tmp_path_factory.mktemp("m") / "m.onnx").path


def embedding(embedder, folder, *arguments):
    cli("run", embedder, *arguments, "-o", folder / "out.npz")
    return np.load(folder / "out.npz")["embedding"]


@pytest.mark.parametrize("form", ["literal", "npy", "npz", "inputs npz", "json", "inputs json"])
def test_every_form_of_input(form, embedder, tmp_path):
    np.save(tmp_path / "a.npy", np.array(IDS, np.int64))
    np.savez(tmp_path / "a.npz", input_ids=np.array(IDS, np.float64))
    (tmp_path / "a.json").write_text(json.dumps(IDS))
    (tmp_path / "b.json").write_text(json.dumps({"input_ids": IDS}))
    arguments = {
        "literal": ["-i", f"input_ids={IDS}"],
        "inputs npz": ["--inputs", tmp_path / "a.npz"],
        "inputs json": ["--inputs", tmp_path / "b.json"],
    }.get(form, ["-i", f"input_ids={tmp_path}/a.{form}"])
    assert snr(embedding(embedder, tmp_path, *arguments), EXPECTED["embedding"]) > 70


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_json_in_every_ordinary_spelling(encoding, embedder, tmp_path):
    text = json.dumps({"input_ids": IDS}, indent="\t").replace("\n", "\r\n").replace(": ", ":\xa0")
    (tmp_path / "mes entrées.json").write_bytes(text.encode(encoding))
    assert (
        snr(embedding(embedder, tmp_path, "--inputs", tmp_path / "mes entrées.json"), EXPECTED["embedding"])
        > 70
    )


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"missing input input_ids \(int32 \[1, input_ids_dim1\]\)"),
        ({"ids": IDS}, "unknown input ids; the model's inputs are input_ids"),
        ({"input_ids": IDS[0]}, r"has the shape \[8\], but the model takes"),
        ({"input_ids": [[1] * 9]}, r"takes only \[1, 8\]"),
        ({"input_ids": [[2**31] * 8]}, "2147483648 does not fit"),
        ({"input_ids": [[1.5] * 8]}, "1.5 does not fit"),
        ({"input_ids": [[np.nan] * 8]}, "nan does not fit"),
        ({"input_ids": [[1], [1, 2]]}, "not a regular array"),
        ({"input_ids": [["a"] * 8]}, "must be numbers"),
        ({"input_ids": [[100] * 8]}, "failed on these inputs.*out of range for 100 entries"),
    ],
)
def test_bad_inputs_are_named(inputs, message, embedder):
    with pytest.raises(Mil2OnnxError, match=message):
        mil2onnx.Session(embedder, "cpu").run(inputs)


def test_ranges_and_dims_that_weights_fix():
    session, (inputs, _) = mil2onnx.Session(example("joint"), "cpu"), case("joint")
    for frames, message in (
        (np.zeros((2, 65, 24)), "axis 1 must be 1 to 64"),
        (np.zeros((2, 5, 23)), "weights need 24"),
        (np.full((2, 5, 24), 1e39), "does not fit"),
    ):
        with pytest.raises(Mil2OnnxError, match=message):
            session.run(inputs | {"frames": frames})
    assert session.random_inputs()["frames"].shape == (1, 1, 24)


def test_pickles_and_damaged_files_are_refused(embedder, tmp_path):
    np.save(tmp_path / "pickle.npy", np.array([{}], object))
    (tmp_path / "cut.npz").write_bytes(b"PK\x03\x04 cut short")
    (tmp_path / "bad.json").write_text("[[1, 2")
    for name in ("pickle.npy", "cut.npz", "bad.json"):
        assert "cannot read" in cli("run", embedder, "-i", f"input_ids={tmp_path / name}", status=1).stderr


@pytest.mark.parametrize("name", ALL)
def test_random_inputs_run(name):
    session = mil2onnx.Session(example(name), "cpu")
    outputs = session.run(session.random_inputs())
    assert not any(np.isnan(value).any() for value in outputs.values() if value.dtype.kind == "f")


def test_random_inputs_follow_the_seed_and_what_an_input_is_for():
    session = mil2onnx.Session(example("tagger"), "cpu")
    first, again, other = (session.random_inputs(seed) for seed in (0, 0, 1))
    assert first["input_ids"].tolist() == again["input_ids"].tolist() != other["input_ids"].tolist()
    assert first["input_ids"].min() >= 1
    assert (first["attention_mask"] == 1).all()
    assert (
        session.random_inputs(0, {"attention_mask": [[1] * 8]})["input_ids"].tolist()
        == first["input_ids"].tolist()
    )


@pytest.mark.parametrize(
    "flexible", [FlexibleShape((2,), ranges=((1, 9),)), FlexibleShape((2,), enumerated=((1,), (2,)))]
)
def test_making_up_inputs_takes_work_in_proportion_to_their_number(flexible):
    def calls(count):
        ports = [Port(name=f"x{i}", dtype="int32", shape=(f"n{i}",), flexible=flexible) for i in range(count)]
        with cProfile.Profile() as profile:
            made_up = random_inputs.completed(Interface(inputs=tuple(ports), outputs=()), None, seed=0)
        assert {array.shape for array in made_up.values()} == {(2,)}
        return pstats.Stats(profile).total_calls

    assert calls(400) < 5 * calls(100)
