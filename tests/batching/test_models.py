"""Whole models with a batch, through the API and the command line."""

from collections import Counter

import numpy as np
import onnx
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, Session
from mil2onnx.options import TARGETS
from mil2onnx.placement.coreml_facts import FENCE
from tests.classic.test_tabular_pipelines import HOUSES, SENTIMENT, save
from tests.examples import case, cli, example, working_provider
from tests.programs import (
    Converted,
    Input,
    Weight,
    assert_close,
    normal,
    program,
    single_op,
    snr,
    write_program,
)
from tests.stand_in import fake  # noqa: F401

ignores_notices = pytest.mark.filterwarnings("ignore:.*in a loop over the samples")


def rolled(inputs, count=3):
    return [{name: np.roll(x, 3 * k, -1) for name, x in inputs.items()} for k in range(count)]


def joined(samples):
    return {name: np.concatenate([each[name] for each in samples]) for name in samples[0]}


@pytest.mark.parametrize("name", ["embedder", "tagger", "prologue", "decoder", "classifier"])
def test_a_batch_gives_what_separate_calls_give(name):
    inputs, expected = case(name)
    single, batched = Session(example(name), "cpu"), Session(example(name), "cpu", batch="any")
    for samples in (rolled(inputs), [inputs]):
        outputs = batched.run(joined(samples))
        for row, sample in enumerate(samples):
            for output, want in single.run(sample).items():
                assert_close(outputs[output][row : row + 1].reshape(want.shape), want, 1e-3)
    for output, want in expected.items():
        if want.dtype.kind == "f":
            np.testing.assert_allclose(outputs[output].reshape(want.shape), want, atol=0.02)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["embedder", "classifier"])
def test_the_target_s_fusions_still_apply(name, target):
    def heavy_ops(**options):
        converted = Converted(example(name), target=target, **options)
        ops = converted.ops() - Counter(
            n.op_type for n in converted.model.graph.node if n.doc_string == FENCE
        )
        return {op: n for op, n in ops.items() if any(w in op for w in ("Attention", "Norm", "Conv", "Loop"))}

    assert heavy_ops(batch="any") == heavy_ops() != {}


@ignores_notices
@pytest.mark.parametrize("batch", [3, "any"])
def test_a_detector_suppresses_for_each_image(batch):
    image = case("detector")[0]["image"]
    images, least = np.concatenate([image, image, image[..., ::-1]]), np.array([0.5, 2, 0.55])
    single, batched = Session(example("detector"), "cpu"), Session(example("detector"), "cpu", batch=batch)
    for given in ({}, {"confidenceThreshold": 0.5}, {"confidenceThreshold": least}):
        outputs = batched.run({"image": images, **given})
        for row in range(3):
            own = {name: np.broadcast_to(value, 3)[row] for name, value in given.items()}
            for name, want in single.run({"image": images[row : row + 1], **own}).items():
                assert_close(outputs[name][row, : len(want)], want, 1e-3)
                assert not outputs[name][row, len(want) :].any()
    assert [bool(batched.detections(outputs, sample=row)) for row in range(3)] == [True, False, True]


def test_an_optional_input_has_one_row_or_one_for_each_sample():
    converted = Converted(example("detector"), batch="any")
    dtypes = {port.name: port.dtype for port in converted.report.models[0].interface.inputs}
    image = case("detector")[0]["image"].astype(dtypes["image"])
    assert len(converted.run(image=np.concatenate([image, image]))[0]) == 2
    with pytest.raises(Exception, match="Split"):
        converted.run(image=image, iouThreshold=np.full(2, 0.5, dtypes["iouThreshold"]))


def test_the_file_declares_its_batch(tmp_path):
    cli("convert", example("prologue"), "-o", tmp_path / "m.onnx", "--batch", "ANY")
    graph = onnx.load(tmp_path / "m.onnx").graph
    shapes = [[d.dim_param or d.dim_value for d in y.type.tensor_type.shape.dim] for y in graph.output]
    assert shapes == [["batch", 32, 4], ["batch", 4, 8], ["batch", 4, 16]]


def test_enumerated_shapes_hold_for_each_sample(tmp_path):
    session = Session(mil2onnx.convert(example("embedder"), tmp_path / "m.onnx", batch="any").path, "cpu")
    assert session.run({"input_ids": np.ones((5, 16))})["embedding"].shape == (5, 32)
    assert session.random_inputs()["input_ids"].shape[0] == 1
    with pytest.raises(Mil2OnnxError, match=r"for each sample, the model takes only \[1, 8\]"):
        session.run({"input_ids": np.ones((5, 9))})
    with pytest.raises(Mil2OnnxError, match="at least one sample"):
        session.run({"input_ids": np.ones((0, 8))})


def test_a_fixed_batch_goes_with_a_pinned_sample_and_has_its_own_cache_entry():
    for size in (1, 2, 4):
        session = Session(example("embedder"), "cpu", batch=size, shapes={"input_ids": (1, 16)})
        assert session.interface.inputs[0].shape == (size, 16)
        assert session.run(session.random_inputs())["embedding"].shape == (size, 32)


