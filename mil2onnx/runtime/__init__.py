"""Running ONNX models: providers, inputs and outputs, state, placement, comparison."""
