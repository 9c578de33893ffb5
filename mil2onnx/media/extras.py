"""Libraries that only one kind of file needs."""

import importlib
from types import ModuleType

from mil2onnx.errors import Mil2OnnxError


def import_extra(module: str, package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:  # An OSError is a missing shared library.
        raise Mil2OnnxError(f"{purpose} needs a library ({error}):\n  pip install {package}") from error
