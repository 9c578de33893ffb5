"""Create ML's and Turi Create's models: sound classifiers, text classifiers, heads and custom models."""

import json
import struct
from collections.abc import Sequence

import numpy as np
import pytest
import soundfile

import mil2onnx
from mil2onnx import Mil2OnnxError, Tensor
from tests.examples import cli, coremldata
from tests.specifications import BY_STRING, DOUBLE, STRING, array, message, model, pipeline, predictor, save

SAMPLES, MEL = {"audio": array(15600, dtype="FLOAT32")}, {"mel": array(1, 96, 64)}
SPECTROGRAMS = {
    "create-ml": model("soundAnalysisPreprocessing", SAMPLES, MEL, vggish={}),
    "turi": model("customModel", SAMPLES, MEL, className="TCSoundClassifierPreprocessing"),
}
PREDICTION = {"label": STRING, "p": BY_STRING}


def head(inputs, weights, labels):
    return model(
        "glmClassifier",
        inputs,
        PREDICTION,
        weights=[{"value": weights}],
        offset=[0],
        stringClassLabels={"vector": labels},
    )


def compiled(folder, specification):
    """As the compiler writes a model whose stages all keep their specification."""
    proto = message(specification)
    kind = proto.DESCRIPTOR.fields_by_name[proto.WhichOneof("Type")].number
    folder.mkdir()
    stages = specification.get("pipeline", {}).get("models", [])
    (folder / "coremldata.bin").write_bytes(coremldata(kind, proto.description if stages else proto))
    for index, stage in enumerate(stages):
        compiled(folder / f"model{index}", stage)
    return folder


def log_mel(samples):
    frames = np.lib.stride_tricks.sliding_window_view(samples.astype(float), 400)[::160]
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1], 512))
    mels = 1127 * np.log(1 + np.arange(257) * 31.25 / 700)
    edges = np.linspace(1127 * np.log(1 + 125 / 700), 1127 * np.log(1 + 7500 / 700), 66)
    filters = [np.interp(mels, edges[band : band + 3], [0, 1, 0]) for band in range(64)]
    return np.log(magnitudes @ np.transpose(filters) + 0.01)[None]


def tone(hertz, count=15600, rate=16000):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(count) / rate)).astype(np.float32)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("maker", SPECTROGRAMS)
def test_the_spectrogram(maker, is_compiled, tmp_path):
    source = SPECTROGRAMS[maker]
    predict = predictor(compiled(tmp_path / "m.mlmodelc", source) if is_compiled else source)
    noise = np.random.default_rng(0).uniform(-1, 1, 15600).astype(np.float32)
    for samples in (noise, tone(440), 0 * noise):
        np.testing.assert_allclose(predict(audio=samples)["mel"], log_mel(samples), atol=2e-3)


@pytest.mark.parametrize(
    ("inputs", "outputs", "params", "problem"),
    [
        ({"audio": array(16000)}, MEL, {"vggish": {}}, "16000 and 15600"),
        ({"audio": array(15600, dtype="INT32")}, MEL, {"vggish": {}}, "samples as floats"),
        (SAMPLES, {"mel": array(1, 96, 32)}, {"vggish": {}}, "6144 and 3072"),
        (SAMPLES, {}, {"vggish": {}}, "one input and one output"),
        (SAMPLES, MEL, {}, "another kind than VGGish's"),
    ],
)
def test_another_spectrogram_is_refused(inputs, outputs, params, problem):
    with pytest.raises(Mil2OnnxError, match=problem):
        predictor(model("soundAnalysisPreprocessing", inputs, outputs, **params))


def pitch_classifier():
    """It tells a tone of 3 kHz from one of 300 Hz, by which has the more energy in its band."""
    weights = np.zeros((96, 64))
    weights[:, log_mel(tone(3000))[0, 0].argmax()], weights[:, log_mel(tone(300))[0, 0].argmax()] = (
        0.01,
        -0.01,
    )
    return pipeline(
        SAMPLES, PREDICTION, SPECTROGRAMS["create-ml"], head(MEL, weights.ravel(), ["low", "high"])
    )


def test_a_recording_is_resampled_and_labelled_window_by_window(tmp_path):
    # Unless it is resampled, the high tone misses its band.
    pieces = [tone(hertz, 46800, 48000) for hertz in (300, 3000, 300)]
    soundfile.write(recording := tmp_path / "tones.wav", np.concatenate(pieces), 48000)
    mil2onnx.convert(save(pitch_classifier(), tmp_path), converted := tmp_path / "m.onnx")
    report = json.loads(cli("run", converted, "--ep", "cpu", "-i", f"audio={recording}", "--json").stdout)
    found = [(step["seconds"], step["labels"][0]["label"]) for step in report["steps"]]
    assert found == [(0, "low"), (0.975, "high"), (1.95, "low")]
    assert mil2onnx.Session(converted, "cpu").run({"audio": tone(3000)})["label"].tolist() == ["high"]


