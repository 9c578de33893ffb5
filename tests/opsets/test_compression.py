import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mil2onnx import Mil2OnnxError
from mil2onnx.mil.program import Block, Function, Operation, Variable
from mil2onnx.mil.types import DType, TensorType
from models.printer import WeightWriter
from tests.programs import Converted, Input, Weight, assert_close, normal, run_and_compare, single_op
from tests.storage_forms import looked_up, repeated

BITS = [1, 2, 3, 4, 6, 8]
RNG = np.random.default_rng(0)


def check(op, expected, **arguments):
    """As the runtime expands it, and as --expand-weights does."""
    for options in ({}, {"expand_weights": True}):
        run_and_compare(op, expected, flexible=False, nodes=0, options=options, **arguments)


def stream(values, bits):
    number = sum(int(value) << i * bits for i, value in enumerate(values.ravel()))
    return np.frombuffer(number.to_bytes((values.size * bits + 7) // 8, "little"), np.uint8)


@given(st.sampled_from(BITS), st.integers(1, 40), st.integers(1, 23))
def test_ios16_palettes_of_any_width_and_length(bits, rows, columns):
    indices, lut = np.random.default_rng(rows).integers(0, 2**bits, (rows, columns)), normal(2**bits)
    shape = np.array([rows, columns], np.uint32)
    check(
        "constexpr_lut_to_dense",
        lut[indices],
        opset="ios16",
        indices=Weight(stream(indices, bits)),
        lut=Weight(lut),
        shape=shape,
    )


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(
    ("groups", "width", "axis"),
    [((1, 1), 1, None), ((3, 1), 1, None), ((2, 5), 1, None), ((1, 1), 2, 0), ((3, 5), 3, -1)],
)
def test_ios18_palettes(bits, groups, width, axis):
    indices, lut = (
        RNG.integers(0, 2**bits, (18, 15), np.uint8),
        normal(*groups, 2**bits, width, dtype=np.float16),
    )
    expected = looked_up(indices, lut, axis)
    check(
        "constexpr_lut_to_dense",
        expected,
        indices=Weight(indices, f"uint{bits}"),
        lut=Weight(lut),
        vector_axis=axis,
    )


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8", "uint8"])
@pytest.mark.parametrize("blocks", [(1, 1), (9, 1), (3, 5), (9, 25)])
@pytest.mark.parametrize("offset_type", [None, "same", "fp32"])
def test_blockwise_scales(dtype, blocks, offset_type):
    low, high = DType[dtype].bounds()
    data, offset = (RNG.integers(low, high + 1, shape, DType[dtype].numpy) for shape in ((9, 25), blocks))
    scale = normal(*blocks)
    stored = {None: None, "same": Weight(offset, dtype), "fp32": Weight(offset.astype(np.float32))}[
        offset_type
    ]
    expected = (data - repeated(offset.astype(np.float32), data.shape) * bool(stored)) * repeated(
        scale, data.shape
    )
    check(
        "constexpr_blockwise_shift_scale",
        expected,
        data=Weight(data, dtype),
        scale=Weight(scale),
        offset=stored,
    )


@pytest.mark.parametrize("axis", [0, -1])
def test_affine_dequantize_does_not_wrap(axis):
    data, scale = RNG.integers(-128, 128, (20, 20), np.int8), normal(20)
    expected = (data.astype(np.float32) - 100) * (scale if axis else scale[:, None])
    check(
        "constexpr_affine_dequantize",
        expected,
        quantized_data=Weight(data),
        zero_point=np.int8(100),
        scale=scale,
        axis=axis,
    )


def test_sparse_weights():
    mask = RNG.random((13, 21)) < 0.4
    dense = normal(13, 21) * mask
    values = Weight(dense[mask])
    check(
        "constexpr_sparse_to_dense",
        dense,
        opset="ios16",
        nonzero_data=values,
        mask=Weight(stream(mask, 1)),
        shape=np.uint32([13, 21]),
    )
    check(
        "constexpr_sparse_to_dense", dense, nonzero_data=values, mask=Weight(mask.astype(np.uint8), "uint1")
    )
    with pytest.raises(Mil2OnnxError, match="the mask marks"):
        check(
            "constexpr_sparse_to_dense",
            dense,
            nonzero_data=Weight(dense[mask][1:]),
            mask=Weight(mask.astype(np.uint8), "uint1"),
        )


def test_a_chain_of_quantised_palette_and_sparse_indices():
    mask, indices = RNG.random((12, 20)) < 0.5, RNG.integers(0, 8, (12, 20), np.uint8)
    table, scale = RNG.integers(-128, 128, (2, 1, 8, 1), np.int8), normal(2, 1, 1, 1)
    weights = WeightWriter()

    def op(kind, outputs, **arguments):
        operands = {k: (v if isinstance(v, str) else weights.add(*v),) for k, v in arguments.items()}
        return Operation(
            kind, operands, [Variable(name, TensorType(*kind)) for name, kind in outputs.items()]
        )

    operations = [
        op(
            "constexpr_blockwise_shift_scale",
            {"lut": (DType.fp32, table.shape)},
            data=(table, DType.int8),
            scale=(scale, DType.fp32),
        ),
        op(
            "constexpr_lut_to_sparse",
            {"mask": (DType.uint1, mask.shape), "values": (DType.fp32, (int(mask.sum()),))},
            indices_mask=(mask, DType.uint1),
            indices_nonzero_data=(indices[mask], DType.uint3),
            lut="lut",
        ),
        op(
            "constexpr_sparse_to_dense",
            {"dense": (DType.fp32, mask.shape)},
            nonzero_data="values",
            mask="mask",
        ),
    ]
    dense, values = Converted(
        [Function("main", 18, Block([], operations, ["dense", "values"]))], weights
    ).run()
    assert_close(dense, looked_up(indices, table * scale) * mask)
    assert_close(values, looked_up(indices, table * scale)[mask])


@pytest.mark.parametrize("precision", ["fp32", "source"])
def test_weights_stay_compressed_and_cost_nothing_once_loaded(precision, tmp_path):
    indices, lut = RNG.integers(0, 64, (256, 256), np.uint8), normal(4, 1, 64, 1, dtype=np.float16)
    dense = looked_up(indices, lut)
    function, weights, _ = single_op(
        "constexpr_lut_to_dense", [dense], {"indices": Weight(indices, "uint6"), "lut": Weight(lut)}
    )
    function.body.inputs.append(Variable("x", TensorType(DType.fp16, (256, 256))))
    function.body.operations.append(
        Operation("maximum", {"x": ("x",), "y": ("out0",)}, [Variable("y", function.body.inputs[0].type)])
    )
    function.body.outputs = ["y"]
    converted = Converted([function], weights, precision=precision)
    assert converted.report.size < 1.1 * len(weights.to_bytes())
    assert Converted([function], weights, precision=precision, expand_weights=True).report.size > dense.nbytes
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 3
    ort.InferenceSession(converted.model.SerializeToString(), options, ["CPUExecutionProvider"])
    assert {node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node} <= {"Cast", "Max"}


def test_quantize_rounds_to_even_and_saturates():
    x, scale = np.array([[0.5, 1.5, -300], [5, 7, 900]], np.float32), np.array([1, 2], np.float32)
    expected = np.array([[10, 12, 0], [22, 24, 255]], np.uint8)
    zero = np.array([10, 20], np.uint8)
    run_and_compare(
        "quantize", expected, input=Input(x), scale=scale, zero_point=zero, axis=0, output_dtype="uint8"
    )
    restored = np.array([[0, 2, -10], [4, 8, 470]], np.float32)
    run_and_compare("dequantize", restored, input=Input(expected), scale=scale, zero_point=zero, axis=0)
