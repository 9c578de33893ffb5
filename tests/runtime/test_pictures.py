"""Boxes in a photo's own pixels, and outputs saved as pictures."""

import csv
import json
from dataclasses import astuple

import numpy as np
import pytest
from PIL import Image

from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, Session
from mil2onnx.interface import Interface, Port
from mil2onnx.media import predictions
from mil2onnx.media.context import Context, Outputs, Photo
from mil2onnx.media.photo_inputs import Framing
from tests.examples import cli, example
from tests.media import echo, mirror, with_images
from tests.programs import program, write_program

CLASSES = np.arange(64).reshape(8, 8) // 16


def photo_with_square(size, box, color="red"):
    photo = Image.new("RGB", size)
    photo.paste(color, box)
    return photo


# The example detector finds a patch of colour that is a quarter of its input's side.
@pytest.mark.parametrize(
    ("fit", "size", "box"),
    [
        (None, (320, 160), (40, 40, 120, 120)),
        ("letterbox", (160, 320), (60, 200, 140, 280)),
        ("crop", (640, 320), (200, 100, 280, 180)),
        ("stretch", (640, 320), (80, 100, 240, 180)),
    ],
)
def test_boxes_are_in_the_photo_whatever_the_fit(fit, size, box):
    session = Session(example("detector"), "cpu", fit=fit)
    (found,) = session.detections(session.run({"image": photo_with_square(size, box)}))
    assert (found.label, astuple(found.box)) == ("red", box)
    left, top, right, bottom = np.divide(box, size * 2)
    fractions = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
    assert (found.x, found.y, found.width, found.height) == pytest.approx(fractions)


def test_a_model_that_counts_pixels_and_a_batch():
    roles = [Port(name=role, dtype="float32", shape=(), role=role) for role in ("confidence", "coordinates")]
    interface = Interface(inputs=(), outputs=tuple(roles))
    photos = [Photo(Framing.of("letterbox", size, (100, 100)), None) for size in ((200, 100), (50, 100))]
    arrays = {"confidence": np.ones((2, 1, 1)), "coordinates": np.array([[[50, 50, 20, 80]]] * 2)}
    outputs = Outputs(arrays, Context(photos=tuple(photos)))
    boxes = [astuple(predictions.detections(interface, outputs, sample)[0].box) for sample in (0, 1)]
    assert boxes == [(80, 0, 120, 100), (15, 10, 35, 90)]
    with pytest.raises(Mil2OnnxError, match="2 samples"):
        predictions.detections(interface, outputs)


def test_detections_come_first_and_are_saved_and_drawn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photo_with_square((320, 160), (40, 40, 120, 120), "blue").save("in.png")
    run = "run", example("detector"), "-i", "image=in.png"
    lines = cli(*run).stdout.splitlines()
    assert lines[0] == "1 detection in 320 x 160 pixels"
    assert lines[2].split()[::5] == ["blue", "120"]
    for name in ("out.json", "out.csv", "out.png"):
        cli(*run, "-o", name)
    (found,) = json.loads((tmp_path / "out.json").read_text())["detections"]
    assert (found["label"], found["box"]) == ("blue", {"left": 40, "top": 40, "right": 120, "bottom": 120})
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["label"], row["right"]) == ("blue", "120.0")
    cli("verify", *run[1:], "--expected", "out.json")
    changed = (np.asarray(Image.open("out.png")) != np.asarray(Image.open("in.png"))).any(axis=2)
    assert changed[40:120, [40, 119]].all()
    assert not changed[42:118, 42:118].any()
    assert not changed[121:].any()
    assert "no photo to draw" in cli(*run[:2], "--random-inputs", "-o", "out.png", status=1).stderr


@pytest.mark.parametrize(
    "array",
    [
        CLASSES,
        CLASSES[None, None],
        np.eye(5)[CLASSES] - 2,
        (np.eye(3 + 1)[CLASSES] * 9).transpose(2, 0, 1)[None],
    ],
)
def test_a_mask_has_a_colour_for_each_class(array, tmp_path):
    session = Session(echo(tmp_path, ", ".join(map(str, array.shape))), "cpu")
    session.save_outputs(session.run({"x": array}), tmp_path / "mask.png")
    mask = Image.open(tmp_path / "mask.png")
    np.testing.assert_array_equal(mask, CLASSES)
    brightest = sorted(max(color) for _, color in mask.convert("RGB").getcolors())
    assert brightest == [0, 255, 255, 255]


def test_a_depth_map_spans_black_to_white(tmp_path):
    session = Session(echo(tmp_path, "1, 8, 8"), "cpu")
    with pytest.warns(Mil2OnnxWarning, match="least value as black"):
        session.save_outputs(session.run({"x": CLASSES[None] * 1.5 + 2}), tmp_path / "depth.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "depth.png"), CLASSES * 85)


@pytest.mark.parametrize("fit", ["letterbox", "stretch", "crop"])
def test_a_mask_lies_on_its_photo(fit, tmp_path):
    lines = (
        "b:bool[1, 1, 16, 16] = greater(x = x, y = 128.0)",
        "y:int32[1, 1, 16, 16] = cast(x = b, dtype = 'int32')",
    )
    source = with_images(
        write_program(tmp_path, program("x[1, 1, 16, 16]", "y", *lines)), 16, 16, x="Grayscale"
    )
    photo = photo_with_square((64, 32), (24, 8, 40, 16), "white")
    session = Session(source, "cpu", fit=fit)
    session.save_outputs(session.run({"x": photo}), tmp_path / "mask.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "mask.png"), np.asarray(photo)[..., 0] // 255)


def test_an_image_output_loses_the_letterbox_s_borders(tmp_path):
    session = Session(mirror(tmp_path, "RGB", 8, 8), "cpu", fit="letterbox")
    photo = photo_with_square((8, 4), (1, 1, 3, 3))
    session.save_outputs(session.run({"x": photo}), tmp_path / "out.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "out.png"), photo)


def test_a_list_of_boxes_is_no_map(tmp_path):
    assert "no output" in cli("run", echo(tmp_path, "1, 84, 8400"), "-o", tmp_path / "a.png", status=1).stderr
