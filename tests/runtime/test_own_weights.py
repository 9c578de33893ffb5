"""A model runs only on the data file that was written for it."""

import numpy as np
import onnx
import pytest

import mil2onnx
from tests.programs import Input, Weight, normal, single_op, write_program

X, WEIGHT = normal(1, 64), normal(64, 64)


def convert(weight, folder):
    function, weights, _ = single_op("linear", [X], {"x": Input(X), "weight": Weight(weight)})
    source = write_program(folder / "source", [function], weights)
    return mil2onnx.convert(source, folder / "m.onnx", external_data=True)


def assert_runs(path):
    actual = mil2onnx.Session(path, "cpu").run({"x": X})["out0"]
    np.testing.assert_allclose(actual, X @ WEIGHT.T, atol=1e-4)


def save_anew(path):
    model = onnx.load(path)
    path.with_name("m.onnx.data").unlink()
    onnx.save(model, path, save_as_external_data=True, location="m.onnx.data")


def test_a_renamed_model_refuses_data_that_differs_in_one_weight(tmp_path):
    renamed = convert(WEIGHT, tmp_path).path.rename(tmp_path / "v1.onnx")
    assert_runs(renamed)
    tuned = WEIGHT.copy()
    tuned[40, 17] += 1
    convert(tuned, tmp_path)
    for opening in (mil2onnx.Session, mil2onnx.inspect):
        with pytest.raises(mil2onnx.Mil2OnnxError, match="belongs to another conversion"):
            opening(renamed)
    convert(WEIGHT, tmp_path)
    assert_runs(renamed)


def test_truncated_or_overwritten_data_is_refused(tmp_path):
    report = convert(WEIGHT, tmp_path)
    whole = report.data_path.read_bytes()
    for data, message in (whole[:-1], "truncated"), (bytes(len(whole)), "damaged"):
        report.data_path.write_bytes(data)
        with pytest.raises(mil2onnx.Mil2OnnxError, match=message):
            mil2onnx.Session(report.path)


def test_weights_that_another_tool_saved_anew_are_taken(tmp_path):
    save_anew(convert(WEIGHT, tmp_path).path)
    assert_runs(tmp_path / "m.onnx")


def test_a_model_without_a_record_opens_but_not_on_later_data(tmp_path):
    save_anew(convert(WEIGHT, tmp_path).path)
    model = onnx.load(tmp_path / "m.onnx", load_external_data=False)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    del metadata["mil2onnx.weights"], metadata["mil2onnx.nodes"]
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, tmp_path / "old.onnx")
    assert_runs(tmp_path / "old.onnx")
    convert(2 * WEIGHT, tmp_path)
    with pytest.raises(mil2onnx.Mil2OnnxError, match="belongs to another conversion"):
        mil2onnx.Session(tmp_path / "old.onnx")
