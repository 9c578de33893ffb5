import json

import numpy as np
import pytest
from coremltools.proto import Model_pb2

from mil2onnx import Mil2OnnxError, Session
from tests.examples import coremldata
from tests.programs import Converted, main_function, write_program

PROGRAM = main_function(
    "tensor<fp32, [1]> a, tensor<fp32, [?]> z", "tensor<fp32, [?]> y = add(x = a, y = z);", "y"
)
METADATA = {
    "author": "An author",
    "license": "MIT",
    "inputSchema": [
        {"name": "z", "type": "MultiArray", "shape": "[2]", "shapeRange": "[[1, 3]]", "isOptional": "0"},
        {"name": "a", "type": "MultiArray", "shape": "[1]", "isOptional": "1"},
    ],
}


@pytest.fixture(params=["coremldata.bin", "metadata.json"])
def source(request, tmp_path):
    description, folder = Model_pb2.ModelDescription(), write_program(tmp_path, PROGRAM)
    description.metadata.author, description.metadata.license = "An author", "MIT"
    z, a = (description.input.add(name=name).type for name in "za")
    z.multiArrayType.shape.append(2)
    z.multiArrayType.shapeRange.sizeRanges.add(lowerBound=1, upperBound=3)
    a.isOptional, a.multiArrayType.floatDefaultValue = True, 7
    (folder / "coremldata.bin").write_bytes(coremldata(502, description))
    if request.param == "metadata.json":
        (folder / "metadata.json").write_text(json.dumps([METADATA]))
    return folder


def test_order_ranges_defaults_and_credit(source):
    session = Session(source, "cpu")
    assert [port.name for port in session.interface.inputs] == ["z", "a"]
    assert session.run({"z": [1, 2]})["y"].tolist() == [8, 9]
    assert session.run({"z": [1], "a": [1]})["y"].tolist() == [2]
    assert session.random_inputs()["z"].shape == (2,)
    with pytest.raises(Mil2OnnxError, match="axis 0 must be 1 to 3"):
        session.run({"z": [1, 2, 3, 4]})


def test_the_file_alone_has_the_defaults_and_the_credit(source):
    converted = Converted(source)
    assert converted.run(z=np.ones(1, np.float32))[0].tolist() == [8]
    metadata = {entry.key: entry.value for entry in converted.model.metadata_props}
    assert (metadata["author"], metadata["license"]) == ("An author", "MIT")


def test_a_null_in_the_metadata_is_no_text(tmp_path):
    folder = write_program(tmp_path, PROGRAM)
    (folder / "metadata.json").write_text(json.dumps([{"author": None, "defaultFunctionName": None}]))
    assert Converted(folder).report.models[0].interface.about == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "line 1, column 1: .*cut short"), ("[\n // note", "line 2, column 2: .*'// note'")],
)
def test_broken_json_says_where_and_what(text, message, tmp_path):
    folder = write_program(tmp_path, PROGRAM)
    (folder / "metadata.json").write_text(text)
    with pytest.raises(Mil2OnnxError, match=f"metadata.json is not valid JSON: {message}"):
        Converted(folder)
