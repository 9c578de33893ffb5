"""Writes small MIL programs for tests, converts them, and runs the result in plain ONNX Runtime."""

import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx.reference import ReferenceEvaluator

import mil2onnx
from mil2onnx.evaluation.placement import forecast_for
from mil2onnx.mil.program import OPSETS, Block, Function, Literal, Operation, Program, Variable
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import DType, TensorType
from mil2onnx.passes.size_checks import SIZE_CHECK
from mil2onnx.runtime import providers
from models.printer import WeightWriter, print_program


@dataclass
class Input:
    """An argument that is given at run time. With `flexible`, its dims are `?` in the flexible program."""

    array: np.ndarray
    flexible: bool = True


@dataclass
class Weight:
    """An argument in the weight file. `dtype` names a sub-byte type."""

    array: np.ndarray
    dtype: str | None = None


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def as_array(value):
    """Python numbers as MIL has them: int32 and fp32."""
    array = np.asarray(value)
    if array.dtype.kind == "U":
        return array.astype(object)
    if isinstance(value, np.ndarray | np.generic) or array.dtype == bool:
        return array
    return array.astype(np.int32 if array.dtype.kind == "i" or not array.size else np.float32)


def type_of(array, flexible=False):
    dtype = next(d for d in DType if d.numpy == array.dtype and d.bits >= 8)
    return TensorType(dtype, (None,) * array.ndim if flexible else array.shape)


def stored(weights, array, dtype):
    """Adds an array to the weight file, and gives the MIL text that reads it."""
    blob = weights.add(array, DType[dtype])
    return f'{blob.type}(BLOBFILE(path = string("{blob.path}"), offset = uint64({blob.offset})))'


def write_program(folder, functions, weights=None):
    """A .mlmodelc folder holding these `Function`s, or this MIL text."""
    folder = Path(folder, "test.mlmodelc")
    (folder / "weights").mkdir(parents=True, exist_ok=True)
    text = functions if isinstance(functions, str) else print_program(Program({f.name: f for f in functions}))
    (folder / "model.mil").write_text(text, encoding="utf-8", newline="\n")
    (folder / "weights/weight.bin").write_bytes((weights or WeightWriter()).to_bytes())
    return folder


def main_function(inputs, body, outputs, opset="ios18", attributes=""):
    """The text of a program with one function."""
    return f"program(1.3)\n{{\nfunc main<{opset}>({inputs}) {attributes} {{\n{body}\n}} -> ({outputs});\n}}\n"


