"""A function for each type of Espresso layer, by family. Importing this registers them."""

from . import dense, elementwise, images, indexing, normalization, recurrent, reduction, shaping, windows

__all__ = [
    "dense",
    "elementwise",
    "images",
    "indexing",
    "normalization",
    "recurrent",
    "reduction",
    "shaping",
    "windows",
]
