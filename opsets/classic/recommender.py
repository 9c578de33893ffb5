"""The item similarity recommender."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F64, I32, I64, Tensor
from mil2onnx.mil.keys import item_ids

from ..builder import Builder
from ..registry import lowers
from ..selection import ranked
from .categories import positions
from .values import as_result, doubles


@lowers("classic.itemSimilarityRecommender")
def item_similarity_recommender(
    b: Builder,
    ratings: Tensor | None = None,
    items: Tensor | None = None,
    count: Tensor | None = None,
    restriction: Tensor | None = None,
    exclusion: Tensor | None = None,
) -> list[Tensor]:
    """Ranks the items. `ratings` is NaN for an unrated item, and a plain list of `items` rates each 1."""
    params = b.operation.params
    ids = item_ids(params)
    if items is not None:
        ratings = b.Where(_is_listed(b, items, ids), b.constant(1, F64), math.nan)
    if ratings is None:
        raise Mil2OnnxError("it has no input for the items")
    is_rated = b.Not(b.IsNaN(ratings))
    scores = _scores(b, doubles(b, ratings), is_rated, len(ids))
    is_allowed = b.Not(_listed_or(b, exclusion, ids, is_rated))
    is_allowed = b.And(is_allowed, _listed_or(b, restriction, ids, b.constant(True)))

    _, order = ranked(b, scores, len(ids), 0)
    best = b.Gather(order, b.Squeeze(b.NonZero(b.Gather(is_allowed, order)), [0]))
    if count is not None:
        best = b.Slice(best, [0], b.Max(b.reshape(b.cast(count, I64), [1]), 0), [0])
    results = {
        params.recommendedItemListOutputFeatureName: b.Gather(b.constant(ids), best),
        params.recommendedItemScoreOutputFeatureName: b.Where(_marked(b, best, len(ids)), scores, math.nan),
    }
    for variable in b.operation.outputs:
        if variable.name not in results:
            raise Mil2OnnxError(f"'{printable(variable.name)}' is neither its list of items nor their scores")
    return [as_result(b, results[x.name], index) for index, x in enumerate(b.operation.outputs)]


def _scores(b: Builder, ratings: Tensor, is_rated: Tensor, count: int) -> Tensor:
    """For each item k, the sum of similarity(k, i) * (rating(i) - shift(k)) over the rated items i."""
    entries = b.operation.params.itemItemSimilarities
    links = [(entry.itemId, x.itemId, x.similarityScore) for entry in entries for x in entry.similarItemList]
    if not links:
        return b.full([count], 0, F64)
    sources, targets, similarities = zip(*links)
    if max(*targets, *(entry.itemId for entry in entries)) >= count:
        raise Mil2OnnxError(f"it refers to more items than the {count} that it names")
    dims.same(ratings.size, count, "the numbers of ratings and of items")
    shifts = np.zeros(count)
    for entry in entries:
        shifts[entry.itemId] = entry.itemScoreAdjustment
    rated, similar = b.constant(sources, I32), b.constant(targets, I32)
    terms = b.Mul(b.Sub(b.Gather(ratings, rated), b.Gather(shifts, similar)), np.array(similarities))
    terms = b.Where(b.Gather(is_rated, rated), terms, 0)
    return b.ScatterElements(b.full([count], 0, F64), similar, terms, reduction="add")


def _marked(b: Builder, places: Tensor, count: int) -> Tensor:
    """True at each of the places. A place of `count` is ignored."""
    marks = b.ScatterElements(b.full([count + 1], 0, I32), places, b.full(places.shape, 1, I32))
    return b.Greater(b.slice(marks, 0, 0, count), 0)


def _is_listed(b: Builder, items: Tensor, ids: Sequence[Any]) -> Tensor:
    return _marked(b, positions(b, items, ids), len(ids))


def _listed_or(b: Builder, items: Tensor | None, ids: Sequence[Any], otherwise: Tensor) -> Tensor:
    """For each id, whether `items` lists it; or `otherwise` if the list is absent or empty."""
    if items is None:
        return otherwise
    is_empty = b.Equal(b.tensor(items.size, I64), 0)
    return b.Or(_is_listed(b, items, ids), b.And(is_empty, otherwise))
