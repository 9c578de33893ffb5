"""Espresso, the compiled form of a NeuralNetwork. It is turned back into Apple's message for one.

The format is undocumented, so a layer converts only if evidence settles its meaning. Each module's docstring
gives that evidence, which is of these kinds:

- Pair: a real model and its compiled form give the same outputs. Where weights differ or are missing, the two
  have the same layer in the same place.
- Probe: `docs/ESPRESSO_VOCABULARY.md` in MidasMulli/beefface, made by compiling and running models on a Mac.
- Port: the PyTorch reader of Espresso in QCut's research notes, whose authors compared it with Core ML.
- Real model: a public model makes sense under this reading only.
- Shapes: `model.espresso.shape` admits only this reading.
"""

from mil2onnx.readers.espresso.network import read_espresso

__all__ = ["read_espresso"]
