"""Writes Core ML `Model` messages for tests, and runs their conversions by name."""

import base64
import tempfile
from pathlib import Path

import numpy as np
from coremltools.proto import Model_pb2
from google.protobuf.json_format import ParseDict

from tests.programs import Converted

DOUBLE, INT64, STRING = {"doubleType": {}}, {"int64Type": {}}, {"stringType": {}}
BY_STRING = {"dictionaryType": {"stringKeyType": {}}}
BY_INTEGER = {"dictionaryType": {"int64KeyType": {}}}
STRINGS, INTEGERS = {"sequenceType": STRING}, {"sequenceType": INT64}


def array(*shape, dtype="DOUBLE"):
    return {"multiArrayType": {"shape": shape, "dataType": dtype}}


def optional(feature):
    return {**feature, "isOptional": True}


def _plain(value):
    """As protobuf's JSON has it."""
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not np.isfinite(value):
        return {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}[str(value)]
    return value


def model(kind, inputs, outputs, **params):
    """A model as a dict. `inputs` and `outputs` give each feature's type by its name."""
    description = {
        side: [{"name": name, "type": each} for name, each in features.items()]
        for side, features in (("input", inputs), ("output", outputs))
    }
    return {"specificationVersion": 4, "description": description, kind: params}


def pipeline(inputs, outputs, *stages):
    return model("pipeline", inputs, outputs, models=stages)


def message(specification):
    return ParseDict(_plain(specification), Model_pb2.Model())


def save(specification, folder):
    path = Path(folder, "model.mlmodel")
    path.write_bytes(message(specification).SerializeToString())
    return path


def predictor(source, **options):
    """A function from inputs to outputs by name, in plain ONNX Runtime. `source` is a model or a path."""
    with tempfile.TemporaryDirectory() as folder:
        converted = Converted(source if isinstance(source, Path) else save(source, folder), **options)
    types = {x.name: x.type[7:-1] for x in converted.session.get_inputs()}
    dtypes = {"string": object, "float": np.float32}

    def predict(**inputs):
        feeds = {k: np.atleast_1d(np.array(v, dtypes.get(types[k], types[k]))) for k, v in inputs.items()}
        return dict(zip((y.name for y in converted.session.get_outputs()), converted.run(**feeds)))

    predict.converted = converted
    return predict
