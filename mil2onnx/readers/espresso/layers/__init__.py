"""A function for each type of Espresso layer, by family. Importing this registers them.

These are refused, for want of a fact:

- `general_slice`, `instancenorm_1d`, `one_hot`, `range`, `fill`, `nonzero` and `sequence_repeat`: their keys,
  or the layout of their results.
- `subnetworks`, `dynamic_quantize` and `dynamic_dequantize`: no app's model with them was found.
"""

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
