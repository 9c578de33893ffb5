"""Convert Apple Core ML models to ONNX, and run them."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

# In a checkout, `opsets` and `cli` lie beside this folder, where only the installed package finds them.
__path__ = pkgutil.extend_path(__path__, __name__)

from mil2onnx.errors import Mil2OnnxError, Mil2OnnxWarning
from mil2onnx.version import __version__

if TYPE_CHECKING:
    from mil2onnx.cache.locations import cache_dir
    from mil2onnx.conversion import convert, to_model
    from mil2onnx.evaluation.benchmarking import bench
    from mil2onnx.evaluation.inspection import inspect
    from mil2onnx.evaluation.verification import verify
    from mil2onnx.graph.nodes import Tensor
    from mil2onnx.opsets import Builder, lowers
    from mil2onnx.runtime.eviction import clear_cache
    from mil2onnx.selftesting import selftest
    from mil2onnx.session import Session

# Loaded on first use, so that `mil2onnx --help` does not wait for NumPy and ONNX.
_HOMES = {
    "Builder": "opsets",
    "Session": "session",
    "Tensor": "graph.nodes",
    "bench": "evaluation.benchmarking",
    "cache_dir": "cache.locations",
    "clear_cache": "runtime.eviction",
    "convert": "conversion",
    "inspect": "evaluation.inspection",
    "lowers": "opsets",
    "selftest": "selftesting",
    "to_model": "conversion",
    "verify": "evaluation.verification",
}

__all__ = [
    "Builder",
    "Mil2OnnxError",
    "Mil2OnnxWarning",
    "Session",
    "Tensor",
    "__version__",
    "bench",
    "cache_dir",
    "clear_cache",
    "convert",
    "inspect",
    "lowers",
    "selftest",
    "to_model",
    "verify",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'mil2onnx' has no attribute '{name}'")
    return getattr(importlib.import_module(f"mil2onnx.{_HOMES[name]}"), name)
