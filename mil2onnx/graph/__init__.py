"""The ONNX graph under construction. Every tensor knows its type and its shape, symbolic or not."""
