"""Opens a text model so that it takes short texts, and several at a time, where it can."""

from collections.abc import Mapping
from typing import Any

from mil2onnx.options import Progress
from mil2onnx.session import Session
from mil2onnx.tasks.reshaping import reshaped_sessions
from mil2onnx.tasks.text.inputs import long_axes

# Best first. Neither option changes a text's result, and a model that cannot take one refuses it.
_RESHAPINGS = ({"length": "any", "batch": "any"}, {"length": "any"}, {"batch": "any"})


def open_session(
    model: Any, ep: str, progress: Progress | None, keywords: Mapping[str, Any], *, may_reshape: bool
) -> Session:
    keywords = {**keywords, "progress": progress}
    for session in reshaped_sessions(model, ep, keywords, _RESHAPINGS if may_reshape else ()):
        # A model that has a batch of its own would gain a second one.
        if all(len(long_axes(port)) <= 2 for port in session.interface.inputs if port.table_rows):
            return session
        session.close()
    return Session(model, ep, **keywords)
