"""Type recovery for text without its `<...>`, against the parse of the same text with them."""

import random
import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pytest

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.program import Blob, Literal, Program
from mil2onnx.readers.stripped import recover_program
from mil2onnx.readers.text import parse_program
from mil2onnx.readers.weights import Record


class Text:
    """Writes clean MIL. Types are given as in "fp16 1 ? 8"."""

    def __init__(self, opset: int, ranges: dict[str, list[list[int]]] | None = None, **inputs: str) -> None:
        self.opset, self.ranges, self.inputs = opset, ranges, inputs
        self.lines: list[str] = []
        self.offset, self.last = 64, ""

    def type(self, spec: str) -> str:
        dtype, *dims = spec.split()
        return f"tensor<{dtype}, [{', '.join(dims)}]>" if dims or self.opset < 18 else dtype

    def const(self, spec: str, value: str, name: str = "") -> str:
        name, typed = name or f"c{len(self.lines)}", self.type(spec)
        label = f'{self.type("string")}("{name}")'
        self.lines.append(f"{typed} {name} = const()[name = {label}, val = {typed}({value})];")
        return name

    def weight(self, spec: str, name: str = "") -> str:
        dtype, *dims = spec.split()
        path = f'{self.type("string")}("@model_path/weights/weight.bin")'
        blob = f"BLOBFILE(path = {path}, offset = {self.type('uint64')}({self.offset}))"
        self.offset += 64 + -(-int(np.prod(list(map(int, dims)))) * int(dtype[-2:]) // 512) * 64
        return self.const(spec, blob, name or f"w{len(self.lines)}" + "_to_fp16" * (dtype == "fp16"))

    def operand(self, value: object) -> str:
        if isinstance(value, str):
            return self.const("string", value) if value.startswith('"') else value
        if isinstance(value, tuple):
            return f"({', '.join(map(self.operand, value))})"
        array = np.array(value)
        spec = " ".join(["bool" if array.dtype == bool else "int32", *map(str, array.shape)])
        return self.const(spec, str(value).lower())

    def op(self, kind: str, spec: str, count: int = 1, **arguments: object) -> str:
        written = ", ".join(f"{name} = {self.operand(value)}" for name, value in arguments.items())
        self.last = f"{kind}_{len(self.lines)}"
        results = ", ".join(f"{self.type(spec)} {self.last}{'_' * index}" for index in range(count))
        self.lines.append(f'{results} = {kind}({written})[name = {self.type("string")}("{self.last}")];')
        return self.last

    def linear(self, x: str, lead: str, inputs: int, outputs: int) -> str:
        dtype = lead.split()[0]
        weight, bias = self.weight(f"{dtype} {outputs} {inputs}"), self.weight(f"{dtype} {outputs}")
        return self.op("linear", f"{lead} {outputs}", x=x, weight=weight, bias=bias)

    def __str__(self) -> str:
        string, information = self.type("string"), ""
        if self.ranges:
            defaults = ", ".join(f'{{"{n}", {[high for _, high in r]}}}' for n, r in self.ranges.items())
            ranges = ", ".join(f'{{"{n}", {r}}}' for n, r in self.ranges.items())
            information = (
                f"[FlexibleShapeInformation = tuple<tuple<{string}, dict<{string}, tensor<int32, [?]>>>, "
                f"tuple<{string}, dict<{string}, list<tensor<int32, [2]>, ?>>>>"
                f'((("DefaultShapes", {{{defaults}}}), ("RangeDims", {{{ranges}}})))]'
            )
        inputs = ", ".join(f"{self.type(spec)} {name}" for name, spec in self.inputs.items())
        head = (
            f"program({'1.0' if self.opset < 18 else '1.3'})\n"
            f'[buildInfo = dict<{string}, {string}>({{{{"by", "tests"}}}})]\n'
            f"{{\nfunc main<ios{self.opset}>({inputs}) {information} {{"
        )
        return "\n".join([head, *self.lines, f"}} -> ({self.last});", "}"])


def strip(text: object) -> str:
    return re.sub(r"<[^>]*>", "", str(text))


def records(program: Program) -> Callable[[str, int], Record]:
    blobs = {blob.offset: blob.type for blob in program.functions["main"].body.blobs()}

    def record(path: str, offset: int) -> Record:
        if offset not in blobs:
            raise Mil2OnnxError("no blob there")
        return Record(blobs[offset].dtype, blobs[offset].nbytes, offset + 64)

    return record


def recover(text: Text, weights: bool = True) -> tuple[Program, list[str]]:
    return recover_program(strip(text), "m", records(parse_program(str(text), "m")) if weights else None)


def outline(program: Program) -> list[object]:
    def operand(value: str | Literal | Blob) -> object:
        if isinstance(value, Literal):
            return value.type, value.data.dtype, value.data.tolist()
        return value

    main = program.functions["main"]
    return [main.opset, main.flexible_shapes, main.body.inputs, main.body.outputs] + [
        (op.kind, op.name, op.place, op.outputs, {k: list(map(operand, v)) for k, v in op.arguments.items()})
        for op in main.body.operations
    ]


def encoder(width: int = 64, flexible: bool = True) -> Text:
    length, half = "?" if flexible else "6", width // 2
    ranges = {"ids": [[1, 1], [1, 12]]} if flexible else None
    t = Text(17 if flexible else 18, ranges, ids=f"int32 1 {length}")
    lead, heads = f"fp16 1 {length}", f"fp16 1 2 {length} {half}"
    hidden = f"{lead} {width}"
    ids = t.op("cast", f"uint16 1 {length}", x="ids", dtype='"uint16"')
    x = t.op("gather", hidden, x=t.weight(f"fp16 50 {width}"), indices=ids, axis=0, validate_indices=False)
    if not flexible:
        x = t.op("add", hidden, x=x, y=t.weight(hidden))
    scale, shift = t.weight(f"fp16 {width}"), t.weight(f"fp16 {width}")
    x = t.op(
        "layer_norm", hidden, x=x, axes=[-1], gamma=scale, beta=shift, epsilon=t.const("fp16", "0x1p-16")
    )
    size: object = [1, 6, 2, half]
    if flexible:
        count = t.op("gather", "int32", x=t.op("shape", "int32 2", x="ids"), indices=1, axis=0)
        size = t.op("concat", "int32 4", values=(1, count, 2, half), axis=0)
    split = [
        t.op("reshape", f"{lead} 2 {half}", x=t.linear(x, lead, width, width), shape=size) for _ in "qkv"
    ]
    q, k, v = (t.op("transpose", heads, x=part, perm=[0, 2, -3, -1]) for part in split)
    if flexible:
        scores = t.op("matmul", "fp16 1 2 ? ?", x=q, y=k, transpose_y=True)
        y = t.op("matmul", heads, x=t.op("softmax", "fp16 1 2 ? ?", x=scores, axis=-1), y=v)
    else:
        y = t.op("scaled_dot_product_attention", heads, query=q, key=k, value=v)
    y = t.op("transpose", f"{lead} 2 {half}", x=y, perm=[0, 2, 1, 3])
    y = t.op("reshape", hidden, x=y, shape=[1, -1, width])
    x = t.op("add", hidden, x=x, y=t.op("gelu", hidden, x=t.linear(y, lead, width, width)))
    t.linear(t.op("reduce_sum", f"fp16 1 {width}", x=x, axes=[1], keep_dims=False), "fp16 1", width, 3)
    return t


def decoder(channels: int = 40, style: int = 24) -> Text:
    t = Text(18, {"x": [[1, 1], [channels] * 2, [2, 30]]}, x=f"fp32 1 {channels} ?", style=f"fp32 1 {style}")
    signal, column = f"fp16 1 {channels} ?", f"fp16 1 {channels} 1"
    x = t.op("cast", signal, x="x", dtype='"fp16"')
    h = t.linear(t.op("cast", f"fp16 1 {style}", x="style", dtype='"fp16"'), "fp16 1", style, 2 * channels)
    h = t.op("reshape", f"fp16 1 {2 * channels} 1", x=h, shape=[1, 2 * channels, 1])
    gamma = t.op("split", column, 2, x=h, axis=1, split_sizes=[channels] * 2)
    scale = t.op("add", column, x=gamma, y=t.const("fp16", "0x1p+0"))
    y = t.op(
        "add", signal, x=t.op("mul", signal, x=t.op("instance_norm", signal, x=x), y=scale), y=gamma + "_"
    )
    y = t.op("leaky_relu", signal, x=y, alpha=t.const("fp32", "0x1.99999ap-3"))
    y = t.op("mul", signal, x=y, y=t.weight(column))
    weights = {"weight": t.weight(f"fp16 {channels} 1 3"), "bias": t.weight(f"fp16 {channels}")}
    padding = {"pad_type": '"custom"', "pad": [0, 0]}
    y = t.op("conv_transpose", signal, x=y, groups=channels, strides=[2], **weights, **padding)
    masks = {"begin_mask": [True, True, False], "end_mask": [True] * 3}
    y = t.op("slice_by_index", signal, x=y, begin=[0, 0, 1], end=[0, 0, 0], **masks)
    x = t.op("expand_dims", f"{signal} 1", x=x, axes=[3])
    x = t.op("upsample_nearest_neighbor", f"{signal} 1", x=x, scale_factor_height=2)
    x = t.op("squeeze", signal, x=x, axes=[3])
    x = t.op("conv", signal, x=x, weight=t.weight(f"fp16 {channels} {channels} 1"), strides=[1])
    t.op("add", signal, x=x, y=y)
    return t


def joint(width: int = 64) -> Text:
    ranges = [[1, 4], [1, 9], [1, 96]]
    t = Text(15, {"f": ranges, "g": ranges}, f="fp32 ? ? ?", g="fp32 ? ? ?")
    f, g = (t.linear(x, "fp32 ? ?", inputs, width) for x, inputs in (("f", 96), ("g", 40)))
    f = t.op("expand_dims", f"fp32 ? ? 1 {width}", x=f, axes=[2])
    g = t.op("expand_dims", f"fp32 ? 1 ? {width}", x=g, axes=[1])
    x = t.op("relu", f"fp32 ? ? ? {width}", x=t.op("add", f"fp32 ? ? ? {width}", x=f, y=g))
    x = t.linear(x, "fp32 ? ? ?", width, width)
    t.op("log", "fp32 ? ? ? 5", x=t.linear(x, "fp32 ? ? ?", width, 5))
    return t


def masked_lookup() -> Text:
    t = Text(18, {"ids": [[1, 1], [4, 4]]}, ids="int32 1 4")
    valid = t.op("not_equal", "bool 1 4", x="ids", y=0)
    places = t.op("cumsum", "int32 1 4", x=t.op("cast", "int32 1 4", x=valid, dtype='"int32"'), axis=1)
    x = t.op(
        "gather", "fp16 1 4 2", x=t.const("fp16 2 2", "[[0x1p+0, -inf], [0x0p+0, 0x1p-3]]"), indices=places
    )
    valid = t.op(
        "tile", "bool 1 4 2", x=t.op("expand_dims", "bool 1 4 1", x=valid, axes=[-1]), reps=[1, 1, 2]
    )
    x = t.op("select", "fp16 1 4 2", cond=valid, a=x, b=t.const("fp16", "0x0p+0", "zero_to_fp16"))
    t.op("reduce_l2_norm", "fp16 1 1 2", x=x, axes=[1], keep_dims=True)
    return t


MODELS = [encoder(), encoder(flexible=False), decoder(), joint(), masked_lookup()]
TINY = [encoder(8), encoder(8, flexible=False), decoder(6, 4), joint(6)]


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("text", MODELS)
def test_recovers_the_clean_program(text: Text, weights: bool) -> None:
    assert outline(recover(text, weights)[0]) == outline(parse_program(str(text), "m"))


@pytest.mark.parametrize("text", TINY)
def test_tiny_weights_need_their_file_as_padding_hides_their_size(text: Text) -> None:
    assert outline(recover(text)[0]) == outline(parse_program(str(text), "m"))
    with pytest.raises(Mil2OnnxError, match="Get the original file"):
        recover(text, weights=False)


def test_one_line() -> None:
    text = encoder()
    program, _ = recover_program(" ".join(strip(text).split()), "m", None)
    assert outline(program) == outline(parse_program(" ".join(str(text).split()), "m"))


def test_says_what_was_assumed() -> None:
    _, assumed = recover(decoder(), weights=False)
    assert {"opset ios18", "'x' is fp32", "'style' is fp32 [1, 24]"} <= set(assumed)
    assert any("gaps" in phrase for phrase in assumed)


def test_sizes_that_nothing_fixes_stay_free() -> None:
    t = Text(15, x="fp32 2 3")
    t.op("transpose", "fp32 3 2", x="x", perm=[1, 0])
    assert "'x' is fp32 [?, ?]" in recover(t)[1]


def test_a_weight_that_could_lie_along_two_axes_is_refused() -> None:
    t = Text(15, {"x": [[1, 1], [16, 16], [16, 16]]}, x="fp32 1 16 16")
    t.op("mul", "fp32 1 16 16", x="x", y=t.weight("fp32 16 1", "gain"))
    with pytest.raises(Mil2OnnxError, match="m:5: .* shape of 'gain'.*Get the original file"):
        recover(t)


def test_a_table_of_unknown_width_is_refused() -> None:
    t = Text(15, {"ids": [[1, 1], [8, 8]]}, ids="int32 1 8")
    x = t.op("gather", "fp16 1 8 16", x=t.weight("fp16 32 16", "table"), indices="ids")
    t.op("reshape", "fp16 1 8 16", x=x, shape=[1, -1, 16])
    with pytest.raises(Mil2OnnxError, match="shape of 'table'"):
        recover(t)


def test_a_gate_is_not_taken_to_be_as_wide_as_its_operand() -> None:
    t = Text(15, {"ids": [[8, 8]], "x": [[8, 8], [4, 4]]}, ids="int32 8", x="fp32 8 4")
    t.op(
        "mul",
        "fp32 8 4",
        x="x",
        y=t.op("gather", "fp32 8 1", x=t.weight("fp32 32 1", "gates"), indices="ids"),
    )
    with pytest.raises(Mil2OnnxError, match="shape of 'gates'"):
        recover(t)


def test_a_kernel_is_not_taken_to_be_square() -> None:
    t = Text(15, {"x": [[1, 1], [2, 2], [9, 9], [9, 9]]}, x="fp32 1 2 9 9")
    t.op("conv", "fp32 1 4 9 1", x="x", weight=t.weight("fp32 4 2 1 9", "kernel"), bias=t.weight("fp32 4"))
    with pytest.raises(Mil2OnnxError, match=r"shape of 'kernel', beyond \[4, 2, \?, \?\]"):
        recover(t)


def test_an_input_of_unknown_rank_is_refused() -> None:
    t = Text(15, x="fp32 1 7 16")
    t.linear("x", "fp32 1 7", 16, 4)
    with pytest.raises(Mil2OnnxError, match="shape of the input 'x'"):
        recover(t)


def test_weights_of_either_float_type_are_refused() -> None:
    t = Text(15, {"x": [[1, 1], [64, 64]]}, x="fp32 1 64")
    t.op("linear", "fp32 1 8", x="x", weight=t.weight("fp32 8 64", "w"), bias=t.weight("fp32 8"))
    with pytest.raises(Mil2OnnxError, match="'w' may be fp16 or fp32"):
        recover(t, weights=False)


def test_a_division_of_unknown_kind_is_refused() -> None:
    t = Text(15, {"x": [[4, 4]], "y": [[4, 4]]}, x="int32 4", y="int32 4")
    t.op("real_div", "int32 4", x="x", y="y")
    with pytest.raises(Mil2OnnxError, match="floats or integers"):
        recover(t)


def test_other_ops_are_refused() -> None:
    t = Text(15, x="fp32 4")
    t.op("cos", "fp32 4", x=t.op("sin", "fp32 4", x="x"))
    with pytest.raises(Mil2OnnxError, match=r"m:5: .* for sin, cos \(first at 'sin_0'\)"):
        recover(t)


def test_state_is_refused() -> None:
    text = "program(1.3) { func main<ios18>(state<tensor<fp16, [2]>> cache) { } -> (cache); }"
    with pytest.raises(Mil2OnnxError, match="only plain tensor types"):
        recover_program(strip(text), "m", None)


def test_weights_of_another_model_are_refused() -> None:
    with pytest.raises(Mil2OnnxError, match="Get the original file"):
        recover_program(strip(joint()), "m", lambda path, offset: records(recover(joint())[0])(path, 64))


def test_rules_that_never_settle_are_stopped() -> None:
    t = Text(15, {"x": [[1, 2_000_000_000]]}, x="fp32 ?")
    zero = t.const("fp32 1", "[0x0p+0]")
    longer = t.op("concat", "fp32 ?", values=("x", zero), axis=0)
    longest = t.op("concat", "fp32 ?", values=(longer, zero), axis=0)
    rows = tuple(t.op("expand_dims", "fp32 1 ?", x=x, axes=[0]) for x in ("x", longest))
    t.op("concat", "fp32 2 ?", values=rows, axis=0)
    with pytest.raises(Mil2OnnxError, match="do not settle"):
        recover(t)


@pytest.mark.parametrize("text", MODELS)
def test_damaged_text_raises_only_our_error(text: Text) -> None:
    rng, record = random.Random(0), records(parse_program(str(text), "m"))
    tokens = re.findall(r'"[^"]*"|[-\w.+]+|\s+|.', strip(text))
    words = [index for index, token in enumerate(tokens) if re.match(r"[-\w]", token)]
    odd = ["0", "-1", "-7", "4294967296", "[]", "nan", '"x"', "true", "[[1]]", "()"]
    for attempt in range(60):
        damaged = list(tokens)
        damaged[rng.choice(words)] = rng.choice([rng.choice(odd), tokens[rng.choice(words)]])
        with suppress(Mil2OnnxError):
            recover_program("".join(damaged), "m", record if attempt % 2 else None)
