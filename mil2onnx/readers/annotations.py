"""Tells the attributes that are an op's operands from those that only say something about it."""

from mil2onnx.opsets.registry import LOWERINGS


def is_annotation(op: str, attribute: str, is_container: bool) -> bool:
    """Whether an attribute cannot change the op's result. A container is a list, tuple or dictionary.

    MIL names its operands in lower case, and Apple's compiler its notes in camel case: `milId`,
    `SelectedBackend`. Any other number or string may be meant as an operand, so it is kept.
    """
    is_id = attribute.rpartition("_")[2] == "id"
    if attribute in ("name", "val") or not (is_container or is_id or attribute != attribute.lower()):
        return False
    return not any(attribute in lowering.parameters for lowering in LOWERINGS.get(op, {}).values())
