import pytest

from mil2onnx import Mil2OnnxError
from tests.specifications import (
    BY_INTEGER,
    BY_STRING,
    DOUBLE,
    INT64,
    INTEGERS,
    STRING,
    STRINGS,
    array,
    model,
    predictor,
)

NAN = float("nan")
LARGE = 2**60 + 1  # No double holds it.
COLOURS = {"stringCategories": {"vector": ["red", "grün", ""]}}
TO_NUMBERS = {"stringToInt64Map": {"map": {"a": 5, "b": LARGE}}}
TO_NAMES = {"int64ToStringMap": {"map": {5: "a", LARGE: "b"}}}


@pytest.mark.parametrize(
    ("kind", "given", "result", "params", "x", "expected"),
    [
        ("identity", STRING, STRING, {}, "a", ["a"]),
        ("scaler", array(2), array(2), {"shiftValue": [1, 2], "scaleValue": [0.1]}, [1, 2], [0.2, 0.4]),
        ("scaler", array(2, 1), array(2, 1), {"scaleValue": [2, 3]}, [[1], [2]], [[2], [6]]),
        ("scaler", INT64, INT64, {"shiftValue": [1], "scaleValue": [0.5]}, 5, [3]),
        ("normalizer", array(2), array(2), {"normType": "LMax"}, [2, -4], [1, -2]),
        ("normalizer", array(2), array(2), {"normType": "L1"}, [1, -3], [0.25, -0.75]),
        ("normalizer", array(2), array(2), {"normType": "L2"}, [3, -4], [0.6, -0.8]),
        ("normalizer", array(2), array(2), {"normType": "L2"}, [0, 0], [0, 0]),
        (
            "imputer",
            array(2),
            array(2),
            {"imputedDoubleArray": {"vector": [7, 8]}, "replaceDoubleValue": NAN},
            [1, NAN],
            [1, 8],
        ),
        (
            "imputer",
            array(2),
            array(2),
            {"imputedDoubleValue": 0.1, "replaceDoubleValue": 0},
            [0, 2],
            [0.1, 2],
        ),
        ("imputer", INT64, INT64, {"imputedInt64Value": LARGE, "replaceInt64Value": -1}, -1, [LARGE]),
        ("imputer", INT64, INT64, {"imputedInt64Value": 3}, LARGE, [LARGE]),
        ("imputer", STRING, STRING, {"imputedStringValue": "a", "replaceStringValue": ""}, "", ["a"]),
        ("imputer", STRING, STRING, {"imputedStringValue": "a", "replaceStringValue": ""}, "b", ["b"]),
        ("arrayFeatureExtractor", array(3), array(2), {"extractIndex": [2, 0]}, [4, 5, 6], [6, 4]),
        ("arrayFeatureExtractor", array(3), INT64, {"extractIndex": [1]}, [4, 5, 6], [5]),
        ("oneHotEncoder", STRING, array(3), COLOURS, "grün", [0, 1, 0]),
        ("oneHotEncoder", STRING, array(3), {**COLOURS, "handleUnknown": "IgnoreUnknown"}, "blue", [0, 0, 0]),
        (
            "oneHotEncoder",
            INT64,
            BY_INTEGER,
            {"int64Categories": {"vector": [LARGE - 1, LARGE]}, "outputSparse": True},
            LARGE,
            [0, 1],
        ),
        ("categoricalMapping", STRING, INT64, TO_NUMBERS, "b", [LARGE]),
        ("categoricalMapping", INT64, STRING, TO_NAMES, LARGE, ["b"]),
        (
            "categoricalMapping",
            STRINGS,
            INTEGERS,
            {**TO_NUMBERS, "int64Value": -1},
            ["a", "z", "a"],
            [5, -1, 5],
        ),
        ("categoricalMapping", INTEGERS, STRINGS, {**TO_NAMES, "strValue": "?"}, [6, 5], ["?", "a"]),
        ("categoricalMapping", INTEGERS, STRINGS, TO_NAMES, [], []),
        ("dictVectorizer", BY_STRING, array(2), {"stringToIndex": {"vector": ["b", "a"]}}, [3, 4], [3, 4]),
    ],
)
def test_each_transformer(kind, given, result, params, x, expected):
    assert predictor(model(kind, {"x": given}, {"y": result}, **params))(x=x)["y"].tolist() == expected


def test_a_feature_vectorizer_follows_its_own_order():
    inputs = {"a": DOUBLE, "b": array(2, dtype="INT32"), "c": BY_INTEGER, "d": INT64}
    columns = [{"inputColumn": name, "inputDimensions": size} for name, size in zip("dcab", (1, 3, 1, 2))]
    predict = predictor(model("featureVectorizer", inputs, {"y": array(7)}, inputList=columns))
    assert predict(a=0.1, b=[2, 3], c=[0, 4, 0], d=5)["y"].tolist() == [5, 0, 4, 0, 0.1, 2, 3]


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize(
    ("kind", "given", "result", "params", "x", "message"),
    [
        ("oneHotEncoder", STRING, array(3), COLOURS, "blue", "'x' is not a category"),
        ("categoricalMapping", INT64, STRING, TO_NAMES, 6, "'x' is not a category"),
        ("scaler", INT64, INT64, {"scaleValue": [0.5]}, 5, "not an integer"),
    ],
)
def test_a_run_fails_where_the_specification_has_an_error(kind, given, result, params, x, message, target):
    predict = predictor(model(kind, {"x": given}, {"y": result}, **params), target=target)
    with pytest.raises(Exception, match=message):
        predict(x=x)


@pytest.mark.parametrize(
    ("kind", "given", "result", "params", "message"),
    [
        ("scaler", array(3), array(3), {"shiftValue": [1, 2]}, "inputs and of shifts differ"),
        ("scaler", STRING, DOUBLE, {}, "takes numbers"),
        ("normalizer", array(3), array(2), {}, "sizes of its result"),
        ("arrayFeatureExtractor", array(3), DOUBLE, {"extractIndex": [3]}, "outside its input"),
        ("oneHotEncoder", INT64, array(3), COLOURS, "do not have the type"),
        ("dictVectorizer", BY_STRING, array(2), {"stringToIndex": {"vector": ["a", "a"]}}, "repeated"),
        ("imputer", BY_STRING, BY_STRING, {"imputedStringDictionary": {}}, "does not say what it does"),
        (
            "featureVectorizer",
            BY_INTEGER,
            array(1),
            {"inputList": [{"inputColumn": "x", "inputDimensions": 2**40}]},
            "over the limit",
        ),
    ],
)
def test_what_cannot_be_computed_is_refused(kind, given, result, params, message):
    with pytest.raises(Mil2OnnxError, match=message):
        predictor(model(kind, {"x": given}, {"y": result}, **params))