class Converted:
    """A conversion, held in memory."""

    def __init__(self, source, weights=None, **options):
        with tempfile.TemporaryDirectory() as folder:
            path = source if isinstance(source, Path) else write_program(folder, source, weights)
            self.report = mil2onnx.convert(path, Path(folder, "out.onnx"), **options)
            self.model = onnx.load(self.report.path)
        self._session = None

    @property
    def session(self):
        if self._session is None:
            options = ort.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            self._session = ort.InferenceSession(
                self.model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        return self._session

    def run(self, **feeds):
        return self.session.run(None, feeds)

    def run_rounding(self, **feeds):
        """With ONNX's own evaluator, which rounds to fp16 after each node as the CPU provider does not."""
        with np.errstate(all="ignore"):
            return ReferenceEvaluator(self.model).run(None, feeds)

    def ops(self):
        """How many nodes of each kind run on every call, but for the check of the inputs' sizes."""
        constants, counts = {tensor.name for tensor in self.model.graph.initializer} | {""}, Counter()
        for node in self.model.graph.node:
            if constants.issuperset(node.input) and not node.op_type.startswith(("Random", "If", "Loop")):
                constants.update(node.output)
            elif node.doc_string != SIZE_CHECK:
                counts[node.op_type] += 1
        return counts


def computing_ops(graph):
    """The op of each node, but for those that check the inputs' sizes."""
    return [node.op_type for node in graph.node if node.doc_string != SIZE_CHECK]


def forecast(model, provider):
    return forecast_for(model, providers.find(provider))


def single_op(op, results, arguments, opset="ios18", flexible=False):
    """The function, weights and feeds of a one-op program. `results` are arrays of its result types."""
    weights, inputs, feeds, shapes = WeightWriter(), [], {}, {}

    def operand(name, value):
        if isinstance(value, Input):
            feeds[name] = as_array(value.array)
            inputs.append(Variable(name, type_of(feeds[name], flexible and value.flexible)))
            if None in inputs[-1].type.shape and flexible == "ranged":
                shapes[name] = FlexibleShape(
                    feeds[name].shape, tuple((min(n, 1), 4 * n + 4) for n in feeds[name].shape)
                )
            return name
        if isinstance(value, Weight):
            return weights.add(value.array, DType[value.dtype] if value.dtype else type_of(value.array).dtype)
        return Literal(type_of(as_array(value)), as_array(value))

    given = {
        name: tuple(operand(f"{name}{i}", each) for i, each in enumerate(value))
        if isinstance(value, list) and any(isinstance(each, Input | Weight) for each in value)
        else (operand(name, value),)
        for name, value in arguments.items()
        if value is not None
    }
    outputs = [Variable(f"out{i}", type_of(array, bool(flexible))) for i, array in enumerate(results)]
    body = Block(inputs, [Operation(op, given, outputs)], [output.name for output in outputs])
    return Function("main", OPSETS[opset], body, shapes), weights, feeds


def run_op(op, like, *, opset="ios18", flexible=False, options=None, **arguments):
    """Convert and run one op, whose results have the types of the arrays `like`."""
    function, weights, feeds = single_op(op, like, arguments, opset, flexible)
    converted = Converted([function], weights, **(options or {}))
    return converted.run(**feeds), converted


def run_and_compare(
    op, expected, *, opset="ios18", flexible=True, nodes=None, tolerance=1e-5, options=None, **arguments
):
    """Check one op against `expected`, an array or a tuple of them, with static and then flexible shapes.

    Arguments are constants unless they are `Input` or `Weight`; None leaves one out. `nodes` is the most
    nodes that the static graph may run. `options` go to `convert`.
    """
    expected = [as_array(each) for each in (expected if isinstance(expected, tuple) else [expected])]
    for mode in (False, "unbounded", "ranged") if flexible else (False,):
        actual, converted = run_op(op, expected, opset=opset, flexible=mode, options=options, **arguments)
        for got, want in zip(actual, expected, strict=True):
            assert_close(got, want, tolerance, f"{mode or 'static'} shapes")
        if nodes is not None and not mode:
            assert converted.ops().total() <= nodes, converted.ops()


def assert_close(got, want, tolerance=1e-5, message=""):
    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{message}: {got.dtype}{got.shape}"
    if want.dtype.kind == "f":
        tolerance = max(tolerance, 2e-3) if want.dtype == np.float16 else tolerance
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=message)
    else:
        np.testing.assert_array_equal(got, want, err_msg=message)


def snr(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    noise = np.square(got[finite] - want[finite]).sum()
    return 10 * np.log10(np.square(want[finite]).sum() / noise) if noise else np.inf


def with_ranges(text, **ranges):
    """Gives inputs of `program` a [lowest, highest] size for each axis."""
    defaults = ", ".join(f'{{"{name}", {[high for _, high in axes]}}}' for name, axes in ranges.items())
    bounds = ", ".join(f'{{"{name}", {axes}}}' for name, axes in ranges.items())
    information = (
        "[FlexibleShapeInformation = tuple<tuple<string, dict<string, tensor<int32, [?]>>>, "
        "tuple<string, dict<string, list<tensor<int32, [2]>, ?>>>>"
        f'((("DefaultShapes", {{{defaults}}}), ("RangeDims", {{{bounds}}})))]'
    )
    return text.replace(")  {\n", f") {information} {{\n", 1)


def program(inputs, outputs, *lines, dtype="fp32"):
    """A short way to write a program: `x[2, ?]` declares, and each line is `y[2, ?] = op(arguments)`.

    A declaration may name its type, as in `i:int32[2]`. Numbers and lists in arguments are literals.
    """

    def declare(match):
        return f"tensor<{match[2] or dtype}, [{match[3]}]> {match[1]}"

    def literal(match):
        items = [item.strip() for item in match[1].strip("[]").split(",")]
        kind = (
            "bool" if items[0] in ("true", "false") else "int32" if items[0].lstrip("-").isdigit() else dtype
        )
        return f"= tensor<{kind}, [{len(items)}]>({match[1]})" if "[" in match[1] else f"= {kind}({match[1]})"

    declaration, body = r"(\w+)(?::(\w+))?\[([^\]]*)\]", []
    for line in lines:
        results, call = line.split(" = ", 1)
        call = re.sub(r"= ?(\[[^\]]*\]|-?(?:\d[\d.e-]*|inf)|true|false)", literal, call)
        call = re.sub(r"'(.*?)'", r'string("\1")', call)
        body.append(f"{re.sub(declaration, declare, results)} = {call};")
    return main_function(re.sub(declaration, declare, inputs), "\n".join(body), outputs)
