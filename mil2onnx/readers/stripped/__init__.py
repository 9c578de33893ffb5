"""Type recovery for MIL text from which every `<...>` was stripped as HTML."""

from mil2onnx.readers.stripped.recovery import recover_program

__all__ = ["recover_program"]
