"""--outputs, --io-type and --default, and the metadata that other loaders read."""

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError
from tests.detectors import compiled_detector, scene
from tests.examples import case, cli, edited, example
from tests.programs import Converted, assert_close, main_function, normal, program

CHAIN = program(
    "x[2, ?], z[1]",
    "y, w",
    "inner[2, ?] = tanh(x=x)",
    "y[2, ?] = add(x=inner, y=z)",
    "w[2, ?] = exp(x=y)",
)


def names(values):
    return [value.name for value in values]


def metadata(converted):
    return {entry.key: entry.value for entry in converted.model.metadata_props}


@pytest.mark.parametrize("outputs", ["w=grown, y", ["w=grown", "y"], {"w": "grown", "y": "y"}])
def test_outputs_are_ordered_and_renamed(outputs):
    converted, x = Converted(CHAIN, outputs=outputs), normal(2, 3)
    assert names(converted.model.graph.output) == ["grown", "y"]
    grown, y = converted.run(x=x, z=np.float32([1]))
    assert_close(y, np.tanh(x) + 1)
    assert_close(grown, np.exp(np.tanh(x) + 1))


def test_outputs_may_swap_their_names():
    x = normal(2, 3)
    session = Converted(CHAIN, outputs={"w": "y", "y": "w"}).session
    assert_close(session.run(["w"], {"x": x, "z": np.float32([0])})[0], np.tanh(x))


def test_a_cut_leaves_out_the_ops_and_inputs_beyond_it():
    converted, x = Converted(CHAIN.replace("exp(", "no_such_op("), outputs=["inner"]), normal(2, 3)
    assert names(converted.model.graph.input) == ["x"]
    assert_close(converted.run(x=x)[0], np.tanh(x))


def test_a_classifier_without_its_label():
    inputs, expected = case("classifier")
    session = mil2onnx.Session(example("classifier"), "cpu", outputs=["classLabel_probs=p"])
    outputs = session.run(inputs)
    assert list(outputs) == ["p"]
    assert_close(outputs["p"], expected["classLabel_probs"], 1e-2)
    assert (
        session.top_labels(outputs)[0].label
        == ["red", "green", "blue"][expected["classLabel_probs"].argmax()]
    )


def test_a_detector_without_its_suppression_keeps_its_labels(tmp_path):
    converted, (scores, boxes) = Converted(compiled_detector(tmp_path), outputs="s,b"), scene("plain")
    assert names(converted.model.graph.input) == ["scores", "boxes"]
    assert "NonMaxSuppression" not in converted.ops()
    assert converted.report.models[0].interface.labels == ("cat", "dog")
    assert_close(converted.run(scores=scores, boxes=boxes)[0], scores)


COUNTER = main_function(
    "tensor<fp16, [2]> x, state<tensor<fp16, [2]>> s",
    """tensor<fp16, [2]> old = read_state(input = s); tensor<fp16, [2]> new = add(x = old, y = x);
    write_state(input = s, data = new); tensor<fp16, [2]> y = relu(x = new);""",
    "y",
)


def test_a_cut_still_writes_the_state():
    old, state = Converted(COUNTER, outputs=["old"]).run(x=np.float16([1, 2]), s=np.float32([3, 4]))
    assert (old.tolist(), state.tolist()) == ([3, 4], [4, 6])


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ("iner", "no such tensor; its outputs are y, w, and similar names are inner"),
        ("y,y", "names y twice"),
        ("y=a,w=a", "names a twice"),
        ("y=", "an empty name"),
        ("y=x", "'x' names two"),
        ({"y": 3}, "a list of names"),
    ],
)
def test_outputs_that_cannot_be(outputs, message):
    with pytest.raises(Mil2OnnxError, match=message):
        Converted(CHAIN, outputs=outputs)


def test_a_value_inside_a_branch_is_no_output():
    body = "fp32 y = cond(pred = p) () { } -> (x) () { fp32 z = sign(x = x); } -> (z);"
    with pytest.raises(Mil2OnnxError, match="only inside a branch"):
        Converted(main_function("fp32 x, bool p", body, "y"), outputs=["z"])


@pytest.mark.parametrize("precision", ["fp32", "source"])
def test_io_type_replaces_fp16_ports(precision):
    converted, x = Converted(COUNTER, io_type="float32", precision=precision), np.float32([1.0001, -2])
    y, state = converted.run(x=x, s=np.zeros(2, np.float32))
    held = x if precision == "fp32" else x.astype(np.float16).astype(np.float32)
    assert y.dtype == state.dtype == np.float32
    assert_close(state, held, 1e-7 if precision == "fp32" else 1e-3)
    assert_close(y, held.clip(0), 1e-7 if precision == "fp32" else 1e-3)
    assert not converted.report.notices


def test_io_type_narrows_doubles(tmp_path):
    converted, (scores, boxes) = Converted(compiled_detector(tmp_path), io_type="float32"), scene("plain")
    kept, _ = converted.run(scores=scores, boxes=boxes, least=np.float32([0.75]), iou=np.float32([1]))
    assert_close(kept.max(1), np.sort(scores.max(1)[scores.max(1) >= 0.75])[::-1])


def test_io_type_says_when_it_has_nothing_to_replace():
    assert "`io_type` has no effect" in Converted(CHAIN, io_type="fp32").report.notices[0]


def test_a_default_is_stored_in_the_file(tmp_path):
    source, (scores, boxes) = compiled_detector(tmp_path), scene("plain")
    kept, _ = Converted(source, default={"least": 0.9, "iou": 1}).run(scores=scores, boxes=boxes)
    assert_close(kept.max(1), np.sort(scores.max(1)[scores.max(1) >= 0.9])[::-1])
    with pytest.raises(Mil2OnnxError, match="names scores, but the optional inputs are: iou, least"):
        Converted(source, default={"scores": 1})


def test_the_flags(tmp_path):
    flags = "--outputs", "confidence=scores", "--default", "confidenceThreshold=0.5", "--io-type", "FP32"
    cli("convert", example("detector"), "-o", tmp_path / "out.onnx", *flags)
    (function,) = mil2onnx.inspect(tmp_path / "out.onnx").functions
    assert names(function.outputs) == ["scores"]
    assert {port.name: port.default for port in function.inputs}["confidenceThreshold"] == 0.5
    assert (
        "one number for an input" in cli("convert", example("detector"), "--default", "a=b", status=2).stderr
    )


def test_ultralytics_loader_does_not_take_a_file_of_0_to_255_for_its_own(tmp_path):
    given = {"names": "{0: 'cat'}", "stride": "32", "task": "detect", "imgsz": "print(1)", "other": "1"}
    source = edited("classifier", tmp_path, lambda spec: spec.description.metadata.userDefined.update(given))
    found = metadata(Converted(source))
    assert not given.keys() & found.keys()
    assert {key: found[f"coreml.{key}"] for key in given} == given
