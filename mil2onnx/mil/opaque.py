"""Stages that cannot convert. They stay in the model, so that it can be inspected or cut around them."""

from collections import Counter
from dataclasses import dataclass

from mil2onnx.mil.program import Block

OPAQUE_PREFIX = "opaque."  # The kind of such a stage's one op is this, then Apple's name for its type.


@dataclass(frozen=True)
class Opaque:
    """The `params` of the op that stands for a stage that cannot convert."""

    refusal: str
    stored_bytes: int = 0  # What it has learnt, so far as that is in the file.


def opaque_parameter_sizes(block: Block) -> Counter[str]:
    params = (operation.params for operation in block.operations)
    return Counter({"parameters": sum(each.stored_bytes for each in params if isinstance(each, Opaque))})
