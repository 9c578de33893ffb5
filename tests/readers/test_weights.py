import shutil
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mil2onnx
from mil2onnx import Mil2OnnxError, Mil2OnnxWarning
from mil2onnx.mil import bits
from mil2onnx.mil.program import Blob
from mil2onnx.mil.types import DType, TensorType
from mil2onnx.readers.weights import WeightFile
from tests.examples import COMPILED, case, copy_of, example
from tests.programs import Converted, main_function, snr, write_program

VALUES = np.arange(6, dtype=np.float16)
BLOB = Blob(TensorType(DType.fp16, (2, 3)), "w", 64)


def weight_file(sentinel=0xDEADBEEF, code=1, size=12, start=128, version=2):
    # Files from before iOS 18 have garbage in the reserved fields.
    record = struct.pack("<IIQQ", sentinel, code, size, start) + b"\xab" * 40
    return struct.pack("<II56x", 1, version) + record + VALUES.tobytes()


def test_a_blob_is_a_view_of_the_file():
    view = WeightFile(weight_file(), "w").view(BLOB)
    np.testing.assert_array_equal(view, VALUES.reshape(2, 3))
    assert not view.flags.owndata


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (weight_file(sentinel=1), "sentinel 0x00000001"),
        (weight_file(code=2), "holds 12 bytes of fp32"),
        (weight_file(code=99), "type code 99"),
        (weight_file(size=10), "holds 10 bytes"),
        (weight_file(start=2**63), "past the end"),
        (weight_file(start=0), "before its record ends"),
        (weight_file()[:-1], "truncated"),
        (weight_file()[:100], "truncated"),
        (weight_file(version=7), "not a Core ML weight file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(data, message):
    with pytest.raises(Mil2OnnxError, match=message):
        WeightFile(data, "w").view(BLOB)


@given(st.sampled_from([1, 2, 3, 4, 6, 8]), st.binary(min_size=1, max_size=20), st.booleans())
def test_unpacking_reads_one_little_endian_bit_stream(width, data, signed):
    stream, count = int.from_bytes(data, "little"), len(data) * 8 // width
    expected = [stream >> (i * width) & (1 << width) - 1 for i in range(count)]
    expected = [n - (1 << width) if signed and n >> width - 1 else n for n in expected]
    assert bits.unpack(np.frombuffer(data, np.uint8), width, count, signed).tolist() == expected


def test_a_blob_beyond_4_gib(tmp_path):
    offset = 5 << 30
    place = f'path = string("@model_path/weights/weight.bin"), offset = uint64({offset})'
    blob = f"tensor<fp16, [6]>(BLOBFILE({place}))"
    folder = write_program(
        tmp_path, main_function("tensor<fp16, [6]> x", f"tensor<fp16, [6]> y = add(x = x, y = {blob});", "y")
    )
    with (folder / "weights/weight.bin").open("r+b") as file:  # A sparse file.
        file.seek(offset)
        file.write(weight_file(start=offset + 64)[64:])
    np.testing.assert_array_equal(Converted(folder).run(x=VALUES)[0], 2 * VALUES)


def test_missing_weights_name_the_file_and_the_ways_out(tmp_path):
    source = copy_of("joint", tmp_path)
    shutil.rmtree(source / "weights")
    with pytest.raises(Mil2OnnxError, match=r"weight\.bin is missing.*`weights`.*`synthetic_weights`"):
        mil2onnx.convert(source, tmp_path / "out.onnx")
    inputs, expected = case("joint")
    for place in ("", "weights", "weights/weight.bin"):
        session = mil2onnx.Session(source, "cpu", weights=example("joint") / place)
        assert snr(session.run(inputs)["scores"], expected["scores"]) > 100


def test_weights_of_another_model_are_refused(tmp_path):
    with pytest.raises(Mil2OnnxError, match="another model"):
        mil2onnx.convert(example("joint"), tmp_path / "out.onnx", weights=example("tagger"))


@pytest.mark.parametrize("name", COMPILED)
def test_synthetic_weights_are_seeded_marked_and_well_scaled(name, tmp_path):
    shutil.copy(example(name) / "model.mil", tmp_path)
    first, second = (
        mil2onnx.convert(tmp_path / "model.mil", tmp_path / f"{n}.onnx", synthetic_weights=True) for n in "ab"
    )
    assert first.path.read_bytes() == second.path.read_bytes()
    session = mil2onnx.Session(first.path, "cpu")
    for _ in range(2):
        with pytest.warns(Mil2OnnxWarning, match="synthetic"):
            output = next(iter(session.run(case(name)[0]).values()))
    assert 0.01 < output.std() < 10
