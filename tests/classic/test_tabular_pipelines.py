import json

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, limits
from tests.examples import cli, coremldata
from tests.specifications import (
    BY_INTEGER,
    BY_STRING,
    DOUBLE,
    INT64,
    STRING,
    array,
    message,
    model,
    optional,
    pipeline,
    predictor,
    save,
)


def vectorizer(size, **columns):
    """`columns` give each input's type and size."""
    listed = [{"inputColumn": name, "inputDimensions": count} for name, (_, count) in columns.items()]
    inputs = {name: kind for name, (kind, _) in columns.items()}
    return model("featureVectorizer", inputs, {"vector": array(size)}, inputList=listed)


def words(*vocabulary, given="words", result="counts"):
    return model(
        "dictVectorizer", {given: BY_STRING}, {result: BY_INTEGER}, stringToIndex={"vector": vocabulary}
    )


HOUSES = pipeline(
    {"rooms": INT64, "area": optional(DOUBLE), "town": STRING},
    {"price": DOUBLE},
    model("imputer", {"area": optional(DOUBLE)}, {"area": DOUBLE}, imputedDoubleValue=50.5),
    model(
        "oneHotEncoder", {"town": STRING}, {"town": BY_INTEGER}, stringCategories={"vector": ["007", "Ely"]}
    ),
    vectorizer(4, town=(BY_INTEGER, 2), area=(DOUBLE, 1), rooms=(INT64, 1)),
    model(
        "glmRegressor",
        {"vector": array(4)},
        {"price": DOUBLE},
        weights=[{"value": [1000, 2000, 2, 10]}],
        offset=[1],
    ),
)
SENTIMENT_OUTPUTS = {"label": STRING, "p": BY_STRING}
SENTIMENT = pipeline(
    {"words": BY_STRING},
    SENTIMENT_OUTPUTS,
    words("good", "bad"),
    vectorizer(3, counts=(BY_INTEGER, 3)),
    model(
        "glmClassifier",
        {"vector": array(3)},
        SENTIMENT_OUTPUTS,
        weights=[{"value": [np.log(3), -np.log(3), 9]}],
        offset=[0],
        stringClassLabels={"vector": ["no", "yes"]},
    ),
)


def test_a_session_takes_columns_of_each_type(tmp_path):
    session = mil2onnx.Session(save(HOUSES, tmp_path), "cpu")
    assert session.run({"rooms": 3, "area": 100.25, "town": "Ely"})["price"].tolist() == [2231.5]
    assert session.run({"rooms": 3, "town": "007"})["price"].tolist() == [1132]
    with pytest.raises(Mil2OnnxError, match="'town' is not a category that the model knows"):
        session.run({"rooms": 3, "town": "Rome"})


def test_a_dictionary_s_keys_and_a_classifier_s_labels_are_in_the_file(tmp_path):
    mil2onnx.convert(save(SENTIMENT, tmp_path), tmp_path / "m.onnx")
    session = mil2onnx.Session(tmp_path / "m.onnx", "cpu")
    assert session.interface.inputs[0].keys == ("good", "bad")
    (best,) = session.top_labels(session.run({"words": np.array([2, 1])}), 1)
    assert (best.label, best.probability) == ("yes", pytest.approx(0.75))


def test_a_dictionary_is_matched_by_key_between_stages():
    later = words("yes", "maybe", "no", given="p", result="y")
    predict = predictor(pipeline({"words": BY_STRING}, {"y": BY_INTEGER}, SENTIMENT, later))
    np.testing.assert_allclose(predict(words=[1, 0])["y"], [0.75, 0, 0.25])


def test_one_input_cannot_have_two_sets_of_keys():
    stages = words("a", "b"), words("b", "c", result="more")
    with pytest.raises(Mil2OnnxError, match="they know different keys"):
        predictor(pipeline({"words": BY_STRING}, {"counts": BY_INTEGER, "more": BY_INTEGER}, *stages))


def test_the_limit_on_keys_covers_all_stages_together(monkeypatch):
    monkeypatch.setattr(limits, "DICTIONARY_KEYS", 6)
    with pytest.raises(Mil2OnnxError, match="7 keys, over the limit of 6"):
        predictor(SENTIMENT)


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [({"": DOUBLE}, "has no name"), ({"a": DOUBLE, "b": DOUBLE}, "an output for each input")],
)
def test_broken_descriptions_are_refused(inputs, reason):
    with pytest.raises(Mil2OnnxError, match=reason):
        predictor(model("identity", inputs, {"y": DOUBLE}))


def test_inspect_names_the_stages(tmp_path):
    found = json.loads(cli("inspect", save(HOUSES, tmp_path), "--json").stdout)
    assert found["stages"] == ["imputer", "oneHotEncoder", "featureVectorizer", "glmRegressor"]
    assert [port["dtype"] for port in found["functions"][0]["inputs"]] == ["int64", "float64", "object"]
    assert found["weights"]["parameters"] > 5 * 8  # The regressor alone has five doubles.


@pytest.mark.parametrize("specification", [HOUSES, SENTIMENT])
def test_verify_makes_up_categories_and_dictionaries(specification, tmp_path):
    assert mil2onnx.verify(save(specification, tmp_path), "cpu", against="lowering").passed


def test_run_takes_rows_and_dictionaries(tmp_path):
    (tmp_path / "rows.csv").write_text("town,area,rooms\nEly,100.25,3\n007,,3\n")
    cli("run", save(HOUSES, tmp_path), "--inputs", tmp_path / "rows.csv", "-o", tmp_path / "prices.npy")
    assert np.load(tmp_path / "prices.npy").ravel().tolist() == [2231.5, 1132]
    (tmp_path / "words.json").write_text('{"bad": 1, "unheard of": 5}')
    assert "0.7500  no" in cli("run", save(SENTIMENT, tmp_path), "-i", f"words={tmp_path}/words.json").stdout


def test_a_network_between_classic_stages():
    layer = {"input": ["vector"], "output": ["hidden"], "activation": {"ReLU": {}}}
    outputs = {"label": INT64, "p": array(2)}
    classifier = {"weights": [{"value": [1, 1]}], "offset": [0], "int64ClassLabels": {"vector": [4, 7]}}
    stages = (
        vectorizer(2, a=(DOUBLE, 1), b=(INT64, 1)),
        model("neuralNetwork", {"vector": array(2)}, {"hidden": array()}, layers=[layer]),
        model("glmClassifier", {"hidden": array(2)}, outputs, **classifier),
    )
    results = predictor(pipeline({"a": DOUBLE, "b": INT64}, outputs, *stages))(a=np.log(3), b=-9)
    np.testing.assert_allclose(results["p"], [[0.25, 0.75]], rtol=1e-6)
    assert results["label"].tolist() == [7]


def test_a_compiled_stage_that_kept_its_specification(tmp_path):
    scaler = message(model("scaler", {"x": DOUBLE}, {"y": DOUBLE}, scaleValue=[3]))
    (folder := tmp_path / "m.mlmodelc").mkdir()
    (folder / "coremldata.bin").write_bytes(coremldata(604, scaler))
    assert predictor(folder)(x=2)["y"].tolist() == [6]