def test_a_cut_after_the_spectrogram_has_no_sample_rate(tmp_path):
    source = save(pitch_classifier(), tmp_path)
    assert mil2onnx.Session(source, "cpu").interface.sample_rate == 16000
    assert mil2onnx.Session(source, "cpu", from_stage=2).interface.sample_rate is None


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_head_converts_alone(is_compiled, tmp_path):
    photo, features = {"image": {"imageType": {"width": 299, "height": 299}}}, {"sceneprint": array(3)}
    extractor = pipeline(photo, features, model("visionFeaturePrint", photo, features, scene={}))
    whole = pipeline(photo, PREDICTION, extractor, head(features, [1, -2, 3], ["cat", "dog"]))
    path = compiled(tmp_path / "m.mlmodelc", whole) if is_compiled else save(whole, tmp_path)
    refusal = cli("convert", path, "-o", tmp_path / "m.onnx", status=1).stderr
    assert "operating system" in refusal
    assert "takes 'sceneprint': give --from-stage 2" in refusal
    assert mil2onnx.inspect(path).stages == ["visionFeaturePrint", "glmClassifier"]
    outputs = predictor(path, from_stage=2)(sceneprint=[1, 1, 1])
    assert outputs["label"] == ["dog"]
    np.testing.assert_allclose(outputs["p"], [1 / (1 + np.exp([2, -2]))])


def test_any_pipeline_can_start_at_a_later_stage():
    two, three = {"x": array(2)}, {"x": array(3)}
    stages = [
        model("identity", two, {"early": array(2)}),
        model("featureVectorizer", two | {"a": DOUBLE}, three, inputList=columns(x=2, a=1)),
        model("featureVectorizer", three | {"b": DOUBLE}, {"y": array(4)}, inputList=columns(x=3, b=1)),
    ]
    whole = pipeline(two | {"a": DOUBLE, "b": DOUBLE}, {"early": array(2), "y": array(4)}, *stages)
    outputs = predictor(whole, from_stage=3)(x=[1, 2, 3], b=4)
    assert {name: y.tolist() for name, y in outputs.items()} == {"y": [1, 2, 3, 4]}
    with pytest.raises(Mil2OnnxError, match="no stage 4, but only: 1 identity, 2 featureVectorizer, 3 f"):
        predictor(whole, from_stage=4)


def columns(**sizes):
    return [{"inputColumn": name, "inputDimensions": size} for name, size in sizes.items()]


def text_classifier(words=b"\0love\0hate\0it\0"):
    weights = b"".join(struct.pack("<HxB4x", *pair) for pair in [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1)])
    sections = [b"settings", weights, b"\0Pos\0Neg\0", words]
    starts = np.cumsum([56, *map(len, sections)])
    places = [number for start, section in zip(starts, sections) for number in (start, len(section))]
    data = struct.pack("<16x8I8x", *places) + b"".join(sections)
    labels = {"vector": ["Pos", "Neg"]}
    return model(
        "textClassifier",
        {"text": STRING},
        {"label": STRING},
        modelParameterData=data,
        stringClassLabels=labels,
    )


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_text_classifier_is_refused_truly_and_can_be_inspected(is_compiled, tmp_path):
    source = text_classifier()
    path = compiled(tmp_path / "m.mlmodelc", source) if is_compiled else save(source, tmp_path)
    with pytest.raises(Mil2OnnxError, match="5 weights for 3 words. They are in the file.*splits the text"):
        predictor(path)
    found = mil2onnx.inspect(path)
    (function,) = found.functions
    assert (function.converts, function.labels) == (False, ("Pos", "Neg"))
    assert found.weights == {"parameters": len(source["textClassifier"]["modelParameterData"])}


def test_only_maximum_entropy_is_called_so():
    with pytest.raises(Mil2OnnxError, match=r"\(textClassifier\) that Apple's operating system runs"):
        predictor(text_classifier(words=b"\0"))


@pytest.mark.usefixtures("own_registry")
def test_a_custom_model_goes_through_lowers():
    parameters = {"power": {"intValue": 3}, "order": {"bytesValue": b"\1\0"}}
    inputs = {"a": array(2), "b": DOUBLE}
    custom = model("customModel", inputs, {"x": array(2)}, className="App.Cube", parameters=parameters)
    whole = pipeline(
        inputs, {"y": array(2)}, custom, model("scaler", {"x": array(2)}, {"y": array(2)}, shiftValue=[1, 1])
    )
    with pytest.raises(Mil2OnnxError, match=r"class 'App.Cube'.*lowers\('App.Cube'\).*takes 'x'"):
        predictor(whole)

    @mil2onnx.lowers("App.Cube")
    def cube(b, x: list[Tensor], power: int, order: Sequence[int]):
        return b.Gather(b.Pow(b.Add(*x), power), order)

    np.testing.assert_array_equal(predictor(whole)(a=[1, 2], b=1)["y"], [28, 9])


def test_a_custom_model_is_not_taken_for_an_op_of_the_same_name():
    with pytest.raises(Mil2OnnxError, match=r"lowers\('custom.relu'\)"):
        predictor(model("customModel", {"x": array(2)}, {"y": array(2)}, className="relu"))
