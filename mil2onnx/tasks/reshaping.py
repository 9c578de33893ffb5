"""Opens a model with the options that spare it work, such as `length`, where it can take them."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mil2onnx.errors import Mil2OnnxError, Mil2OnnxWarning
from mil2onnx.options import SessionOptions
from mil2onnx.runnable.in_memory import is_onnx_model
from mil2onnx.runtime import providers
from mil2onnx.session import Session
from mil2onnx.sources.finding import is_onnx

_NOTICES_OF_RESHAPING = r".*(`length`|`batch`|the batch|its batch|over the samples)"


def reshaped_sessions(
    model: Any, ep: str, keywords: Mapping[str, Any], reshapings: Iterable[Mapping[str, str]]
) -> Iterator[Session]:
    """A session for each of these sets of options that the model takes, if its shapes are ours to choose."""
    for reshaping in reshapings if _is_source(model) and _leaves_shapes_open(ep, keywords) else ():
        session = None
        with suppress(Mil2OnnxError), warnings.catch_warnings():
            # The user did not ask for these options, so what they did is of no interest.
            warnings.filterwarnings("ignore", _NOTICES_OF_RESHAPING, Mil2OnnxWarning)
            session = Session(model, ep, **{**keywords, **reshaping})
        if session:
            yield session


def _is_source(model: Any) -> bool:
    return not (is_onnx(Path(model)) if isinstance(model, str | os.PathLike) else is_onnx_model(model))


def _leaves_shapes_open(ep: str, keywords: Mapping[str, Any]) -> bool:
    """Whether the user has chosen no shapes, and the provider does not compile anew for each."""
    if any(keywords.get(name) for name in ("shapes", "batch", "length")):
        return False
    return not providers.candidates(ep, SessionOptions.from_keywords(keywords))[0].needs_fixed_shapes
