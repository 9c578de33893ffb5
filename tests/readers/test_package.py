import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from mil2onnx import Mil2OnnxError
from mil2onnx.mil.types import DType
from mil2onnx.options import Options
from mil2onnx.readers import program_proto, schema
from mil2onnx.readers.text import parse_program
from mil2onnx.sources.opening import open_model
from models.printer import print_program
from scripts import apple_schema
from tests.examples import copy_of, example, needs_native_coremltools
from tests.programs import Converted

pytestmark = pytest.mark.filterwarnings("ignore")
SPECIFICATION = "Data/com.apple.CoreML/model.mlmodel"


def test_our_schema_is_the_one_that_coremltools_has():
    stored = (apple_schema.FOLDER / "schema.binpb").read_bytes()
    assert FileDescriptorSet.FromString(stored) == apple_schema.descriptor_set()
    assert schema.message_class("Model") is not ct.proto.Model_pb2.Model
    for code, dtype in program_proto.DTYPE_CODES.items():
        assert DType[ct.proto.MIL_pb2.DataType.Name(code).lower().replace("float", "fp")] is dtype


def test_a_package_and_its_text_give_one_program():
    with open_model(example("llm"), Options()) as opened:
        text = print_program(opened.model.stages[0].program)
    assert "constexpr_blockwise_shift_scale" in text
    assert print_program(parse_program(text, "m.mil")) == text


@needs_native_coremltools
def test_a_bare_mlmodel_with_inline_values_of_each_type(tmp_path):
    def function(x):
        values = [np.array([1, 2], dtype) for dtype in (np.float16, np.int32, np.int8, np.uint16, np.bool_)]
        for value in values:
            x = mb.add(x=x, y=mb.cast(x=value, dtype="fp32"))
        return x

    program = mb.program(input_specs=[mb.TensorSpec((2,))], opset_version=ct.target.iOS17)(function)
    model = ct.convert(
        program,
        pass_pipeline=ct.PassPipeline.EMPTY,
        minimum_deployment_target=ct.target.iOS17,
        skip_model_load=True,
    )
    (tmp_path / "bare.mlmodel").write_bytes(model.get_spec().SerializeToString())
    assert Converted(tmp_path / "bare.mlmodel").run(x=np.zeros(2, np.float32))[0].tolist() == [5, 9]


def test_the_manifest_says_where_the_specification_is(tmp_path):
    package = copy_of("llm", tmp_path)
    (package / SPECIFICATION).rename(package / SPECIFICATION.replace("model.mlmodel", "other.bin"))
    manifest = package / "Manifest.json"
    manifest.write_text(manifest.read_text().replace("model.mlmodel", "other.bin"))
    assert Converted(package).model == Converted(example("llm")).model


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("Manifest.json", lambda data: data[:40], "not valid JSON"),
        ("Manifest.json", lambda data: b"[" * 100_000, "not valid JSON"),
        ("Manifest.json", lambda data: b'{"itemInfoEntries": 1}', "does not name the root model"),
        ("Manifest.json", lambda data: data.replace(b"com.apple.CoreML/", b"../../"), "leads outside"),
        (SPECIFICATION, lambda data: data[:5000], "damaged, truncated"),
        (SPECIFICATION, lambda data: b"", "holds no model"),
        (SPECIFICATION, lambda data: data.replace(b"CoreML8", b"CoreML0"), "unknown opset 'CoreML0'"),
        (SPECIFICATION, lambda data: data.replace(b"/weights/", b"/../../a/"), "leads outside"),
    ],
)
def test_broken_packages(file, damage, message, tmp_path):
    path = copy_of("llm", tmp_path) / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Mil2OnnxError, match=message):
        Converted(tmp_path / "llm.mlpackage")
