"""Every way that Core ML stores a weight, ahead of every kind of op that reads one, with NumPy's result.

The tests and `scripts.check_downstream` share these programs.
"""

from functools import partial

import numpy as np

from mil2onnx.mil import bits
from mil2onnx.mil.program import Block, Function, Literal, Operation, Variable
from mil2onnx.mil.types import DType, TensorType
from models.printer import WeightWriter
from tests.programs import Weight, as_array, type_of

WIDTHS = (1, 2, 3, 4, 6, 8)
OUTPUTS, INPUTS = 48, 64


def repeated(values, shape):
    for axis, size in enumerate(shape):
        values = np.repeat(values, size // values.shape[axis], axis)
    return values


def looked_up(indices, lut, vector_axis=None):
    vectors = np.take_along_axis(repeated(lut, indices.shape), indices[..., None, None].astype(int), -2)[
        ..., 0, :
    ]
    axis = (vector_axis or 0) % indices.ndim
    parts = np.split(vectors, indices.shape[axis], axis)
    return np.concatenate([part[..., i] for part in parts for i in range(lut.shape[-1])], axis)


class Writer:
    """Collects the ops and the random weights of one program."""

    def __init__(self):
        self.operations, self.weights, self.rng = [], WeightWriter(), np.random.default_rng(0)

    def op(self, kind, *results, **arguments):
        """A result is a name, a type and a shape. An argument is a name, a `Weight` or a value."""
        operands = {name: (self._operand(value),) for name, value in arguments.items() if value is not None}
        outputs = [Variable(name, TensorType(DType[dtype], shape)) for name, dtype, shape in results]
        self.operations.append(Operation(kind, operands, outputs))

    def _operand(self, value):
        if isinstance(value, str):
            return value
        if isinstance(value, Weight):
            return self.weights.add(value.array, DType[value.dtype])
        return Literal(type_of(as_array(value)), as_array(value))

    def function(self, inputs, outputs, opset=18):
        return Function("main", opset, Block(inputs, self.operations, outputs))

    def floats(self, shape):
        return Weight(self.rng.standard_normal(shape).astype(np.float16), "fp16")

    def integers(self, dtype, shape):
        low, high = DType[dtype].bounds()
        return Weight(self.rng.integers(low, high + 1, shape, DType[dtype].numpy), dtype)


def _counts(shape, *leading):
    """How many blocks each axis has: `leading` for the first axes, and one for the others."""
    return (*leading, *[1] * (len(shape) - len(leading)))


def _kept(stored, mask):
    return Weight(stored.array[mask.array == 1], stored.dtype)


def _stream(stored):
    return Weight(bits.pack(stored.array, DType[stored.dtype].bits), "uint8")


def _dequantized(data, scale, offset):
    shape = data.array.shape
    shifted = data.array.astype(float) - (repeated(offset.array, shape) if offset else 0)
    return shifted * repeated(scale.array, shape)


# Each form adds the ops that make the weight `w`, and returns its values.


def dense(writer, shape):
    stored = writer.floats(shape)
    writer.op("identity", ("w", "fp16", shape), x=stored)
    return stored.array


def affine(dtype, writer, shape):
    data, scale, zero = (
        writer.integers(dtype, shape),
        writer.floats(shape[:1]),
        writer.integers(dtype, shape[:1]),
    )
    writer.op(
        "constexpr_affine_dequantize", ("w", "fp16", shape),
        quantized_data=data, scale=scale, zero_point=zero, axis=0,
    )  # fmt: skip
    return ((data.array.T.astype(float) - zero.array) * scale.array).T


def blockwise(dtype, offset_type, blocks, writer, shape, name="w"):
    counts = _counts(shape, shape[0], blocks)
    data, scale, offset = writer.integers(dtype, shape), writer.floats(counts), None
    if offset_type:
        offset = writer.floats(counts) if offset_type == "fp16" else writer.integers(offset_type, counts)
    writer.op("constexpr_blockwise_shift_scale", (name, "fp16", shape), data=data, scale=scale, offset=offset)
    return _dequantized(data, scale, offset)


def palette(width, groups, vector, writer, shape):
    indices = writer.integers(f"uint{width}", (shape[0] // vector, *shape[1:]))
    lut, axis = writer.floats((*_counts(shape, *groups), 2**width, vector)), 0 if vector > 1 else None
    writer.op("constexpr_lut_to_dense", ("w", "fp16", shape), indices=indices, lut=lut, vector_axis=axis)
    return looked_up(indices.array, lut.array, axis)


def palette_ios16(width, writer, shape):
    indices, lut = writer.integers(f"uint{width}", shape), writer.floats((2**width,))
    writer.op(
        "constexpr_lut_to_dense",
        ("w", "fp16", shape),
        indices=_stream(indices),
        lut=lut,
        shape=np.uint32(shape),
    )
    return lut.array[indices.array]


def sparse(writer, shape):
    mask, values = writer.integers("uint1", shape), writer.floats(shape)
    writer.op("constexpr_sparse_to_dense", ("w", "fp16", shape), nonzero_data=_kept(values, mask), mask=mask)
    return values.array * mask.array


def sparse_ios16(writer, shape):
    mask, values = writer.integers("uint1", shape), writer.floats(shape)
    writer.op(
        "constexpr_sparse_to_dense", ("w", "fp16", shape),
        nonzero_data=_kept(values, mask), mask=_stream(mask), shape=np.uint32(shape),
    )  # fmt: skip
    return values.array * mask.array


def quantised_palette(writer, shape):
    indices = writer.integers("uint4", shape)
    lut = blockwise("int8", None, 1, writer, (*_counts(shape, 6), 16, 1), "lut")
    writer.op("constexpr_lut_to_dense", ("w", "fp16", shape), indices=indices, lut="lut")
    return looked_up(indices.array, lut)


def _through_sparse(writer, kind, marks, **arguments):
    """Adds an op whose result is sparse, and the op that makes that dense."""
    shape = marks.array.shape
    writer.op(kind, ("mask", "uint1", shape), ("values", "fp16", (int(marks.array.sum()),)), **arguments)
    writer.op("constexpr_sparse_to_dense", ("w", "fp16", shape), nonzero_data="values", mask="mask")


def sparse_palette(width, writer, shape):
    mask, indices = writer.integers("uint1", shape), writer.integers(f"uint{width}", shape)
    lut = writer.floats((*_counts(shape, 6), 2**width, 1))
    _through_sparse(
        writer, "constexpr_lut_to_sparse", mask,
        indices_mask=mask, indices_nonzero_data=_kept(indices, mask), lut=lut,
    )  # fmt: skip
    return looked_up(indices.array, lut.array) * mask.array


def sparse_blockwise(dtype, writer, shape):
    counts = _counts(shape, shape[0], 2)
    mask, data = writer.integers("uint1", shape), writer.integers(dtype, shape)
    scale, offset = writer.floats(counts), writer.integers(dtype, counts)
    _through_sparse(
        writer, "constexpr_sparse_blockwise_shift_scale", mask,
        data_mask=mask, nonzero_data=_kept(data, mask), scale=scale, offset=offset,
    )  # fmt: skip
    return _dequantized(data, scale, offset) * mask.array


# A name starts with the form's family.
FORMS = {
    "fp16": dense,
    **{f"affine-{dtype}": partial(affine, dtype) for dtype in ("int8", "uint8")},
    **{
        f"blockwise-{dtype}-{name}": partial(blockwise, dtype, offset_type, blocks)
        for dtype in ("int4", "uint4", "int8", "uint8")
        for name, offset_type, blocks in (
            ("rows", None, 1),
            ("blocks", None, 2),
            ("offsets", dtype, 2),
            ("float-offsets", "fp16", 2),
        )
    },
    **{f"palette-{width}": partial(palette, width, (), 1) for width in WIDTHS},
    **{f"palette-{width}-rows": partial(palette, width, (6,), 1) for width in WIDTHS},
    "palette-4-blocks": partial(palette, 4, (6, 2), 1),
    "palette-4-vectors": partial(palette, 4, (), 2),
    "palette-6-blocks-of-vectors": partial(palette, 6, (6, 2), 4),
    "palette-4-ios16": partial(palette_ios16, 4),
    "palette-6-ios16": partial(palette_ios16, 6),
    "sparse": sparse,
    "sparse-ios16": sparse_ios16,
    "joint-quantised-palette": quantised_palette,
    **{f"joint-sparse-palette-{width}": partial(sparse_palette, width) for width in (3, 4, 8)},
    **{f"joint-sparse-{dtype}": partial(sparse_blockwise, dtype) for dtype in ("int4", "uint4", "int8")},
}


# Each reader adds the ops that make `y` from the input `x` and a weight, and returns `x` and `y`.


def linear(batch, writer, form):
    x, weight = writer.floats((*batch, INPUTS)).array, form(writer, (OUTPUTS, INPUTS))
    writer.op("linear", ("y", "fp16", (*batch, OUTPUTS)), x="x", weight="w")
    return x, x.astype(float) @ weight.T


def convolution(writer, form):
    x, weight = writer.floats((1, INPUTS, 5, 5)).array, form(writer, (OUTPUTS, INPUTS, 3, 3))
    writer.op("conv", ("y", "fp16", (1, OUTPUTS, 3, 3)), x="x", weight="w")
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (2, 3))
    return x, np.einsum("nchwij,ocij->nohw", windows, weight)


def embedding(writer, form):
    x, weight = writer.rng.permutation(OUTPUTS).astype(np.int32)[None], form(writer, (OUTPUTS, INPUTS))
    writer.op("gather", ("y", "fp16", (1, OUTPUTS, INPUTS)), x="w", indices="x", axis=0)
    return x, weight[x]


READERS = {
    "MatMul": partial(linear, (1, 3)),
    "Gemm": partial(linear, (3,)),
    "Conv": convolution,
    "Gather": embedding,
}


def stored_weight_program(form, reader):
    """The function, its weights, its input `x` and its result `out`. Both are fp32 if they are floats."""
    writer = Writer()
    x, y = READERS[reader](writer, FORMS[form])
    writer.op("cast", ("out", "fp32", y.shape), x="y", dtype=np.array("fp32"))
    given = Variable("x", type_of(x))
    if x.dtype == np.float16:
        x, given = x.astype(np.float32), Variable("given", TensorType(DType.fp32, x.shape))
        writer.op("cast", ("x", "fp16", x.shape), x="given", dtype=np.array("fp16"))
        writer.operations.insert(0, writer.operations.pop())
    function = writer.function([given], ["out"], 16 if form.endswith("ios16") else 18)
    return function, writer.weights, {given.name: x}, y.astype(np.float32)
