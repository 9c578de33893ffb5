"""Espresso, the compiled form of a NeuralNetwork. It is turned back into Apple's message for one.

The format is undocumented. A meaning counts as known if a real model and its compiled form show it. A
likely one is a guess, which gets a notice, and anything else is refused.
"""

from mil2onnx.readers.espresso.network import read_espresso

__all__ = ["read_espresso"]
