"""What `inspect` reports as a classic model's weights."""

from collections import Counter

from mil2onnx.mil.program import Block


def classic_parameter_sizes(block: Block) -> Counter[str]:
    """The bytes of a classic model's parameters. They mix doubles, indices and names, so have no type."""
    ops = (operation for operation in block.operations if operation.kind.startswith("classic."))
    return Counter({"parameters": sum(operation.params.ByteSize() for operation in ops)})
