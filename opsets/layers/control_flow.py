"""Branches and loops, as the reader has rewritten them: blocks that give the blobs that they write."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Shape
from mil2onnx.graph.nodes import BOOL, F32, I64, Graph, Tensor
from mil2onnx.mil.network import BRANCH, LOOP

from ..builder import Builder
from ..registry import lowers
from .integers import as_integers
from .registry import as_blob, describe, is_unset, require_set

_LEAST_TRUE = 1e-6
_ATTEMPTS = 3  # A loop's body is lowered with the first shapes, then with changing sizes open, then all open.


def _truth(b: Builder, x: Tensor) -> Tensor:
    require_set(x, "its condition")
    if (cast := x.made_by("Cast")) and cast[0].dtype == BOOL:
        return b.reshape(cast[0], [])
    return b.Greater(b.Abs(b.reshape(x, [])), _LEAST_TRUE)


def _block_results(b: Builder, index: int, arguments: Sequence[Tensor] = ()) -> list[Tensor]:
    results = b.program.lower_block(b.operation.blocks[index], arguments)
    return [x if is_unset(x) else as_blob(b, x) for x in results]


def _zeros_like(b: Builder, x: Tensor) -> Tensor:
    """The value of a blob on a path that never writes it."""
    return b.full([size if isinstance(size, int) else 1 for size in x.shape], 0, F32)


def _either_shape(first: Shape, second: Shape, name: str) -> Shape:
    if len(first) != len(second):
        raise Mil2OnnxError(
            f"the blob '{printable(name)}' has rank {len(first)} on one path and {len(second)} on another, "
            "and ONNX needs one rank"
        )
    return tuple(size if size == other else dims.unknown() for size, other in zip(first, second))


@lowers(BRANCH)
def branch(b: Builder, condition: Tensor) -> list[Tensor]:
    test = _truth(b, condition)
    if (known := test.scalar()) is not None:
        return _block_results(b, 0 if known else 1)
    if not b.operation.outputs:
        return []
    with b.subgraph() as taken:
        taken.outputs = _block_results(b, 0)
    with b.subgraph() as otherwise:
        otherwise.outputs = _block_results(b, 1)
    for one, other in ((taken, otherwise), (otherwise, taken)):
        one.outputs = [_zeros_like(b, y) if is_unset(x) else x for x, y in zip(one.outputs, other.outputs)]
    types = [
        (F32, _either_shape(x.shape, y.shape, variable.name))
        for x, y, variable in zip(taken.outputs, otherwise.outputs, b.operation.outputs)
    ]
    return b.emit("If", [test], {"then_branch": taken, "else_branch": otherwise}, types)


def _turn(b: Builder, shapes: Sequence[Shape]) -> Graph:
    """The loop's body, for blobs of these shapes. The first blob says whether the loop goes on."""
    with b.subgraph() as turn:
        turn.inputs = [b.input(I64, ()), b.input(BOOL, ()), *(b.input(F32, shape) for shape in shapes)]
        results = _block_results(b, 0, turn.inputs[2:])
        turn.outputs = [_truth(b, results[0]), *results]
    return turn


@lowers(LOOP)
def loop(b: Builder, blobs: list[Tensor], count: Tensor | None = None) -> list[Tensor]:
    # Nothing declares which sizes change from turn to turn, so the body is lowered until they are known.
    most = b.reshape(as_integers(b, count), []) if count else None
    first = [x if is_unset(x) else as_blob(b, x) for x in blobs]
    names = [variable.name for variable in b.operation.outputs]
    shapes = [x.shape for x in first]
    for attempt in range(1, _ATTEMPTS + 1):
        turn, is_steady = _turn(b, shapes), True
        for index, result in enumerate(turn.outputs[1:]):
            if is_unset(result):  # No path writes it, or the layer that does has failed.
                turn.outputs[1 + index] = turn.inputs[2 + index]
                continue
            if is_unset(first[index]):
                first[index], is_steady = _zeros_like(b, result), False
                shapes[index] = first[index].shape
            either = _either_shape(shapes[index], result.shape, names[index])
            # A size that differs from its first value is open already, and may be anything.
            sizes = zip(first[index].shape, shapes[index], either)
            shape = tuple(new if size == start else size for start, size, new in sizes)
            is_steady, shapes[index] = is_steady and shape == shapes[index], shape
        if is_steady:
            break
        if attempt == _ATTEMPTS - 1:
            shapes = [shapes[0], *(tuple(dims.unknown() for _ in shape) for shape in shapes[1:])]
    else:
        raise Mil2OnnxError("the ranks of its blobs do not settle")
    # The sizes that the body saw are not those after the last turn.
    types = [(F32, _either_shape(x.shape, shape, name)) for x, shape, name in zip(first, shapes, names)]
    return b.emit("Loop", [most, _truth(b, first[0]), *first], {"body": turn}, types)


describe(
    branch,
    "branch",
    "loop",
    limits="A blob keeps its rank on every path, and is zeros on a path that never writes it.",
)
describe(loop, "loopBreak", "loopContinue")
