"""Core ML's custom layers, as the ops that they were before coremltools saved them."""

from dataclasses import replace

from mil2onnx.mil.program import Literal, Operation

_BOOKKEEPING = ("class_name", "input_order", "parameters", "weights", "description")


def as_named_op(operation: Operation) -> Operation:
    """A `custom_layer` under its class name, with the arguments that its author gave it."""
    if operation.kind != "custom_layer":
        return operation
    match operation.arguments.get("class_name"):
        case (Literal(data=data),) if data.size == 1:
            arguments = {k: v for k, v in operation.arguments.items() if k not in _BOOKKEEPING}
            return replace(operation, kind=str(data.item()), arguments=arguments)
    return operation
