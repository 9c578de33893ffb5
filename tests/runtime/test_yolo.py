"""Boxes from Ultralytics' exports that have no suppression stage."""

from dataclasses import astuple

import numpy as np
import pytest
from PIL import Image

from mil2onnx import Mil2OnnxError, Result, Session
from mil2onnx.interface import Interface, Port
from mil2onnx.media.context import stacked
from tests.detectors import greedy_suppression
from tests.examples import cli, example
from tests.media import with_images, with_metadata
from tests.programs import program, write_program

NAMES = {0: "cat", 1: "dog", 2: "cow"}
PHOTO = Image.new("RGB", (128, 64))  # Its letterbox has it at half its size, 16 pixels down.


def giving(folder, table, **entries):
    """A model for 64 x 64 photos that gives back its second input."""
    shape = ", ".join(map(str, (1, *np.shape(table))))
    text = program(f"x[1, 3, 64, 64], table[{shape}]", "y", f"y[{shape}] = identity(x = table)")
    source = with_images(write_program(folder, text), 64, 64, x="RGB")
    return with_metadata(source, **{"task": "detect", "names": NAMES} | entries)


def found(folder, table, options=None, **entries):
    result = Session(giving(folder, table, **entries), "cpu", **options or {}).run(
        {"x": PHOTO, "table": [table]}
    )
    boxes = result.detections()
    return boxes and [(each.label, astuple(each.box)) for each in boxes]


@pytest.mark.parametrize(
    ("extra", "entries"),
    [
        (0, {"end2end": True}),
        (0, {}),
        (4, {"task": "pose", "kpt_shape": [2, 2], "end2end": False, "args": {"nms": True}}),
    ],
)
def test_end_to_end_rows(extra, entries, tmp_path):
    rows = np.pad([[0, 16, 9, 20, 0.1, 0], [8, 16, 40, 40, 0.9, 1]], [(0, 0), (0, extra)])
    assert found(tmp_path, rows, **entries) == [("dog", (16, 0, 80, 48))]
    assert len(found(tmp_path, rows, {"confidence": 0.05}, **entries)) == 2


def test_rt_detr_has_fractions_of_a_stretched_photo(tmp_path):
    rows = [[0.5, 0.25, 0.25, 0.5, 0.9, 2]]
    assert found(tmp_path, rows, head="RTDETRDecoder") == [("cow", (48, 0, 80, 32))]


def test_a_raw_head_is_suppressed_within_each_class(tmp_path):
    rows = [[24, 28, 32, 24, 0, 0.9, 0], [25, 28, 32, 24, 0, 0.8, 0], [24, 28, 32, 24, 0.5, 0, 0]]
    assert found(tmp_path, np.transpose(rows)) == [(name, (16, 0, 80, 48)) for name in ("dog", "cat")]
    assert len(found(tmp_path, np.transpose(rows), {"iou": 0.99})) == 3
    np.save(tmp_path / "table.npy", [np.transpose(rows)])
    PHOTO.save(tmp_path / "a.png")
    inputs = "-i", f"x={tmp_path / 'a.png'}", "-i", f"table={tmp_path / 'table.npy'}"
    cli("run", giving(tmp_path, np.transpose(rows)), *inputs, "--confidence", 0.6, "-o", tmp_path / "b.png")
    assert np.asarray(Image.open(tmp_path / "b.png"))[47, 16:80].any(axis=1).all()


def test_a_segmenter_s_boxes_are_those_of_plain_suppression():
    rng = np.random.default_rng(0)
    boxes, scores = rng.random((200, 4)) * 20 + 30, rng.random((200, 3))
    arrays = {"masks": np.zeros((1, 2, 8, 8)), "y": np.hstack([boxes, scores, np.ones((200, 2))]).T[None]}
    ports = tuple(Port(name=name, dtype="float64", shape=array.shape) for name, array in arrays.items())
    interface = Interface(inputs=(), outputs=ports, user_metadata={"task": "segment", "names": str(NAMES)})
    (kept,), *_, (count,) = greedy_suppression(boxes[None], scores[None], 0.7, 0.25, 200, True)
    ours = [(each.x, each.y, each.width, each.height) for each in Result(arrays, interface).detections()]
    np.testing.assert_array_equal(ours, kept[:count])


@pytest.mark.parametrize(
    "entries", [{"names": {0: "a", 1: "b"}}, {"end2end": False}, {"task": "obb"}, {"names": "?"}]
)
def test_rows_that_may_mean_something_else_give_no_boxes(entries, tmp_path):
    assert found(tmp_path, [[8, 16, 40, 40, 0.9, 1]], **entries) is None


def test_what_is_refused(tmp_path):
    with pytest.raises(Mil2OnnxError, match="does not have the classes"):
        found(tmp_path, [[8, 16, 40, 40, 0.9, 0.5]], end2end=True)
    with pytest.raises(Mil2OnnxError, match="thresholds as inputs"):
        Session(example("detector"), "cpu", confidence=0.1).run({"image": PHOTO})
    assert "from 0 to 1" in cli("run", example("detector"), "--iou", "70", status=2).stderr


def test_pages_of_different_sizes_each_have_their_own_boxes():
    anchors = np.array([[24, 28, 32, 24, 0, 0.9, 0], [5, 6, 4, 2, 0.5, 0, 0]])
    arrays = stacked({"y": anchors[:count].T[None]} for count in (1, 2))
    port = Port(name="y", dtype="float64", shape=(1, 7, "anchors"))
    interface = Interface(inputs=(), outputs=(port,), user_metadata={"task": "detect", "names": str(NAMES)})
    pages = [Result(arrays, interface).detections(sample=page) for page in (0, 1)]
    assert [[(each.label, each.x, each.height) for each in page] for page in pages] == [
        [("dog", 24, 24)],
        [("dog", 24, 24), ("cat", 5, 2)],
    ]
