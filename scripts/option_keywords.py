"""Writes the types of the options' keywords for editors: python -m scripts.option_keywords"""

import re
from pathlib import Path

from mil2onnx import keywords

STUB = Path(__file__).parents[1] / "mil2onnx/keywords.pyi"
_HEAD = """\
# Generated from options.py by: python -m scripts.option_keywords

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TypedDict
"""


def stub() -> str:
    """Each class adds its keywords to those of the one before."""
    lines, base, inherited = [_HEAD], "TypedDict", {}
    for name in ("ConvertKeywords", "EvaluationKeywords", "SessionKeywords", "TextKeywords"):
        kinds = getattr(keywords, name).__annotations__
        lines.append(f"class {name}({base}, total=False):")
        lines += [f"    {key}: {kind}" for key, kind in kinds.items() if key not in inherited]
        lines.append("")
        base, inherited = name, kinds
    return re.sub(r"\b(?:collections\.abc|os)\.(?=[A-Z])", "", "\n".join(lines))


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
