"""A result knows its labels, its boxes and its photo. A session can be closed, and can run many inputs."""

import copy
import pickle

import numpy as np
import pytest
from PIL import Image

import mil2onnx
from mil2onnx import Mil2OnnxError, Result, Session
from tests.examples import EXAMPLES, example
from tests.programs import main_function, write_program

COUNTER = main_function(
    "fp32 x, state<tensor<fp32, [1]>> s",
    """tensor<fp32, [1]> r = read_state(input = s); tensor<fp32, [1]> y = add(x = r, y = x);
    write_state(input = s, data = y);""",
    "y",
)


@pytest.fixture
def detected():
    """The square is half as high as the photo, and a quarter as high as its letterbox."""
    photo = Image.new("RGB", (320, 160))
    photo.paste("red", (40, 40, 120, 120))
    session = Session(example("detector"), "cpu")
    return session, session.run({"image": photo})


@pytest.mark.parametrize(
    "copied",
    [Result.copy, copy.copy, copy.deepcopy, lambda x: x | {}, lambda x: pickle.loads(pickle.dumps(x))],
)
def test_a_copy_keeps_its_photo(copied, detected):
    session, result = detected
    assert copied(result).photos[0].framing.size == (320, 160)
    for box, *_ in copied(result).detections(), session.detections(copied(result)):
        np.testing.assert_allclose([box.y, box.height], [0.5, 0.5], atol=0.05)


def test_a_plain_dict_gives_no_boxes_in_another_frame(detected, tmp_path):
    session, result = detected
    for call in (
        session.detections,
        *(lambda x, s=s: session.save_outputs(x, tmp_path / s) for s in ("a.json", "a.csv")),
    ):
        with pytest.raises(Mil2OnnxError, match="how its photo was fitted"):
            call(dict(result))
    session.save_outputs(dict(result), tmp_path / "a.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["a.npz"]
    assert Result(dict(result), session.interface).detections()[0].height == pytest.approx(0.25, abs=0.03)


def test_labels():
    result = Session(example("classifier"), "cpu").run({"image": Image.new("RGB", (64, 48), "red")})
    assert (result.top_labels(1)[0].label, result.detections()) == ("red", None)


def test_a_closed_session_holds_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("MIL2ONNX_CACHE_LIMIT", "0")
    with Session(write_program(tmp_path, COUNTER), "cpu") as session:
        assert session.run({"x": 2})["y"] == 2
    assert not list(mil2onnx.cache_dir().glob("*/*"))
    with pytest.raises(Mil2OnnxError, match="closed"):
        session.run({"x": 2})
    session.close()


def test_each_of_many_inputs_starts_from_the_session_s_state(tmp_path):
    session = Session(write_program(tmp_path, COUNTER), "cpu")
    session.run({"x": 10})
    assert [result["y"].item() for result in session.run_many({"x": x} for x in (1, 2, 3))] == [11, 12, 13]
    assert session.get_state()["s"] == 10


def test_a_folder_is_many_inputs(tmp_path):
    photos = {"image": EXAMPLES / "samples/photos"}
    results = list(Session(example("detector"), "cpu").run_many(photos))
    assert [result.file for result in results] == sorted(photos["image"].iterdir())
    reports = mil2onnx.run(example("detector"), photos, ep="cpu", output=tmp_path)
    assert [report["detections"] for report in reports] == [result.detections() for result in results]
    assert (tmp_path / "results.jsonl").exists()
