"""The kernels for stored 4-bit and 8-bit weights give NumPy's numbers, and expand nothing."""

import numpy as np
import pytest

from mil2onnx.mil.program import Variable
from mil2onnx.mil.types import DType, TensorType
from tests.programs import Converted, snr
from tests.sketches import Sketch
from tests.storage_forms import FORMS, Writer

WORDS, WIDTH = 48, 96
INTEGER_FORMS = [name for name in FORMS if name.startswith(("affine", "blockwise")) and "float" not in name]


def tied_model(form, tokens, **options):
    """Looks tokens up in a table, and multiplies by the same table. Returns the table and the bias too."""
    writer = Writer()
    table, bias = FORMS[form](writer, (WORDS, WIDTH)), writer.floats((WORDS,))
    writer.op("gather", ("rows", "fp16", (1, tokens, WIDTH)), x="w", indices="ids", axis=0)
    writer.op("linear", ("y", "fp16", (1, tokens, WORDS)), x="rows", weight="w", bias=bias)
    writer.op("cast", ("out", "fp32", (1, tokens, WORDS)), x="y", dtype=np.array("fp32"))
    function = writer.function([Variable("ids", TensorType(DType.int32, (1, tokens)))], ["out"])
    return Converted([function], writer.weights, target="cpu", **options), table, bias.array


@pytest.mark.parametrize(("rounds", "floor"), [(False, 110), (True, 30)])
@pytest.mark.parametrize("form", INTEGER_FORMS)
def test_a_tied_table_is_held_once_and_never_expanded(form, rounds, floor):
    converted, table, bias = tied_model(form, 1, int8_activations=rounds)
    for token in (0, 17, -1):
        assert snr(converted.run(ids=np.int32([[token]]))[0][0, 0], table @ table[token] + bias) > floor
    (product,) = [node for node in converted.model.graph.node if node.op_type == "MatMulNBits"]
    assert product.input[5] and product.output == ["out"]
    gathered = {node.input[0] for node in converted.model.graph.node if node.op_type == "Gather"}
    assert gathered.issuperset(product.input[1:3])


@pytest.mark.parametrize(
    ("form", "tokens", "has_kernel"),
    [
        ("blockwise-int4-blocks", None, True),
        ("blockwise-int4-blocks", 40, False),
        ("blockwise-int8-blocks", None, False),
        ("blockwise-int4-float-offsets", 1, False),
    ],
)
def test_a_kernel_is_used_where_it_pays(form, tokens, has_kernel):
    converted, table, bias = tied_model(form, tokens)
    ids = np.arange(tokens or 40, dtype=np.int32)[None]
    assert snr(converted.run(ids=ids)[0], table[ids] @ table.T + bias) > 110
    assert converted.ops()["MatMulNBits"] == has_kernel


def test_a_token_outside_the_table_fails_the_run():
    with pytest.raises(Exception, match="is out of range"):
        tied_model("blockwise-int4-blocks", 1)[0].run(ids=np.int32([[WORDS]]))


@pytest.mark.parametrize("form", ["blockwise-int4-rows", "blockwise-uint8-offsets", "affine-int8"])
def test_a_matrix_that_is_stored_transposed(form):
    """Its blocks run the other way, unless it has one scale for each column."""
    writer = Writer()
    weight, x = FORMS[form](writer, (WIDTH, WORDS)), writer.floats((1, WIDTH)).array
    writer.op("matmul", ("y", "fp16", (1, WORDS)), x="x", y="w")
    function = writer.function([Variable("x", TensorType(DType.fp16, x.shape))], ["y"])
    assert snr(Converted([function], writer.weights, target="cpu").run(x=x)[0], x @ weight) > 60


def test_a_transposed_matrix_with_a_scale_for_each_column_has_a_kernel():
    writer = Writer()
    data, scale, x = (
        writer.integers("int4", (WIDTH, WORDS)),
        writer.floats((3, WORDS)),
        writer.floats((1, WIDTH)),
    )
    writer.op("constexpr_blockwise_shift_scale", ("w", "fp16", (WIDTH, WORDS)), data=data, scale=scale)
    writer.op("matmul", ("y", "fp16", (1, WORDS)), x="x", y="w")
    function = writer.function([Variable("x", TensorType(DType.fp16, (1, WIDTH)))], ["y"])
    converted = Converted([function], writer.weights, target="cpu")
    expected = x.array @ (data.array * scale.array.astype(float).repeat(32, 0))
    assert snr(converted.run(x=x.array)[0], expected) > 60
    assert converted.ops()["MatMulNBits"] == 1


@pytest.mark.parametrize(
    ("dtype", "width", "options", "parts"),
    [
        (DType.int4, 1536, {}, 2),
        (DType.uint4, 1120, {}, 2),
        (DType.int4, 2560, {}, 4),
        (DType.int8, 1024, {}, 3),
        (DType.int4, 960, {}, 1),
        (DType.int4, 1536, {"arch": "arm"}, 1),
    ],
)
def test_a_decoders_long_rows_are_multiplied_in_parts(dtype, width, options, parts):
    """1,120 is an odd number of blocks, whose zero points end in half a byte."""
    g = Sketch()
    state = g.feed([np.zeros((1, 2, 8))] * 3, DType.fp32, is_state=True)
    data, offset = (g._stored_integers((8, size), dtype) for size in (width, width // 32))
    weight = g.constexpr_blockwise_shift_scale(data=data, scale=g.weights(8, width // 32) / 99, offset=offset)
    x = g.given(*(g.weights(1, rows, width) for rows in (1, 2, 3)))
    y = g.linear(x, weight=weight, bias=g.weights(8))
    g.apply("write_state", input=state, data=g.apply("read_state", input=state) + 1.0)
    converted = g.converted(y, target="cpu", **{"arch": "x86"} | options)
    for run in range(3):
        got = converted.run(**{feed.variable.name: feed.arrays[run] for feed in g.feeds})[0]
        assert snr(got, y.arrays[run]) > 100
    assert converted.ops()["MatMulNBits"] == parts
