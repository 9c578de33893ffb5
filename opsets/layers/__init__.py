"""The layers of a NeuralNetwork, after Apple's NeuralNetwork.proto. Each calls the MIL ops' lowerings."""

import importlib
import pkgutil

# Importing a family registers its layers.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