@ignores_notices
def test_a_provider_that_needs_fixed_shapes_gets_the_batch_fixed_too(fake):  # noqa: F811
    session = Session(example("detector"), "coreml", batch="any", no_check=True)
    image = case("detector")[0]["image"]
    for size, given in ((1, {}), (2, {}), (2, {"iouThreshold": [0.1, 0.2]})):
        assert len(session.run({"image": np.repeat(image, size, 0), **given})["confidence"]) == size
    shapes = [load.core_ml.input_shapes for load in fake.loads]
    assert [(image[0], iou[0]) for image, iou, _ in shapes] == [(1, 1), (2, 1), (2, 2)]


def test_an_input_with_no_first_size_of_one_gets_a_new_axis():
    converted = Converted(program("x[1, 3], w[2, 3]", "y", "y[2, 3] = mul(x = x, y = w)"), batch="any")
    x, w = normal(4, 3), normal(4, 2, 3)
    assert_close(converted.run(x=x, w=w)[0], x[:, None] * w)
    assert "a new first axis of w" in converted.report.notices[0]


@pytest.mark.filterwarnings("ignore:.*a new first axis")
def test_a_length_that_is_pinned_to_one_does_not_become_the_batch(fake, tmp_path):  # noqa: F811
    source = write_program(tmp_path, program("x[1], w[?]", "y", "y[?] = mul(x = x, y = w)"))
    session = Session(source, "coreml", batch="any", no_check=True)
    assert session.run({"x": [2, 3], "w": [[5], [7]]})["y"].tolist() == [[10], [21]]


@pytest.mark.parametrize("batch", [4, "any"])
def test_a_flexible_first_size_becomes_the_batch(batch):
    text = program("x[?, 3]", "y", "y[] = reduce_sum(x = x, keep_dims = false)")
    converted, x = Converted(text, batch=batch), normal(4, 3)
    assert_close(converted.run(x=x)[0], x.sum(1))
    assert "the flexible first size of x is now the batch" in converted.report.notices[0]


def test_a_model_with_state_is_refused(tmp_path):
    result = cli("convert", example("llm"), "-o", tmp_path / "m.onnx", "--batch", 2, status=1)
    assert "has state" in result.stderr
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.parametrize("value", [0, -1, 2.5, True, "all", "", 10**12])
def test_a_wrong_batch_is_refused(value, tmp_path):
    with pytest.raises(Mil2OnnxError, match="batch (is a number of samples|must be an integer)"):
        mil2onnx.convert(example("tagger"), tmp_path / "m.onnx", batch=value)
    assert "--batch" in cli("convert", example("tagger"), "--batch", value, status=2).stderr


@pytest.mark.parametrize(
    "command", [("inspect",), ("verify",), ("bench", "--runs", 1), ("run", "--random-inputs")]
)
def test_every_command_takes_a_batch(command):
    assert cli(command[0], example("tagger"), "--batch", 2, *command[1:]).stdout


def test_quantising_lets_no_sample_change_the_rounding_of_another():
    x, weight = normal(2, 40, 64), normal(64, 64)
    arguments = {"x": Input(x[:1]), "weight": Weight(weight)}
    function, weights, _ = single_op("linear", [x[:1]], arguments)
    converted = Converted([function], weights, target="cpu", quantize="int8", batch="any")
    (calm,), (beside_outlier,) = (converted.run(x=x * np.float32([[[1]], [[n]]])) for n in (1, 1e4))
    np.testing.assert_array_equal(calm[0], beside_outlier[0])
    assert 25 < snr(calm, x @ weight.T) < 60


@pytest.mark.filterwarnings("ignore:.*a new first axis")
@ignores_notices
def test_a_tabular_model_takes_a_batch_of_rows(tmp_path):
    houses = Session(save(HOUSES, tmp_path), "cpu", batch="any")
    assert houses.run({"rooms": [3, 1], "town": ["007", "Ely"]})["price"].tolist() == [1132, 2112]
    report = mil2onnx.convert(save(SENTIMENT, tmp_path), tmp_path / "m.onnx", batch="any")
    assert not [notice for notice in report.notices if "loop" in notice]
    outputs = Session(report.path, "cpu").run({"words": [[2, 1], [0, 1]]})
    assert outputs["label"].tolist() == ["yes", "no"]
    np.testing.assert_allclose(outputs["p"], [[0.25, 0.75], [0.75, 0.25]])


@pytest.mark.webgpu
@ignores_notices
def test_a_detector_s_loop_runs_on_webgpu():
    inputs = joined(rolled(case("detector")[0]))
    got, want = (
        Session(example("detector"), ep, batch="any", no_check=True).run(inputs)
        for ep in (working_provider("webgpu"), "cpu")
    )
    assert_close(got["confidence"], want["confidence"], 1e-3)
