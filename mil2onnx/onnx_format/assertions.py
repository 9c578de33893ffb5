"""The name of a node that makes a run fail on purpose, by which ONNX Runtime's error says why."""

import re

NODE_NAME = "assertion failed: {}"
_IN_ERROR = re.compile(f"Name:'{NODE_NAME.format('(.*?)')}(?:_[0-9]+)?' Status")


def complaint_in(error: str) -> str | None:
    """What a failed assertion says, if that is what ONNX Runtime's error is about."""
    found = _IN_ERROR.search(error)
    return found[1] if found else None
