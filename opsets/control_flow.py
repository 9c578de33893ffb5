"""Branches and loops. State that a block writes travels as one more result or loop variable."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Shape
from mil2onnx.graph.nodes import BOOL, I64, Tensor
from mil2onnx.mil.program import Block, Variable
from mil2onnx.mil.types import Undeclared, held_type

from .builder import Builder
from .registry import lowers


def _two_blocks(b: Builder) -> list[Block]:
    if len(b.operation.blocks) != 2:
        raise Mil2OnnxError(f"it takes two blocks, not {len(b.operation.blocks)}")
    return b.operation.blocks


def _states_written(b: Builder) -> list[str]:
    writes = (op for block in b.operation.blocks for op in block.walk() if op.kind == "write_state")
    names = {operand for op in writes for operand in op.arguments.get("input", ())}
    return [name for name in b.states if name in names]


def _steady_sizes(variable: Variable, first: Tensor) -> Sequence[int | None]:
    """A loop variable's sizes that are the same in every turn: only those that the program declares."""
    return [None] * first.rank if isinstance(variable.type, Undeclared) else held_type(variable.type).shape


def _as_declared(b: Builder, values: Sequence[Tensor], variables: Sequence[Variable]) -> list[Tensor]:
    if len(values) != len(variables):
        raise Mil2OnnxError(f"{len(values)} values are given for {len(variables)} variables")
    return [b.program.as_declared(x, v) for x, v in zip(values, variables)]


def _common(first: Sequence[object], second: Shape) -> Shape:
    """The sizes that both have, and new unknown ones for the rest."""
    if len(first) != len(second):
        raise Mil2OnnxError(f"a value has rank {len(first)} in one place and {len(second)} in another")
    return tuple(size if size == other else dims.unknown() for other, size in zip(first, second))


def _truth(b: Builder, values: Sequence[Tensor]) -> Tensor:
    if len(values) != 1:
        raise Mil2OnnxError(f"a condition is one value, not {len(values)}")
    return b.reshape(b.cast(values[0], BOOL), [])


@lowers("cond")
def cond(b: Builder, pred: Tensor) -> list[Tensor]:
    blocks, variables, test = _two_blocks(b), b.operation.outputs, _truth(b, [pred])
    if (known := test.scalar()) is not None:
        return b.program.lower_block(blocks[0 if known else 1])
    written, before, branches = _states_written(b), b.states, []
    for block in blocks:
        b.states = dict(before)
        with b.subgraph() as branch:
            branch.outputs = _as_declared(b, b.program.lower_block(block), variables) + [
                b.states[name] for name in written
            ]
        branches.append(branch)
    types = [(x.dtype, _common(x.shape, y.shape)) for x, y in zip(branches[0].outputs, branches[1].outputs)]
    results = b.emit("If", [test], {"then_branch": branches[0], "else_branch": branches[1]}, types)
    b.states = before | dict(zip(written, results[len(variables) :]))
    return results[: len(variables)]


@lowers("while_loop", limits="A condition block cannot hold another loop.")
def while_loop(b: Builder, loop_vars: list[Tensor]) -> list[Tensor]:
    # ONNX tests after the body, so the condition is lowered twice: before the loop, and inside it.
    condition, body = _two_blocks(b)
    if any(operation.kind == "while_loop" for operation in condition.walk()):
        raise Mil2OnnxError("its condition holds another loop")

    def holds(values: Sequence[Tensor]) -> Tensor:
        return _truth(b, b.program.lower_block(condition, _as_declared(b, values, condition.inputs)))

    first, count, written = _as_declared(b, loop_vars, body.inputs), len(loop_vars), _states_written(b)
    enters = holds(first)
    before = dict(b.states)
    declared: list[Sequence[object]] = [_steady_sizes(v, x) for v, x in zip(body.inputs, first)]
    declared += [before[name].shape for name in written]
    first += [before[name] for name in written]
    with b.subgraph() as turn:
        carried = [b.input(x.dtype, _common(shape, x.shape)) for x, shape in zip(first, declared)]
        turn.inputs = [b.input(I64, ()), b.input(BOOL, ()), *carried]
        b.states.update(zip(written, carried[count:]))
        following = _as_declared(b, b.program.lower_block(body, carried[:count]), body.inputs)
        turn.outputs = [holds(following), *following, *(b.states[name] for name in written)]
    types = [(x.dtype, _common(shape, x.shape)) for x, shape in zip(first, declared)]
    results = b.emit("Loop", [None, enters, *first], {"body": turn}, types)
    b.states = before | dict(zip(written, results[count:]))
    return results[:count]
