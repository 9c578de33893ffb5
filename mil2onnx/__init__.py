"""Convert Apple Core ML models to ONNX, and run them."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

# In a checkout, `opsets` and `cli` lie beside this folder, where only the installed package finds them.
__path__ = pkgutil.extend_path(__path__, __name__)

from mil2onnx.errors import Mil2OnnxError, Mil2OnnxWarning, OptionError, SeveralModelsError, VerificationError
from mil2onnx.stopping import stop_on_signals
from mil2onnx.version import __version__

if TYPE_CHECKING:
    from mil2onnx.api import *
    from mil2onnx.graph.nodes import Tensor
    from mil2onnx.opsets import Builder, lowers
    from mil2onnx.session import Result, Session
    from mil2onnx.tasks.chat.conversation import Chat
    from mil2onnx.tasks.speech.transcriber import Transcriber
    from mil2onnx.tasks.text.encoder import TextEncoder

# These are loaded on first use, so that `mil2onnx --help` does not wait for NumPy. The rest are in `api`.
_HOMES = {
    "Builder": "opsets",
    "Chat": "tasks.chat.conversation",
    "Result": "session",
    "Session": "session",
    "Tensor": "graph.nodes",
    "Transcriber": "tasks.speech.transcriber",
    "TextEncoder": "tasks.text.encoder",
    "lowers": "opsets",
}

__all__ = [
    "Builder",
    "Chat",
    "Mil2OnnxError",
    "Mil2OnnxWarning",
    "OptionError",
    "Result",
    "Session",
    "SeveralModelsError",
    "Tensor",
    "TextEncoder",
    "Transcriber",
    "VerificationError",
    "__version__",
    "bench",
    "cache_dir",
    "chat",
    "clear_cache",
    "convert",
    "convert_many",
    "inspect",
    "inspect_many",
    "lowers",
    "providers",
    "rules",
    "run",
    "run_text",
    "selftest",
    "stop_on_signals",
    "to_model",
    "transcribe",
    "verify",
]

if not TYPE_CHECKING:  # Or editors would take any name for one of ours.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'mil2onnx' has no attribute '{name}'")
        return getattr(importlib.import_module(f"mil2onnx.{_HOMES.get(name, 'api')}"), name)
