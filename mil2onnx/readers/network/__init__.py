"""NeuralNetwork models, with their classifiers and regressors, as functions of an op for each layer."""

from mil2onnx.readers.network.stage import NETWORK_TYPES, NetworkStage

__all__ = ["NETWORK_TYPES", "NetworkStage"]
