"""Chooses the next token from a model's scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.types import Array
from mil2onnx.options import ReplyOptions


def with_model_defaults(given: ReplyOptions, settings: Mapping[str, Any]) -> ReplyOptions:
    """Fills what the user left open from the model's generation settings, as transformers reads them."""
    samples = settings.get("do_sample") or any(x is not None for x in (given.top_p, given.top_k, given.seed))
    names = "temperature", "top_p", "top_k", "repetition_penalty"
    try:
        own = ReplyOptions.from_keywords({name: settings.get(name) for name in names})
    except Mil2OnnxError as error:
        raise Mil2OnnxError(f"the model's generation settings are damaged: {error}") from None
    if not samples or own.temperature is None:
        own = replace(own, temperature=1.0 if samples else 0.0)
    return replace(given, **{name: getattr(own, name) for name in names if getattr(given, name) is None})


def choose(scores: Array, text: Sequence[int], options: ReplyOptions, random: np.random.Generator) -> int:
    """The token that follows `text`. The steps come in transformers' order."""
    if (penalty := options.repetition_penalty or 1) != 1:
        scores, seen = scores.copy(), np.unique(text)
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
    if not options.temperature:
        return int(scores.argmax())
    tokens = np.arange(len(scores))
    if options.top_k and options.top_k < len(scores):
        tokens = np.flatnonzero(scores >= np.partition(scores, -options.top_k)[-options.top_k])
    with np.errstate(over="ignore"):
        weights = np.exp((scores[tokens].astype(np.float64) - scores.max()) / options.temperature)
    if options.top_p is not None and options.top_p < 1:
        kept = _nucleus(weights / weights.sum(), options.top_p)
        tokens, weights = tokens[kept], weights[kept]
    totals = weights.cumsum()
    return int(tokens[totals.searchsorted(random.random() * totals[-1], "right")])


def _nucleus(chances: Array, share: float) -> Array:
    """The places of the fewest chances that add up to `share`."""
    # Those below this floor cannot add up to the rest, so only the few above it need to be sorted.
    likely = np.flatnonzero(chances >= min((1 - share) / len(chances), chances.max()))
    likely = likely[np.argsort(-chances[likely], kind="stable")]
    return likely[: chances[likely].cumsum().searchsorted(share) + 1]
