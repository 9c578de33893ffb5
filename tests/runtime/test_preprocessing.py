"""What the configuration files beside a model say of its photos and recordings."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from mil2onnx import Mil2OnnxWarning, Session, convert
from tests.examples import cli, example
from tests.media import echo, mirror, with_metadata

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 65), np.uint8))
SQUARE = {"height": 8, "width": 8}
CROPPING = {"do_resize": True, "do_center_crop": True, "crop_size": SQUARE}


def configure(folder, name="preprocessor_config.json", **settings):
    (folder / name).write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("settings", "resized", "resample"),
    [
        ({"do_resize": True, "size": SQUARE, "resample": 3}, (8, 8), 3),
        ({"do_resize": True, "size": 8, "crop_pct": 0.5, "resample": 3}, (32, 16), 3),
        ({"do_resize": True, "size": {"shortest_edge": 384}, "crop_pct": 0.5}, (8, 8), 2),
        (CROPPING | {"size": {"shortest_edge": 8}}, (16, 8), 2),
        (CROPPING | {"size": 16}, (32, 16), 2),
        (CROPPING | {"size": 16, "feature_extractor_type": "DeiTFeatureExtractor"}, (16, 16), 2),
        ({"image_processor": CROPPING | {"size": {"height": 16, "width": 16}}}, (16, 16), 2),
        (
            {"pretrained_cfg": {"crop_pct": 0.5, "crop_mode": "center", "interpolation": "bicubic"}},
            (32, 16),
            3,
        ),
        ({"do_resize": True, "size": [None, {}], "crop_pct": "most"}, (8, 8), 2),
    ],
)
def test_a_converted_file_fits_photos_as_the_maker_did(settings, resized, resample, tmp_path):
    configure(tmp_path, **settings)
    path = convert(mirror(tmp_path, "Grayscale", 8, 8), tmp_path / "out").path
    (tmp_path / "preprocessor_config.json").unlink()
    left, top = ((side - 8) // 2 for side in resized)
    expected = PHOTO.resize(resized, resample).crop((left, top, left + 8, top + 8))
    np.testing.assert_allclose(Session(path, "cpu").run({"x": PHOTO})["y"][0, 0], expected, atol=1)


def test_a_classifier_gets_the_middle_and_the_fit_is_told(tmp_path):
    PHOTO.save(tmp_path / "a.png")
    run = "run", example("classifier"), "-i", f"image={tmp_path / 'a.png'}"
    assert "fit: crop" in cli(*run).stderr
    assert "fit: stretch" in cli(*run, "--fit", "stretch").stderr


def test_the_cache_notices_a_file_that_comes_changes_or_goes(tmp_path, monkeypatch):
    source = echo(tmp_path, "?")

    def rate():
        with Session(source, "cpu") as session:
            return session.interface.sample_rate

    assert rate() is None
    configure(tmp_path, "config.json", sampling_rate=24000)
    assert rate() == 24000
    for each in (16000, 22050):
        configure(tmp_path, sampling_rate=each)
        assert rate() == each
    (tmp_path / "preprocessor_config.json").unlink()
    assert rate() == 24000
    monkeypatch.setattr("mil2onnx.sources.opening.open_model", None)
    assert rate() == 24000


def test_where_the_files_may_be(tmp_path):
    (folder := tmp_path / "repo/coreml/task").mkdir(parents=True)
    source = echo(folder, "?")
    configure(tmp_path / "repo", sampling_rate=16000)
    for model in source, shutil.make_archive(tmp_path / "all", "zip", tmp_path / "repo"):
        assert Session(model, "cpu").interface.sample_rate == 16000
    assert Session(with_metadata(source, sample_rate=8000), "cpu").interface.sample_rate == 8000


def test_a_damaged_file_is_named_and_stops_nothing(tmp_path):
    for name in ("preprocessor_config.json", "config.json"):
        (tmp_path / name).write_text("{")
    with pytest.warns(Mil2OnnxWarning, match="preprocessor_config.json is not valid JSON") as told:
        Session(echo(tmp_path, "4"), "cpu")
    assert len(told) == 1
