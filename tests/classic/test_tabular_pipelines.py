import json

import numpy as np
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError
from tests.examples import cli
from tests.specifications import (
    BY_INTEGER,
    BY_STRING,
    DOUBLE,
    INT64,
    STRING,
    array,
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


def test_inspect_names_the_stages(tmp_path):
    found = json.loads(cli("inspect", save(HOUSES, tmp_path), "--json").stdout)
    assert found["stages"] == ["imputer", "oneHotEncoder", "featureVectorizer", "glmRegressor"]
    assert [port["dtype"] for port in found["functions"][0]["inputs"]] == ["int64", "float64", "object"]
