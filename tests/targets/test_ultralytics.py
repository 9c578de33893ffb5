"""The file for Ultralytics' loader, fed and read as that loader does."""

import ast

import numpy as np
import pytest
from coremltools.proto import Model_pb2

from mil2onnx import Mil2OnnxError
from tests.examples import case, cli, example
from tests.programs import Converted
from tests.test_ports import edited, metadata

NAMES = "{0: 'cat', 1: 'dog'}"
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 3, 32, 64)).astype(np.float32)


def network(folder, shapes, color="RGB", **keys):
    """A model whose outputs hold its first pixels, as they are."""
    spec = Model_pb2.Model(specificationVersion=4)
    image = spec.description.input.add(name="image").type.imageType
    image.height, image.width, image.colorSpace = 32, 64, image.ColorSpace.Value(color)
    spec.description.metadata.userDefined.update({"names": NAMES} | keys)
    spec.neuralNetwork.arrayInputShapeMapping = spec.neuralNetwork.imageInputShapeMapping = 1
    add = spec.neuralNetwork.layers.add
    add(name="flat", input=["image"], output=["flat"]).reshapeStatic.targetShape.append(PIXELS.size)
    for index, shape in enumerate(shapes):
        part, name = f"part{index}", f"y{index}"
        cut = add(name=part, input=["flat"], output=[part]).sliceStatic
        cut.MergeFrom(type(cut)(beginIds=[0], endIds=[np.prod(shape)], strides=[1]))
        cut.MergeFrom(type(cut)(beginMasks=[False], endMasks=[False]))
        add(name=name, input=[part], output=[name]).reshapeStatic.targetShape.extend(shape)
        array = spec.description.output.add(name=name).type.multiArrayType
        array.dataType = array.FLOAT32
    (folder / "m.mlmodel").write_bytes(spec.SerializeToString())
    return folder / "m.mlmodel"


def first(pixels, shape):
    return pixels.ravel()[: np.prod(shape)].reshape(shape)


@pytest.mark.parametrize(
    ("task", "shapes", "keys", "is_end_to_end"),
    [
        ("detect", [(1, 6, 42)], {}, False),
        ("detect", [(1, 6, 42)], {"args": "{'nms': True}"}, False),
        ("detect", [(1, 30, 6)], {}, True),
        ("segment", [(1, 4, 8, 16), (1, 10, 42)], {}, False),
        ("segment", [(1, 10, 10), (1, 4, 8, 16)], {"end2end": "True"}, True),
        ("pose", [(1, 12, 42)], {"kpt_shape": "[2, 3]"}, False),
        ("obb", [(1, 7, 42)], {}, False),
        ("obb", [(1, 30, 7)], {}, True),
        ("classify", [(1, 2)], {}, False),
    ],
)
def test_a_head_sees_the_loader_s_pixels_and_is_described(task, shapes, keys, is_end_to_end, tmp_path):
    converted = Converted(network(tmp_path, shapes, task=task, **keys), target="ultralytics")
    for got, shape in zip(converted.run(images=PIXELS / 255), sorted(shapes, key=len), strict=True):
        np.testing.assert_allclose(got, first(PIXELS, shape), rtol=1e-6)
    found = metadata(converted)
    assert (found["task"], found["names"], found["imgsz"], found["stride"]) == (task, NAMES, "[32, 64]", "32")
    assert ast.literal_eval(found["end2end"]) is ast.literal_eval(found["args"])["nms"] is is_end_to_end
    assert found.get("kpt_shape") == keys.get("kpt_shape")


def test_a_bgr_model_is_fed_rgb(tmp_path):
    converted = Converted(network(tmp_path, [(1, 6, 1024)], "BGR", task="detect"), target="ultralytics")
    np.testing.assert_allclose(converted.run(images=PIXELS / 255)[0], PIXELS[:, ::-1].reshape(1, 6, -1), 1e-6)


def test_a_classifier_gives_only_its_probabilities():
    (inputs, expected), converted = case("classifier"), Converted(example("classifier"), target="ultralytics")
    (got,) = converted.run(images=inputs["image"] / 255)
    np.testing.assert_allclose(got, expected["classLabel_probs"], atol=1e-2)
    assert metadata(converted)["names"] == "{0: 'red', 1: 'green', 2: 'blue'}"


def test_a_suppression_stage_gives_rows_of_corners_in_pixels(tmp_path):
    source = edited(
        "detector", tmp_path, lambda spec: spec.description.metadata.userDefined.update(task="detect")
    )
    image = case("detector")[0]["image"]
    scores, boxes = Converted(source).run(image=image)
    centres, sizes = (part * image.shape[:1:-1] for part in np.split(boxes, 2, 1))
    rows = np.column_stack([centres - sizes / 2, centres + sizes / 2, scores.max(1), scores.argmax(1)])
    assert len(rows)
    (got,) = Converted(source, target="ultralytics").run(images=image / 255)
    np.testing.assert_allclose(got, np.pad(rows, [(0, 300 - len(rows)), (0, 0)])[None], atol=1e-3)
    strict = Converted(source, target="ultralytics", default={"confidenceThreshold": 2})
    assert not strict.run(images=image / 255)[0].any()


@pytest.mark.parametrize(
    ("shapes", "keys", "reason"),
    [
        ([(1, 6, 42)], {}, "has no 'task'"),
        ([(1, 6, 42)], {"task": "depth"}, "its task is 'depth'"),
        ([(1, 6, 42)], {"task": "detect", "names": "print(1)"}, "has no 'names'"),
        ([(1, 9, 42)], {"task": "detect"}, "neither a raw nor an end-to-end head for 2 classes"),
        ([(42, 6)], {"task": "detect"}, "do not have the shapes of 'detect'"),
        ([(1, 6, 42)], {"task": "segment"}, "are not those of 'segment'"),
        ([(1, 12, 42)], {"task": "pose"}, "has no 'kpt_shape'"),
        ([(1, 3)], {"task": "classify"}, "one for each class"),
    ],
)
def test_what_the_loader_would_misread_is_refused(shapes, keys, reason, tmp_path):
    with pytest.raises(Mil2OnnxError, match=reason):
        Converted(network(tmp_path, shapes, **keys), target="ultralytics")


def test_other_models_and_commands_are_refused():
    with pytest.raises(Mil2OnnxError, match="not one picture"):
        Converted(example("joint"), target="ultralytics")
    with pytest.raises(Mil2OnnxError, match="not an 8-bit image"):
        Converted(example("embedder"), target="ultralytics")
    assert "another engine" in cli("run", example("classifier"), "--target", "ultralytics", status=1).stderr
