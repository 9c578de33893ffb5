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
    """So many elements of the source, this far apart."""

    size: Dim
    stride: Dim


_Axes = list[list[_Run]]  # For each axis, the runs that it is made of, outermost first.


def rearrangements_before(x: Tensor) -> tuple[Tensor, list[Node]]:
    """The tensor that `x` is a rearrangement of, and the steps from there."""
    steps: list[Node] = []
    while (step := x.made_by(*REARRANGEMENTS)) and len(steps) < _MOST_STEPS:
        x, steps = step[0], [step, *steps]
    return x, steps


def shortest(b: GraphBuilder, x: Tensor) -> Tensor:
    """`x` with as few transposes as can be found."""
    source, steps = rearrangements_before(x)
    if any(dims.low(size) < 1 for size in source.shape):
        return x
    axes = _regrouped([_Run(source.size, 1)], source.shape)
    first_in_order = {_order(axes or []): source}
    for step in steps:
        if axes is None:
            return x
        if step.op == "Transpose":
            axes = [axes[axis] for axis in step.attributes["perm"]]
            first_in_order.setdefault(_order(axes), step.output)
        else:
            axes = _regrouped(list(_order(axes)), step.output.shape)
    if axes is None:
        return x
    earlier = first_in_order.get(_order(axes), x)
    if sum(step.op == "Transpose" for step in rearrangements_before(earlier)[1]) <= 1:
        return b.reshape(earlier, x.shape)
    return _in_one_transpose(b, source, axes, x.shape) or x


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
    """None if an axis would end in the middle of a run."""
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


def _in_one_transpose(b: GraphBuilder, source: Tensor, axes: _Axes, shape: Shape) -> Tensor | None:
    """A reshape and a transpose, if each axis is one run. Axes of size 1 keep their places."""
    if any(len(runs) > 1 for runs in axes):
        return None
    places = [axis for axis, runs in enumerate(axes) if runs]
    by_stride = {axes[axis][0].stride: axis for axis in places}
    in_source, stride = list(range(len(shape))), dims.product(())
    for place in reversed(places):
        if stride not in by_stride:
            return None
        in_source[place] = by_stride[stride]
        stride *= shape[in_source[place]]
    parted = b.reshape(source, [shape[axis] for axis in in_source])
    return b.transpose(parted, [in_source.index(axis) for axis in range(len(shape))])
