"""Writes the types of the options' keywords for editors: python -m scripts.option_keywords"""

import re
from pathlib import Path
from typing import is_typeddict

from mil2onnx import keywords

STUB = Path(__file__).parents[1] / "mil2onnx/keywords.pyi"
_HEAD = """\
# Generated from options.py by: python -m scripts.option_keywords

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TypedDict
"""


def stub() -> str:
    """Each class extends the largest earlier one whose keywords it has."""
    lines, written = [_HEAD], {"TypedDict": set()}
    for name, group in vars(keywords).items():
        if is_typeddict(group):
            kinds = group.__annotations__
            base = max(
                (each for each in written if written[each] <= kinds.keys()), key=lambda x: len(written[x])
            )
            lines.append(f"class {name}({base}, total=False):")
            lines += [f"    {key}: {kind}" for key, kind in kinds.items() if key not in written[base]]
            lines.append("")
            written[name] = set(kinds)
    return re.sub(r"\b(?:collections\.abc|os)\.(?=[A-Z])", "", "\n".join(lines))


if __name__ == "__main__":
    STUB.write_text(stub(), encoding="utf-8")
