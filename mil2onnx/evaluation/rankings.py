"""Outputs that come from suppression or top-k, whose rows a rounding error can put in another order."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from mil2onnx.evaluation.sides import Side
from mil2onnx.mil.types import Array
from mil2onnx.placement.views import NodeView

_SUPPRESSION, _TOP_K = "NonMaxSuppression", "TopK"
_MOST_COMPARISONS = 1 << 32  # Of one element with another, which bounds the time that matching takes.


def has_suppression(side: Side) -> bool:
    return any(node.op == _SUPPRESSION for node in side.makers.values())


def suppression_inputs(ours: Side, reference: Side) -> list[str]:
    """The last values before each suppression that both sides have."""
    kept = [name for name, node in reference.makers.items() if node.op == _SUPPRESSION]
    return reference.steps_to(kept, set(reference.values_shared_with(ours)))[1] if kept else []


def in_matching_order(
    actual: Mapping[str, Array],
    expected: Mapping[str, Array],
    ours: Side,
    feeds: Mapping[str, Array],
    min_snr: float,
) -> dict[str, Array]:
    """Each ranked output with its rows put where the most similar expected rows are.

    Outputs of one ranking move together. Boxes may come in any order, but the rows of a top-k change places
    only where their scores are tied to within `min_snr`.
    """
    rankings = _last_rankings(ours)
    groups: dict[str, list[str]] = defaultdict(list)
    for name, array in expected.items():
        if name in rankings and array.shape == actual[name].shape and array.dtype.kind in "biuf":
            groups[rankings[name][0].result.name].append(name)
    all_scores = ours.probe(feeds, list(groups)) if groups else {}
    reordered: dict[str, Array] = {}
    for ranked, names in groups.items():
        top_k, is_suppressed = rankings[names[0]]
        axis = top_k.attributes.get("axis", -1) % all_scores[ranked].ndim
        scores = np.moveaxis(all_scores[ranked], axis, -1).astype(np.float64)
        if is_suppressed and scores.ndim == 1:  # A suppression stage ranks more boxes than it keeps.
            scores = np.zeros(actual[names[0]].shape[:1])
        slack = math.inf if is_suppressed else 10 ** (-min_snr / 20)
        reordered |= _reordered({name: (actual[name], expected[name]) for name in names}, scores, axis, slack)
    return reordered


def _last_rankings(side: Side) -> dict[str, tuple[NodeView, bool]]:
    """For each value that comes from a TopK: the last such node, and whether it passed a suppression."""
    position = {name: index for index, name in enumerate(side.makers)}
    suppressed: set[str] = set()
    last: dict[str, NodeView] = {}
    for name, node in side.makers.items():
        if node.op == "Shape":
            continue
        if node.op == _SUPPRESSION or not suppressed.isdisjoint(node.reads):
            suppressed.add(name)
        if node.op == _TOP_K:
            last[name] = node
        elif earlier := [last[read] for read in node.reads if read in last]:
            last[name] = max(earlier, key=lambda top_k: position[top_k.result.name])
    return {name: (top_k, name in suppressed) for name, top_k in last.items()}


def _row_axis(array: Array, scores: Array, ranked_axis: int) -> int | None:
    """The axis along which `array` has a row for each score, if it has one."""
    *lists, count = scores.shape
    fitting = [axis for axis, size in enumerate(array.shape) if size == count]
    # The ranked axis is the likeliest, and also serves for rows that were cut short or padded.
    for axis in sorted(fitting, key=lambda axis: axis != ranked_axis) or [ranked_axis]:
        others = array.shape[:axis] + array.shape[axis + 1 :]
        if axis < array.ndim and (math.prod(lists) == 1 or list(others[: len(lists)]) == lists):
            return axis
    return None


def _reordered(
    pairs: Mapping[str, tuple[Array, Array]], scores: Array, ranked_axis: int, slack: float
) -> dict[str, Array]:
    """The first array of each pair, with its rows in the order that best matches the second.

    `scores` has a list in its last axis for each sample. `slack` is relative to a list's largest score.
    """
    lists = math.prod(scores.shape[:-1])
    axes = {name: _row_axis(got, scores, ranked_axis) for name, (got, _) in pairs.items() if got.size}
    # As [rows, lists, elements of a row].
    rows = {
        name: [np.moveaxis(x, axis, 0).reshape(x.shape[axis], lists, -1) for x in pairs[name]]
        for name, axis in axes.items()
        if axis is not None
    }
    counts = {len(got) for got, _ in rows.values()}
    if len(counts) != 1 or max(counts) * sum(got.size for got, _ in rows.values()) > _MOST_COMPARISONS:
        return {}
    got, want = (np.concatenate(parts, axis=-1) for parts in zip(*(_scaled(*pair) for pair in rows.values())))
    lists_of_scores = scores.reshape(lists, -1)
    order = np.stack([_matching(got[:, i], want[:, i], lists_of_scores[i], slack) for i in range(lists)], 1)
    reordered = {}
    for name, (own, _) in rows.items():
        axis = axes[name] or 0
        rows_first = np.moveaxis(pairs[name][0], axis, 0).shape
        reordered[name] = np.moveaxis(own[order, np.arange(lists)].reshape(rows_first), 0, axis)
    return reordered


def _scaled(got: Array, want: Array) -> tuple[Array, Array]:
    """Both arrays over the largest wanted magnitude, so that outputs count alike in a row's distance."""
    got, want = (np.nan_to_num(x.astype(np.float64), nan=0, posinf=0, neginf=0) for x in (got, want))
    scale = np.abs(want).max() or 1
    return got / scale, want / scale


def _matching(got: Array, want: Array, scores: Array, slack: float) -> Array:
    """For each wanted row, the index of the nearest of our rows that is free and may go there."""
    scores = np.pad(np.nan_to_num(scores[: len(got)]), (0, max(len(got) - len(scores), 0)))
    reach = slack * (np.abs(scores).max() or 1)
    order, is_free = np.arange(len(got)), np.ones(len(got), bool)
    for place, row in enumerate(want):
        (allowed,) = np.nonzero(is_free & (np.abs(scores - scores[place]) <= reach))
        if not allowed.size:
            return np.arange(len(got))
        order[place] = allowed[np.square(got[allowed] - row).sum(axis=1).argmin()]
        is_free[order[place]] = False
    return order
