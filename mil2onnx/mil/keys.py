"""The keys of a classic model's dictionaries. A few bytes of a file can ask for any number of them."""

from collections.abc import Iterable
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.model import Stage


def require_few_keys(count: int) -> None:
    if count > limits.DICTIONARY_KEYS:
        raise Mil2OnnxError(f"dictionaries have {count:,} keys, over the limit of {limits.DICTIONARY_KEYS:,}")


def within_key_limit(stages: Iterable[Stage]) -> list[Stage]:
    """Lists the stages, and fails as soon as they have too many keys, before more are made."""
    taken, count = [], 0
    for stage in stages:
        signature = stage.description.signature("")
        count += sum(len(x.keys or x.categories) for x in (*signature.inputs, *signature.outputs))
        require_few_keys(count)
        taken.append(stage)
    return taken


def item_ids(recommender: Any) -> tuple[Any, ...]:
    """A recommender's items. Those that have no names are numbered from 0."""
    if named := recommender.itemStringIds.vector or recommender.itemInt64Ids.vector:
        return tuple(named)
    entries = recommender.itemItemSimilarities
    count = 1 + max((x.itemId for entry in entries for x in (entry, *entry.similarItemList)), default=-1)
    require_few_keys(count)
    return tuple(range(count))
