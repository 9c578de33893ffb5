"""The keys of dictionaries that a classic model does not list."""

from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError


def numbered_keys(count: int) -> range:
    """A file can ask for any number of these in a few bytes."""
    if count > limits.NUMBERED_KEYS:
        raise Mil2OnnxError(f"a dictionary has {count:,} keys, over the limit of {limits.NUMBERED_KEYS:,}")
    return range(count)


def item_ids(recommender: Any) -> tuple[Any, ...]:
    """Items that have no names are numbered from 0."""
    if named := recommender.itemStringIds.vector or recommender.itemInt64Ids.vector:
        return tuple(named)
    numbers = (
        x.itemId for entry in recommender.itemItemSimilarities for x in (entry, *entry.similarItemList)
    )
    return tuple(numbered_keys(1 + max(numbers, default=-1)))
