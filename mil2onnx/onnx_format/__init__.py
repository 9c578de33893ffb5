"""What the writer of an ONNX file and its readers agree on. Nothing here imports the `onnx` package."""
