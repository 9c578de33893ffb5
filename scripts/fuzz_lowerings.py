"""Fuzzes the lowerings: breaks one op of a valid program, and expects a conversion or a Mil2OnnxError.

    python -m scripts.fuzz_lowerings --record FOLDER    # Saves the programs that the op tests convert.
    python -m scripts.fuzz_lowerings FOLDER... [--seconds N] [--seed N]

Any small models in the folders serve as starting points. Each kind of crash is printed once, with a program
that shows it. A graph that fails ONNX's checker counts as a crash, as that error names no op.
"""

import argparse
import itertools
import random
import re
import shutil
import sys
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from mil2onnx import targets
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.lowering.pipeline import lower_model
from mil2onnx.mil import bits
from mil2onnx.mil.model import Description, Model, NoWeights, ProgramStage, Weights
from mil2onnx.mil.program import Blob, Function, Literal, Operand, Operation, Program, Variable, is_mil_op
from mil2onnx.mil.types import DType, TensorType, Type, Undeclared
from mil2onnx.opsets.registry import LOWERINGS, find
from mil2onnx.options import TARGETS, Options
from mil2onnx.output.export import to_proto
from mil2onnx.sources.opening import open_model
from models.printer import print_program

MOST_OPS, MOST_ELEMENTS, MOST_SEEDS_OF_AN_OP = 12, 4096, 60
SIZES = (0, 1, 1, 2, 3, 4)
INTEGERS = (-100, -3, -2, -1, -1, 0, 0, 1, 1, 2, 3, 4, 7, 100, 2**31 - 1, -(2**31))
FLOATS = (0.0, 0.5, 1.0, -1.0, 2.5, 1e-30, 1e30, np.inf, -np.inf, np.nan)
WORDS = ("", "x", "same", "custom", "fp16", "int8", "string", "reflect", "reverse", "bidirectional", "add")
COMMON_TYPES = (DType.fp32, DType.fp16, DType.int32, DType.bool, DType.string)

Seeds = dict[str, list[Function]]  # By an op that the function has.


def record(folder: Path) -> None:
    import pytest

    from tests import programs

    write, numbers = programs.write_program, itertools.count()

    def write_and_keep(*arguments):
        path = write(*arguments)
        shutil.copytree(path, folder / f"{next(numbers)}.mlmodelc")
        return path

    programs.write_program = write_and_keep
    pytest.main(["-q", "tests/opsets"])


def as_literal(operand: Operand, weights: Weights) -> Operand:
    if not isinstance(operand, Blob):
        return operand
    data, declared = np.array(weights.open(operand)()), operand.type
    if declared.dtype.bits < 8:
        data = bits.unpack(data, declared.dtype.bits, declared.size, declared.dtype.numpy.kind == "i")
    return Literal(declared, data.reshape(declared.static_shape))


def with_constants_inline(function: Function, weights: Weights) -> Function:
    """Each constant is written where it is used, so that a mutation can see its value."""
    constants: dict[Operand, Operand] = {}
    for operation in function.body.walk():
        for name, operands in operation.arguments.items():
            operation.arguments[name] = tuple(constants.get(x) or as_literal(x, weights) for x in operands)
        if operation.kind == "const":
            constants[operation.outputs[0].name] = operation.arguments["val"][0]
    blocks = [function.body, *(block for operation in function.body.walk() for block in operation.blocks)]
    for block in blocks:
        block.operations = [
            op for op in block.operations if op.kind != "const" or op.outputs[0].name in block.outputs
        ]
    return function


def small_functions(folder: Path) -> Iterator[Function]:
    for path in sorted([*folder.rglob("*.mlpackage"), *folder.rglob("*.mlmodelc")]):
        with suppress(Mil2OnnxError), open_model(path, Options()) as opened:
            for stage in opened.model.stages:
                for function in stage.functions.values():
                    ops = sum(operation.kind != "const" for operation in function.body.walk())
                    if ops <= MOST_OPS and all(x.type.size <= MOST_ELEMENTS for x in function.body.blobs()):
                        yield with_constants_inline(function, stage.weights)


def load_seeds(folders: list[Path], rng: random.Random) -> Seeds:
    seeds = defaultdict(list)
    for function in itertools.chain.from_iterable(map(small_functions, folders)):
        for kind in sorted({operation.kind for operation in function.body.walk()} & LOWERINGS.keys()):
            seeds[kind].append(function)
    return {kind: rng.sample(found, min(len(found), MOST_SEEDS_OF_AN_OP)) for kind, found in seeds.items()}


