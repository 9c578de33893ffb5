"""Finds the first MIL op whose result differs between two conversions, by the names that both keep."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mil2onnx.evaluation.comparison import Comparison, compare
from mil2onnx.evaluation.sides import Side
from mil2onnx.mil.types import Array
from mil2onnx.passes.masks import MASKED_IN_FP16
from mil2onnx.runnable import Runnable, SourceModel

_VALUES_AT_ONCE = 256  # Each batch costs a load, and all of a large model's would not fit in memory.


@dataclass(frozen=True)
class Divergence:
    op: str
    name: str
    place: str
    comparison: Comparison


def first_divergence(
    model: Runnable, ours: Side, reference: Side, feeds: Mapping[str, Array], min_snr: float
) -> Divergence | None:
    first = next(differing_values(ours, reference, feeds, min_snr), None)
    return located(first, model, reference) if first else None


def differing_values(
    ours: Side, reference: Side, feeds: Mapping[str, Array], min_snr: float
) -> Iterator[Comparison]:
    """Compares the values that both sides have, and yields those that differ, in the graph's order."""
    names = [name for name in reference.values_shared_with(ours) if name not in ours.given]
    for start in range(0, len(names), _VALUES_AT_ONCE):
        batch = names[start : start + _VALUES_AT_ONCE]
        yield from differing(ours.probe(feeds, batch), reference.probe(feeds, batch), min_snr)


def differing(actual: Mapping[str, Array], expected: Mapping[str, Array], min_snr: float) -> list[Comparison]:
    """The comparisons that fail. Two values that are NaN throughout do not differ."""
    found = (compare(name, *_without_masked(actual[name], expected[name]), min_snr) for name in expected)
    return [
        each
        for each in found
        if not (each.passed or (_is_all_nan(actual[each.name]) and _is_all_nan(expected[each.name])))
    ]


def located(comparison: Comparison, model: Runnable, reference: Side) -> Divergence:
    """A difference, with the op that gives the value, and its place in the source if that is at hand."""
    name, function = comparison.name, reference.file.interface.function
    for operation in model.opened.model.operations(function) if isinstance(model, SourceModel) else ():
        if any(variable.name == name for variable in operation.outputs):
            return Divergence(operation.kind, name, operation.place, comparison)
    node = reference.makers[name]
    return Divergence(node.source_op or node.op, name, f"node '{node.name}'", comparison)


def _is_all_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).all())


def _without_masked(got: Array, want: Array) -> tuple[Array, Array]:
    """Both arrays with 0 for the masked scores, as each precision has its own number for those."""
    if got.dtype.kind != "f" or got.shape != want.shape:
        return got, want
    is_masked = (got <= MASKED_IN_FP16 / 2) & (want <= MASKED_IN_FP16 / 2)
    return np.where(is_masked, 0, got), np.where(is_masked, 0, want)
