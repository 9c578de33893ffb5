"""A model runs only on the data file that was written for it."""

import os
import shutil

import numpy as np
import onnx
import pytest

import mil2onnx
from tests.programs import Input, Weight, normal, single_op, write_program

X, WEIGHT = normal(1, 64), normal(64, 64)


def convert(weight, folder, **options):
    function, weights, _ = single_op("linear", [X], {"x": Input(X), "weight": Weight(weight)})
    source = write_program(folder / "source", [function], weights)
    return mil2onnx.convert(source, folder / "m.onnx", **{"external_data": True} | options)


def assert_runs(path, weight=WEIGHT):
    actual = mil2onnx.Session(path, "cpu").run({"x": X})["out0"]
    np.testing.assert_allclose(actual, X @ weight.T, atol=1e-4)


def save_anew(path):
    model = onnx.load(path)
    path.with_name("m.onnx.data").unlink()
    onnx.save(model, path, save_as_external_data=True, location="m.onnx.data")


def data_names(folder):
    return sorted(path.name for path in folder.glob("*.data"))


@pytest.mark.parametrize("external_data", [True, False])
@pytest.mark.parametrize("keep", [os.rename, shutil.copy, os.link])
@pytest.mark.parametrize("name", ["first.onnx", "backup"])
def test_a_model_under_another_name_keeps_its_weights(name, keep, external_data, tmp_path):
    keep(convert(WEIGHT, tmp_path).path, tmp_path / name)
    for factor in (2, 3):
        report = convert(factor * WEIGHT, tmp_path, external_data=external_data)
        assert_runs(tmp_path / name)
        assert_runs(report.path, factor * WEIGHT)
        assert len(data_names(tmp_path)) == 1 + external_data
        assert any(f"{name} may read it" in notice for notice in report.notices) == external_data


def test_a_model_that_was_moved_away_keeps_its_weights(tmp_path):
    (tmp_path / "away").mkdir()
    moved = convert(WEIGHT, tmp_path).path.rename(tmp_path / "away/m.onnx")
    convert(2 * WEIGHT, tmp_path)
    (tmp_path / "m.onnx.data").rename(tmp_path / "away/m.onnx.data")
    assert_runs(moved)
    convert(2 * WEIGHT, tmp_path)
    assert data_names(tmp_path) == ["m.onnx.data"]


def test_the_usual_name_stays_where_no_model_loses_by_it(tmp_path):
    convert(2 * WEIGHT, tmp_path)
    shutil.copy(convert(WEIGHT, tmp_path).path, tmp_path / "copy.onnx")
    assert not convert(WEIGHT, tmp_path).notices
    assert data_names(tmp_path) == ["m.onnx.data"]
    (tmp_path / "copy.onnx").unlink()
    convert(WEIGHT, tmp_path, external_data=False)
    assert not data_names(tmp_path)


def test_shared_weights_go_with_the_last_model_that_reads_them(tmp_path):
    shutil.copy(convert(WEIGHT, tmp_path, all_functions=True).path, tmp_path / "copy.onnx")
    for factor in (2, 3):
        convert(factor * WEIGHT, tmp_path, all_functions=True)
    assert len(data_names(tmp_path)) == 2
    assert_runs(tmp_path / "copy.onnx")


def test_data_under_a_name_of_the_user_s_is_never_deleted(tmp_path):
    path = convert(WEIGHT, tmp_path, external_data=False).path
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="mine.data")
    convert(WEIGHT, tmp_path)
    assert data_names(tmp_path) == ["m.onnx.data", "mine.data"]


def test_a_model_refuses_data_that_differs_in_one_weight(tmp_path):
    report = convert(WEIGHT, tmp_path)
    changed = WEIGHT.copy()
    changed[40, 17] += 1
    convert(changed, tmp_path / "other").data_path.replace(report.data_path)
    for opening in (mil2onnx.Session, mil2onnx.inspect):
        with pytest.raises(mil2onnx.Mil2OnnxError, match="belongs to another conversion"):
            opening(report.path)
    convert(WEIGHT, tmp_path)
    assert_runs(report.path)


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
    convert(2 * WEIGHT, tmp_path / "other").data_path.replace(tmp_path / "m.onnx.data")
    with pytest.raises(mil2onnx.Mil2OnnxError, match="belongs to another conversion"):
        mil2onnx.Session(tmp_path / "old.onnx")
