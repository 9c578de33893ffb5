import json

import numpy as np
import onnx
import pytest
from coremltools.proto import Model_pb2
from hypothesis import given
from hypothesis import strategies as st

from mil2onnx import Session
from tests.detectors import LEAST, SCENES, compiled_detector, kept_by_stage, scene
from tests.examples import case, cli, example
from tests.networks import array, image, layer, network, runner
from tests.programs import Converted

# Centre and size. The first two overlap by 0.6, as do the first and third; the last stands apart.
BOXES = np.array([[2, 2, 4, 4], [3, 2, 4, 4], [2, 3, 4, 4], [9, 9, 2, 2]], np.float32)
SCORES = np.array([[0.8, 0.1], [0.9, 0.0], [0.2, 0.7], [0.0, 0.3]], np.float32)


@pytest.mark.parametrize(
    ("per_class", "thresholds", "kept"),
    [
        (True, {}, [1, 2, 3]),
        (False, {}, [1, 2, 3]),  # The first box is gone before it could suppress the third.
        (False, {"iou": 0.3}, [1, 3]),
        (True, {"iou": 0.3}, [1, 2, 3]),
        (True, {"iou": 0.7}, [1, 0, 2, 3]),
        (True, {"least": 0.75}, [1]),
        (True, {"least": 0.95}, []),
    ],
)
def test_boxes_worked_out_by_hand(per_class, thresholds, kept, tmp_path):
    session = Session(compiled_detector(tmp_path, per_class), "cpu")
    outputs = session.run({"scores": SCORES, "boxes": BOXES, **thresholds})
    np.testing.assert_array_equal(outputs["confidence"], SCORES[kept])
    np.testing.assert_array_equal(outputs["coordinates"], BOXES[kept])
    assert [each.label for each in session.detections(outputs)] == ["cat" if i < 2 else "dog" for i in kept]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return {
        mode: Converted(compiled_detector(tmp_path_factory.mktemp("nms"), mode)) for mode in (False, True)
    }


@given(st.integers(0, 1000), st.booleans())
def test_against_greedy_suppression_with_no_thresholds_given(converted, seed, per_class):
    rng = np.random.default_rng(seed)
    scores, boxes = rng.random((30, 2), np.float32) ** 2, rng.random((30, 4), np.float32) + np.float32(0.5)
    low, high, areas = boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:].prod(1)
    shared = (np.minimum(high, high[:, None]) - np.maximum(low, low[:, None])).clip(0).prod(2)
    clash = shared / (areas + areas[:, None] - shared) > 0.5
    clash &= (scores.argmax(1) == scores.argmax(1)[:, None]) | (not per_class)
    kept = []
    for index in np.argsort(-scores.max(1)):
        kept += [index] * bool(scores[index].max() >= 0.25 and not clash[index, kept].any())
    np.testing.assert_equal(converted[per_class].run(scores=scores, boxes=boxes), [scores[kept], boxes[kept]])


@pytest.mark.parametrize("per_class", [False, True])
def test_awkward_scores_and_boxes(per_class, tmp_path):
    converted = Converted(compiled_detector(tmp_path, per_class, least=LEAST))
    for name in SCENES:
        scores, boxes = scene(name)
        kept = kept_by_stage(scores, boxes, per_class)
        np.testing.assert_equal(converted.run(scores=scores, boxes=boxes), [scores[kept], boxes[kept]], name)


def test_of_equal_scores_the_first_box_wins(converted):
    _, boxes = converted[False].run(scores=np.ones_like(SCORES), boxes=BOXES)
    np.testing.assert_array_equal(boxes, BOXES[[0, 3]])


def test_the_score_threshold_is_one_that_opencv_takes(converted):
    graph = converted[True].model.graph
    (node,) = (node for node in graph.node if node.op_type == "NonMaxSuppression")
    (threshold,) = (tensor for tensor in graph.initializer if tensor.name == node.input[4])
    assert onnx.numpy_helper.to_array(threshold) >= 0


@pytest.mark.parametrize(("rows", "count"), [((0, 2), 2), ((5, 5), 5)])
def test_described_shapes_cap_and_pad_the_rows(rows, count, tmp_path):
    confidence, _ = Converted(compiled_detector(tmp_path, rows=rows)).run(scores=SCORES, boxes=BOXES)
    np.testing.assert_array_equal(confidence, np.pad(SCORES[1:], [(0, 2), (0, 0)])[:count])


def test_run_lists_detections_by_label(tmp_path):
    np.savez(tmp_path / "in.npz", **case("detector")[0])
    result = json.loads(cli("run", example("detector"), "--inputs", tmp_path / "in.npz", "--json").stdout)
    assert [(each["label"], each["x"], each["y"]) for each in result["detections"]] == [
        ("red", 0.25, 0.25),
        ("blue", 0.75, 0.625),
    ]
    lines = cli("run", example("detector"), "--inputs", tmp_path / "in.npz").stdout.splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["2", "label", "red", "blue"]


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (image(1, 4, "GRAYSCALE"), [0, 1, 7, 255]),
        (image(1, 4, "GRAYSCALE_FLOAT16"), [-100, 1.25, 6.75, 400]),
        (array(1, 1, 4, dataType="INT32"), [-100, 1, 6, 400]),
    ],
)
def test_a_stage_gets_what_the_type_between_the_stages_can_hold(between, expected):
    row, copy = array(1, 1, 4), {"linear": {"alpha": 1}}
    first = network([layer("activation", "x", "z", **copy)], {"x": row}, {"z": between}, rank5=True)
    second = network([layer("activation", "z", "y", **copy)], {"z": between}, {"y": row}, rank5=True)
    description = {"input": first.description.input, "output": second.description.output}
    both = Model_pb2.Model(description=description, pipeline={"models": [first, second]})
    assert runner(both)(x=[[[-100, 1.25, 6.75, 400]]])["y"].ravel().tolist() == expected