class Mutator:
    """Changes one op of a copy of a function."""

    def __init__(self, function: Function, kind: str, rng: random.Random) -> None:
        self.function, self.rng = deepcopy(function), rng
        self.operation: Operation = rng.choice([op for op in self.function.body.walk() if op.kind == kind])

    def mutate(self) -> None:
        mutations = {
            self.change_operand: 14,
            self.change_all_tensors: 2,
            self.add_argument: 3,
            self.drop_argument: 1,
            self.change_operand_count: 1,
            self.change_result: 1,
            self.undeclare_results: 2,
            self.change_result_count: 0.5,
            self.change_opset: 1,
            self.change_block: 3 if self.operation.blocks else 0,
        }
        for mutation in self.rng.choices(list(mutations), list(mutations.values()), k=self.rng.randint(1, 3)):
            mutation()
        if self.rng.random() < 0.5:  # Then a result of the wrong type does not end the attempt early.
            self.undeclare_results()

    def change_operand(self) -> None:
        if name := self._some_argument():
            operands = list(self.operation.arguments[name])
            index = self.rng.randrange(len(operands))
            old = operands[index]
            if isinstance(old, Literal) and old.data.size and self.rng.random() < 0.4:
                data = old.data.copy()
                data.flat[self.rng.randrange(data.size)] = self._element(old.type.dtype)
                operands[index] = Literal(old.type, data)
            else:
                operands[index] = self._operand(self._other_type(self._type_of(old)), old)
            self.operation.arguments[name] = tuple(operands)

    def change_all_tensors(self) -> None:
        """Gives the operands of one type another, so that they still agree with each other."""
        if name := self._some_argument():
            old = self._type_of(self.operation.arguments[name][0])
            new = self._other_type(old)
            for name, operands in self.operation.arguments.items():
                changed = (self._operand(new, x) if self._type_of(x) == old else x for x in operands)
                self.operation.arguments[name] = tuple(changed)

    def add_argument(self) -> None:
        name, parameter = self.rng.choice(
            [*find(self.operation.kind, self.function.opset).parameters.items()]
        )
        types = {int: DType.int32, float: DType.fp32, bool: DType.bool, str: DType.string}
        dtype = types.get(parameter.kind) or self.rng.choice(COMMON_TYPES)
        is_scalar = parameter.kind in types and not parameter.is_list
        shape = () if is_scalar else (self.rng.choice(SIZES),)
        self.operation.arguments[name] = (self._literal(TensorType(dtype, shape)),)

    def drop_argument(self) -> None:
        self.operation.arguments.pop(self._some_argument(), None)

    def change_operand_count(self) -> None:
        if name := self._some_argument():
            operands = self.operation.arguments[name]
            self.operation.arguments[name] = self.rng.choice([operands[:-1], operands + operands[:1]])

    def change_result(self) -> None:
        self._change_a_variable(self.operation.outputs)

    def undeclare_results(self) -> None:
        self.operation.outputs = [Variable(each.name, Undeclared()) for each in self.operation.outputs]

    def change_result_count(self) -> None:
        outputs = self.operation.outputs
        extra = Variable(f"extra{len(outputs)}", TensorType(DType.fp32))
        self.operation.outputs = self.rng.choice([outputs[:-1], [*outputs, extra]])

    def change_opset(self) -> None:
        self.function.opset = self.rng.choice([15, 16, 17, 18])

    def change_block(self) -> None:
        block = self.rng.choice(self.operation.blocks)
        self._change_a_variable(block.inputs)
        block.outputs = self.rng.choice([block.outputs, block.outputs[:-1], block.outputs[::-1]])

    def _change_a_variable(self, variables: list[Variable]) -> None:
        if variables:
            index = self.rng.randrange(len(variables))
            variables[index] = Variable(variables[index].name, self._other_type(variables[index].type))

    def _some_argument(self) -> str | None:
        return self.rng.choice([name for name, given in self.operation.arguments.items() if given] or [None])

    def _type_of(self, operand: Operand) -> Type:
        if not isinstance(operand, str):
            return operand.type
        body = self.function.body
        variables = [*body.inputs, *(result for operation in body.walk() for result in operation.outputs)]
        return next((each.type for each in variables if each.name == operand), Undeclared())

    def _other_type(self, old: Type) -> TensorType:
        rng = self.rng
        if not isinstance(old, TensorType):
            old = TensorType(DType.fp32, (2,))
        shape, at = old.shape, rng.randrange(len(old.shape) or 1)
        if rng.random() < 0.25:
            return replace(old, dtype=rng.choice(rng.choice([COMMON_TYPES, list(DType)])))
        shapes = [
            shape,
            (),
            (*shape[:at], *shape[at + 1 :]),
            (*shape[:at], rng.choice(SIZES), *shape[at:]),
            (*shape[:at], rng.choice(SIZES), *shape[at + 1 :]),
            (*shape[:at], None, *shape[at + 1 :]),
            (None,) * len(shape),
            tuple(rng.choices(SIZES, k=rng.randint(1, 5))),
        ]
        return TensorType(old.dtype, rng.choice(shapes))

    def _operand(self, declared: TensorType, old: Operand) -> Operand:
        """A constant or a new input: more often than not, whichever the old operand was."""
        wants_constant = self.rng.random() < (0.7 if isinstance(old, Literal) else 0.3)
        if wants_constant and None not in declared.shape and declared.size <= MOST_ELEMENTS:
            return self._literal(declared)
        inputs = self.function.body.inputs
        inputs.append(Variable(f"input{len(inputs)}", declared))
        return inputs[-1].name

    def _literal(self, declared: TensorType) -> Literal:
        elements = [self._element(declared.dtype) for _ in range(self.rng.choice([1, 4]))]
        return Literal(declared, np.resize(np.array(elements, declared.dtype.numpy), declared.static_shape))

    def _element(self, dtype: DType) -> object:
        if dtype.numpy.kind in "iu":
            least, most = dtype.bounds()
            return min(max(self.rng.choice(INTEGERS), least), most)
        return self.rng.choice({"f": FLOATS, "b": (False, True), "O": WORDS}[dtype.numpy.kind])


