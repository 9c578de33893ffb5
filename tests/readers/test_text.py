import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from mil2onnx import Mil2OnnxError
from mil2onnx.mil.program import Blob, Block, Function, Literal, Operation, Program, Variable
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import DType, ListType, StateType, TensorType
from mil2onnx.readers.text import parse_program
from models.printer import print_program
from tests.programs import main_function


def statements(body):
    return parse_program(main_function("", body, ""), "m.mil").functions["main"].body.operations


def value(text):
    return statements(f"fp32 v = const()[val = {text}];")[0].arguments["val"][0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("fp16(0x1p-24)", np.float16(2.0**-24)),
        ("fp16(-0x1.ffcp+15)", np.float16(-65504)),
        ("fp32(0x1.fffffep+127)", np.finfo(np.float32).max),
        ("fp32(0x1p-149)", np.float32(2.0**-149)),
        ("tensor<fp32, []>(-0x0p+0)", np.float32(-0.0)),
        ("fp16(0.001302)", np.float16(0.001302)),
        ("fp32(1e-05)", np.float32(1e-5)),
        ("tensor<fp16,[3]>([inf,-inf,nan])", np.array([np.inf, -np.inf, np.nan], np.float16)),
        ("uint16(65535)", np.uint16(65535)),
        ("tensor<int4, [2]>([-8, 7])", np.array([-8, 7], np.int8)),
        ("tensor<bool, [2, 1]>([[true], [false]])", np.array([[True], [False]])),
        ("tensor<int32, [0]>([])", np.zeros(0, np.int32)),
    ],
)
def test_literals_are_exact(text, expected):
    data = value(text).data
    assert (data.dtype, data.shape, data.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def test_strings_and_lists():
    assert value(r'string("a \"b\" \\ \u00e9 // c")').data.item() == 'a "b" \\ é // c'
    assert value('list<string, 2>(["cat", "dog"])').data.tolist() == ["cat", "dog"]


def test_both_spellings_of_a_blob():
    old = 'BLOBFILE(path = tensor<string, []>("w.bin"), offset = tensor<uint64, []>(5000000000))'
    new = 'BLOBFILE(offset=uint64(5000000000),path=string("w.bin"))'
    expected = Blob(TensorType(DType.uint6, (4, 2)), "w.bin", 5_000_000_000)
    assert value(f"tensor<uint6, [4, 2]>({old})") == value(f"tensor<uint6, [4, 2]>({new})") == expected


def test_statement_forms():
    write, top, loop, palette, buffer = statements("""
        write_state(data = v, input = input)[name = string("w")];  // a comment
        tensor<fp16, [1]> v, tensor<uint16, [?]> offset = topk(x = mask, k = int32(1));
        int32 a = while_loop(loop_vars = (i))[name = string("l")]
            (int32 i1) { bool go = less(x = i1, y = n); } -> (go)
            (int32 i2) { } -> (i2);
        fp16 w = constexpr_cast()[name = string("c"), output_dtype = string("fp32"), source_val = fp16(1)];
        tensor_buffer<fp16, shape=[1, 2], strides=[2, 1], interleave_factors=[1, 1]> t = op<ios17>(x = w);
    """)
    assert (write.outputs, write.name, write.arguments["input"]) == ([], "w", ("input",))
    assert [v.type for v in top.outputs] == [TensorType(DType.fp16, (1,)), TensorType(DType.uint16, (None,))]
    assert [(len(block.operations), block.outputs) for block in loop.blocks] == [(1, ["go"]), (0, ["i2"])]
    assert (palette.name, sorted(palette.arguments)) == ("c", ["output_dtype", "source_val"])
    assert (buffer.opset, buffer.outputs[0].type.shape, buffer.place) == (17, (1, 2), "m.mil:11")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("fp32 y = relu(x = x)\nfp32 z", r"m.mil:5:1: expected ';', at 'fp32 z'"),
        ("tensor<fp31, [1]> y = f();", r"m.mil:4:1: unsupported element type 'fp31'"),
        ("fp32 y = f(x = fp32(0x1.g));", r"m.mil:4:21: '0x1.g' is not a value of type fp32"),
        ("fp32 y = f(x = fp32(1_0));", "not a value of type fp32"),
        ("fp32 y = f(x = int8(128));", "outside int8's range"),
        ("fp32 y = f(x = int32(1.5));", "not a value of type int32"),
        ("fp32 y = f(x = tensor<int32, [3]>([1, 2]));", r"shape \[2\] does not fit"),
        ("fp32 y = f(x = tensor<int32, [2, 3]>([[1, 2], [3, 4], [5, 6]]));", "does not fit"),
        ("fp32 y = f(x = tensor<int32, [2, 2]>([[1], [2, 3, 4]]));", "rows of different lengths"),
        ("fp32 y = f(x = a, x = b);", "'x' is given twice"),
        ("fp32 y = f<ios12>(x = a);", "unknown opset 'ios12'"),
        ('fp32 y = f(x = fp32(BLOBFILE(path = string("w"))));', "BLOBFILE takes a path and an offset"),
        (f"tensor<fp32, [{'1, ' * 16}1]> y = f();", "rank 17 is over the limit"),
        ("fp32 y = f(x = tensor<int32, [1]>(" + "[" * 5000, "nested deeper than the limit"),
        ("list<" * 5000, "nested deeper than the limit"),
        ("fp32 y = cond(pred = p) () {" * 5000, "nested deeper than the limit"),
    ],
    ids=lambda text: text[:30],
)
def test_errors_say_where_and_what(body, message):
    with pytest.raises(Mil2OnnxError, match=message):
        statements(body)


