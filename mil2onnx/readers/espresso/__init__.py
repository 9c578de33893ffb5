"""Espresso, the compiled form of a NeuralNetwork. It is turned back into Apple's message for one.

The format is undocumented. A meaning counts as known if real models or a probe show it.
Anything else is refused. docs/reference/espresso.md gives the evidence for each.
"""

from mil2onnx.readers.espresso.network import read_espresso

__all__ = ["read_espresso"]