def attempt(function: Function, options: Options) -> None:
    """Converts the function in memory. Raises whatever is not a Mil2OnnxError."""
    stage = ProgramStage(Program({function.name: function}), NoWeights(), Description())

    def store(tensor, proto):
        proto.CopyFrom(onnx.numpy_helper.from_array(tensor.load(), proto.name))

    with suppress(Mil2OnnxError):
        lowered = lower_model(Model([stage], Description()), function.name, options, options.precision)
        rewritten = targets.rewrite_for_target(lowered.graph, lowered.interface, options)
        onnx.checker.check_model(to_proto(rewritten.graph, rewritten.interface, store), full_check=True)


def crashes(seeds: Seeds, rng: random.Random) -> Iterator[tuple[str, str] | None]:
    """For each attempt None, or the kind of its crash and a report."""
    for kind in itertools.cycle(sorted(seeds)):
        mutator = Mutator(rng.choice(seeds[kind]), kind, rng)
        options = Options(target=rng.choice(TARGETS), precision=rng.choice(["fp32", "source"]))
        with warnings.catch_warnings(action="ignore"):
            mutator.mutate()
            try:
                attempt(mutator.function, options)
            except Exception as error:
                yield _described(error, mutator, options)
            else:
                yield None


def _described(error: Exception, mutator: Mutator, options: Options) -> tuple[str, str]:
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if "site-packages" not in each.filename
    ]
    places = " < ".join(f"{Path(each.filename).name}:{each.lineno}" for each in frames[:-4:-1])
    is_checker = isinstance(error, onnx.checker.ValidationError | onnx.shape_inference.InferenceError)
    kind = re.sub(r"node name: [^)]*|[-\d]+|tensor\(\w+\)", "", str(error))[:120] if is_checker else places
    text = print_program(Program({"main": mutator.function}))
    return (
        kind,
        f"{mutator.operation.kind}, {options.target}, {options.precision}: {error!r} at {places}\n{text}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.record:
        return record(given.folders[0])
    rng = random.Random(given.seed)
    seeds = load_seeds(given.folders, rng)
    if not seeds:
        sys.exit("the folders hold no small model")
    print(
        "Ops with no program to start from:", listing(filter(is_mil_op, LOWERINGS.keys() - seeds.keys()), 200)
    )
    found, end = set(), time.monotonic() + given.seconds
    for count, crash in enumerate(crashes(seeds, rng), 1):
        if crash and crash[0] not in found:
            found.add(crash[0])
            print("CRASH", crash[1], flush=True)
        if time.monotonic() > end:
            print(f"{count:,} programs, {len(found)} kinds of crash")
            sys.exit(1 if found else 0)


if __name__ == "__main__":
    main()
