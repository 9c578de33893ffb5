"""Shortens a run of reshapes and transposes, by following the order in which it reads its source."""

from typing import NamedTuple

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.simplify import RESHAPES

REARRANGEMENTS = (*RESHAPES, "Transpose")
_MOST_STEPS = 16


class _Run(NamedTuple):
    """A run of `size` elements of the source, `stride` apart."""

    size: Dim
    stride: Dim


_Axes = list[list[_Run]]  # For each axis, the runs that it is made of, outermost first.


def rearrangements_before(x: Tensor) -> tuple[Tensor, list[Node]]:
    """The tensor that `x` is a rearrangement of, and the steps from there."""
    steps: list[Node] = []
    while (step := x.made_by(*REARRANGEMENTS)) and len(steps) < _MOST_STEPS:
        x, steps = step[0], [step, *steps]
    return x, steps


def is_same_arrangement(x: Tensor, y: Tensor) -> bool:
    """Whether both are rearrangements of one tensor, with its elements in the same places."""
    (source, steps), (other, other_steps) = rearrangements_before(x), rearrangements_before(y)
    if source is not other or x.shape != y.shape:
        return False
    mine, theirs = _axes_along(source, steps), _axes_along(source, other_steps)
    return bool(mine and theirs) and _order(mine[x]) == _order(theirs[y])


def shortest(b: GraphBuilder, x: Tensor) -> Tensor:
    """`x` with as few transposes as can be found."""
    source, steps = rearrangements_before(x)
    if not (axes := _axes_along(source, steps)):
        return x
    earliest = next(each for each in axes if _order(axes[each]) == _order(axes[x]))
    if sum(step.op == "Transpose" for step in rearrangements_before(earliest)[1]) <= 1:
        return b.reshape(earliest, x.shape)
    if (perm := _permutation(axes[source], _order(axes[x]))) is not None:
        return b.reshape(b.transpose(source, perm), x.shape)
    if (perm := _permutation(axes[x], _order(axes[source]))) is not None:
        parted = b.reshape(source, [x.shape[axis] for axis in perm])
        return b.transpose(parted, [perm.index(axis) for axis in range(x.rank)])
    return x


def _axes_along(source: Tensor, steps: list[Node]) -> dict[Tensor, _Axes]:
    """The runs in each axis of the source and of each step's result. Empty if a step cannot be followed."""
    if any(dims.low(size) < 1 for size in source.shape):
        return {}
    axes = _regrouped([_Run(source.size, 1)], source.shape)
    if axes is None:
        return {}
    found = {source: axes}
    for step in steps:
        if step.op == "Transpose":
            axes = [axes[axis] for axis in step.attributes["perm"]]
        elif (axes := _regrouped(list(_order(axes)), step.output.shape)) is None:
            return {}
        found[step.output] = axes
    return found


def _order(axes: _Axes) -> tuple[_Run, ...]:
    """The runs of all axes, with neighbours joined where one carries on from the other."""
    runs: list[_Run] = []
    for run in (run for axis in axes for run in axis):
        if runs and runs[-1].stride == run.size * run.stride:
            runs[-1] = _Run(runs[-1].size * run.size, run.stride)
        else:
            runs.append(run)
    return tuple(runs)


def _regrouped(runs: list[_Run], shape: Shape) -> _Axes | None:
    """Groups runs into the axes of `shape`, or gives None if an axis would end in the middle of one."""
    axes: _Axes = []
    for missing in shape:
        axes.append([])
        while missing != 1:
            if not runs:
                return None
            run = runs.pop(0)
            if (rest := dims.exact_quotient(missing, run.size)) is not None:
                axes[-1].append(run)
                missing = rest
            elif (rest := dims.exact_quotient(run.size, missing)) is not None:
                axes[-1].append(_Run(missing, run.stride * rest))
                runs.insert(0, _Run(rest, run.stride))
                missing = 1
            else:
                return None
    return axes if all(run.size == 1 for run in runs) else None


def _permutation(axes: _Axes, order: tuple[_Run, ...]) -> list[int] | None:
    """The order of these axes that reads the source so, if there is one. Axes of size 1 keep their places."""
    if any(len(runs) > 1 for runs in axes):
        return None
    places = [axis for axis, runs in enumerate(axes) if runs]
    by_stride, perm = {axes[axis][0].stride: axis for axis in places}, list(range(len(axes)))
    for size, stride in reversed(order):
        end = size * stride
        while stride != end:
            if (axis := by_stride.pop(stride, None)) is None:
                return None
            perm[places.pop()] = axis
            stride *= axes[axis][0].size
    return perm
