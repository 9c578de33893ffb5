"""The metadata that Ultralytics' loaders, and programs written after them, look for in an ONNX file."""

import ast
import warnings

from mil2onnx.interface import Interface

# Some of those loaders pass these values to `eval`, so a model may put only literals there.
_LITERAL_KEYS = ("args", "batch", "channels", "end2end", "imgsz", "kpt_names", "kpt_shape", "names", "stride")
_LONGEST_LITERAL = 1 << 20  # Characters.


def ultralytics_metadata(interface: Interface) -> dict[str, str]:
    given = interface.user_metadata
    found = {key: given[key] for key in _LITERAL_KEYS if key in given and _is_literal(given[key])}
    if "task" in given:
        found["task"] = given["task"]
    images = [port for port in interface.inputs if port.color]
    if "batch" in found and images and isinstance(images[0].shape[0], int):
        found["batch"] = str(images[0].shape[0])  # --batch may have changed it.
    return found


def _is_literal(text: str) -> bool:
    """It is only parsed."""
    if len(text) > _LONGEST_LITERAL:
        return False
    allowed = ast.Constant | ast.Dict | ast.List | ast.Tuple | ast.UnaryOp | ast.USub | ast.Load
    try:
        with warnings.catch_warnings(action="ignore"):
            return all(isinstance(node, allowed) for node in ast.walk(ast.parse(text, mode="eval").body))
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return False
