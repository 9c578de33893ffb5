"""Finds the inputs of a rank-5 network that are meant as sequences. Nothing in a model declares that."""

from collections.abc import Iterable
from typing import Any

_RECURRENT = ("simpleRecurrent", "gru", "uniDirectionalLSTM", "biDirectionalLSTM")
_HEIGHT, _WIDTH = 2, 3  # In a permute layer.


def sequence_blobs(layers: Iterable[Any]) -> tuple[set[str], set[str]]:
    """The blobs whose steps reach a recurrent layer, and those whose steps get laid along a row or column.

    Keras models do the second before a 1-D convolution, a pool or a flatten.
    """
    recurring: set[str] = set()
    laid_out: set[str] = set()
    for layer in reversed(list(layers)):
        kind = layer.WhichOneof("layer")
        first_axis = next(iter(layer.permute.axis), 0)
        if kind in _RECURRENT:
            recurring.update(layer.input[:1])  # The others are state.
        elif first_axis in (_HEIGHT, _WIDTH):
            laid_out.update(layer.input)
        elif not (first_axis or kind == "sequenceRepeat" or len(layer.reshape.targetShape) == 4):
            # Those three make steps of their own. Any other layer passes on the steps that it is given.
            for found in (recurring, laid_out):
                if not found.isdisjoint(layer.output):
                    found.update(layer.input)
    return recurring, laid_out
