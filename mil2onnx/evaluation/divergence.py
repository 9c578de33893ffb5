"""Finds the first MIL op whose result differs between two conversions, by the names that both keep."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mil2onnx.evaluation.comparison import Comparison, compare
from mil2onnx.evaluation.sides import Side
from mil2onnx.mil.program import Operation
from mil2onnx.mil.types import Array
from mil2onnx.passes.masks import MASKED_IN_FP16

_VALUES_AT_ONCE = 256  # Each batch costs a load, and all of a large model's would not fit in memory.


@dataclass(frozen=True)
class Divergence:
    op: str
    name: str
    place: str
    comparison: Comparison


def first_divergence(
    ours: Side, reference: Side, feeds: Mapping[str, Array], ops: Mapping[str, Operation], min_snr: float
) -> Divergence | None:
    """`ops` has the op that gives each MIL value, where the source is at hand."""
    names = reference.values_shared_with(ours)
    for start in range(0, len(names), _VALUES_AT_ONCE):
        batch = names[start : start + _VALUES_AT_ONCE]
        actual, expected = ours.probe(feeds, batch), reference.probe(feeds, batch)
        for name in batch:
            comparison = compare(name, *_without_masked(actual[name], expected[name]), min_snr)
            if comparison.passed:
                continue
            if name in ops:
                return Divergence(ops[name].kind, name, ops[name].place, comparison)
            node = reference.makers[name]
            return Divergence(node.source_op or node.op, name, f"node '{node.name}'", comparison)
    return None


def _without_masked(got: Array, want: Array) -> tuple[Array, Array]:
    """Each precision has its own number for a masked score."""
    if got.dtype.kind != "f" or got.shape != want.shape:
        return got, want
    is_masked = (got <= MASKED_IN_FP16 / 2) & (want <= MASKED_IN_FP16 / 2)
    return np.where(is_masked, 0, got), np.where(is_masked, 0, want)
