"""Opens a text model so that it takes short texts, and several at a time, where it can."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mil2onnx.errors import Mil2OnnxError, Mil2OnnxWarning
from mil2onnx.options import Progress, SessionOptions
from mil2onnx.runnable.in_memory import is_onnx_model
from mil2onnx.runtime import providers
from mil2onnx.session import Session
from mil2onnx.sources.finding import is_onnx
from mil2onnx.tasks.text.inputs import long_axes

# Best first. Neither option changes a text's result, and a model that cannot take one refuses it.
_RESHAPINGS = ({"length": "any", "batch": "any"}, {"length": "any"}, {"batch": "any"})
_NOTICES_OF_RESHAPING = r".*(`length`|`batch`|the batch|its batch|over the samples)"


def open_session(
    model: Any, ep: str, progress: Progress | None, keywords: Mapping[str, Any], *, may_reshape: bool
) -> Session:
    if may_reshape and _is_source(model) and _leaves_shapes_open(ep, keywords):
        for reshaping in _RESHAPINGS:
            with suppress(Mil2OnnxError), warnings.catch_warnings():
                # The user did not ask for these options, so what they did is of no interest.
                warnings.filterwarnings("ignore", _NOTICES_OF_RESHAPING, Mil2OnnxWarning)
                session = Session(model, ep, progress=progress, **{**keywords, **reshaping})
                # A model that has a batch of its own would gain a second one.
                if all(len(long_axes(port)) <= 2 for port in session.interface.inputs if port.table_rows):
                    return session
                session.close()
    return Session(model, ep, progress=progress, **keywords)


def _is_source(model: Any) -> bool:
    return not (is_onnx(Path(model)) if isinstance(model, str | os.PathLike) else is_onnx_model(model))


def _leaves_shapes_open(ep: str, keywords: Mapping[str, Any]) -> bool:
    """Whether the user has chosen no shapes, and the provider does not compile anew for each."""
    if any(keywords.get(name) for name in ("shapes", "batch", "length")):
        return False
    return not providers.candidates(ep, SessionOptions.from_keywords(keywords))[0].needs_fixed_shapes