def test_every_truncation_is_an_error():
    text = main_function(
        "tensor<fp32, [2]> x", 'tensor<fp32, [2]> y = mul(x = x, y = fp32(2))[name = string("y")];', "y"
    )
    for end in range(len(text.rstrip())):
        with pytest.raises(Mil2OnnxError, match=r"m.mil:\d+:\d+"):
            parse_program(text[:end], "m.mil")


NAMES = st.from_regex(r"[a-z_][a-z0-9_]{0,6}", fullmatch=True).filter(lambda name: name != "name")
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
TENSOR_TYPES = st.builds(
    TensorType, st.sampled_from(DType), st.lists(st.none() | st.integers(0, 9), max_size=4).map(tuple)
)
VARIABLES = st.builds(
    Variable, NAMES, TENSOR_TYPES | st.builds(StateType, TENSOR_TYPES) | st.builds(ListType, TENSOR_TYPES)
)


@st.composite
def literals(draw):
    dtype, shape = draw(st.sampled_from(DType)), draw(SHAPES)
    if dtype is DType.string:
        return Literal(TensorType(dtype), np.array(draw(st.text(max_size=8)), object))
    elements = st.integers(*dtype.bounds()) if dtype.numpy.kind in "iu" else None
    return Literal(TensorType(dtype, shape), draw(arrays.arrays(dtype.numpy, shape, elements=elements)))


def blocks(depth):
    blobs = st.builds(
        Blob,
        st.builds(TensorType, st.sampled_from(DType), SHAPES),
        st.text(max_size=5),
        st.integers(0, 2**63),
    )
    arguments = st.dictionaries(
        NAMES, st.lists(NAMES | literals() | blobs, max_size=2).map(tuple), max_size=3
    )
    nested = st.lists(blocks(depth - 1), max_size=2) if depth else st.just([])
    operation = st.builds(
        Operation, NAMES, arguments, st.lists(VARIABLES, max_size=2), nested, name=st.text(max_size=5)
    )
    return st.builds(
        Block, st.lists(VARIABLES, max_size=2), st.lists(operation, max_size=3), st.lists(NAMES, max_size=2)
    )


def plain(block):
    def operand(x):
        return (x.type, repr(x.data.tolist())) if isinstance(x, Literal) else x

    operations = [
        (
            op.kind,
            op.name,
            op.outputs,
            {k: list(map(operand, v)) for k, v in op.arguments.items()},
            list(map(plain, op.blocks)),
        )
        for op in block.operations
    ]
    return block.inputs, operations, block.outputs


@given(blocks(1), st.sampled_from([15, 16, 17, 18, 26]))
def test_printing_and_parsing_is_a_round_trip(body, opset):
    shapes = {
        "a": FlexibleShape((1, 2), ((0, 4), (2, None))),
        "b": FlexibleShape((3,), enumerated=((3,), (5,))),
    }
    parsed = parse_program(
        print_program(Program({"f": Function("f", opset, body, shapes)})), "m.mil"
    ).functions["f"]
    assert (plain(parsed.body), parsed.opset, parsed.flexible_shapes) == (plain(body), opset, shapes)
