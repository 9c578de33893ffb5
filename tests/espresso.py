"""Writes compiled NeuralNetworks for tests, in the layout that real ones have."""

import json
import struct
from pathlib import Path

import numpy as np

from tests.examples import coremldata
from tests.specifications import array, message, model

_NETWORK, _CLASSIFIER = 500, 403


def _counted(data):
    return struct.pack("<Q", len(data)) + data


def compile_header(field_number, inputs, outputs, **names):
    """The start of a coremldata.bin."""
    specification = model("identity", inputs, outputs)
    specification["description"] |= names
    return coremldata(field_number, message(specification).description)


def _coremldata(inputs, outputs, labels):
    if labels is None:
        return compile_header(_NETWORK, inputs, outputs)
    header = compile_header(_CLASSIFIER, inputs, outputs, predictedFeatureName=next(iter(outputs)))
    are_strings = isinstance(labels[0], str)
    entries = (_counted(label.encode()) if are_strings else struct.pack("<q", label) for label in labels)
    counts = struct.pack("<3Q", _CLASSIFIER, 100 if are_strings else 101, len(labels))
    return header + counts + b"".join(entries) + _counted(b"")


def write_espresso(parent, layers, shapes, inputs=None, outputs=None, labels=None, name="m.mlmodelc", **net):
    """An array in a layer goes to the weights file, and a key whose value is None is left out.

    Each of `shapes` ends in (k, h, w). The first blob is the input, and the last is the output.
    """
    blobs = []

    def stored(value):
        if not isinstance(value, np.ndarray):
            return value
        blobs.append(value.tobytes())
        return len(blobs)

    layers = [{key: stored(value) for key, value in layer.items() if value is not None} for layer in layers]
    sizes = {blob: dict(zip(("w", "h", "k", "n", "seq"), shape[::-1])) for blob, shape in shapes.items()}
    first, *_, last = shapes
    table = b"".join(struct.pack("<QQ", number, len(blob)) for number, blob in enumerate(blobs, 1))
    files = {
        "model.espresso.net": json.dumps({"format_version": 200, "layers": layers, **net}).encode(),
        "model.espresso.shape": json.dumps({"layer_shapes": sizes}).encode(),
        "model.espresso.weights": struct.pack("<Q", len(blobs)) + table + b"".join(blobs),
        "coremldata.bin": _coremldata(
            inputs or {first: array(*shapes[first])}, outputs or {last: array(*shapes[last][-3:])}, labels
        ),
    }
    folder = Path(parent, name)
    folder.mkdir(parents=True)
    for file, data in files.items():
        (folder / file).write_bytes(data)
    return folder
