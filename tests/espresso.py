"""Writes compiled NeuralNetworks for tests, in the layout that real ones have."""

import json
import struct
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from tests.examples import coremldata
from tests.programs import normal
from tests.specifications import array, message, model

_NETWORK, _CLASSIFIER = 500, 403
X = normal(4, 6, 6)
KERNEL, BIAS = normal(6, 2, 3, 2).astype(np.float16).astype(np.float32), normal(6)
CONVOLUTION = {
    "type": "convolution",
    "K": 4,
    "C": 6,
    "Ny": 3,
    "Nx": 2,
    "n_groups": 2,
    "n_parallel": 1,
    "blob_weights": KERNEL,
    "has_biases": 1,
    "blob_biases": BIAS,
}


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


def write_espresso(
    parent, layers, shapes, inputs=None, outputs=None, labels=None, name="m.mlmodelc", exact=False, **net
):
    """An array in a layer goes to the weights file, and a key whose value is None is left out.

    Each of `shapes` ends in (k, h, w), and with `exact` its length is its stated rank. The first blob is the
    input, and the last is the output.
    """
    blobs = []

    def stored(value):
        if isinstance(value, dict):
            return {key: stored(each) for key, each in value.items() if each is not None}
        if not isinstance(value, np.ndarray):
            return value
        blobs.append(value.tobytes())
        return len(blobs)

    layers = [stored(layer) for layer in layers]
    sizes = {blob: dict(zip(("w", "h", "k", "n", "seq"), shape[::-1])) for blob, shape in shapes.items()}
    if exact:
        sizes = {blob: {**each, "_rank": len(each)} for blob, each in sizes.items()}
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


def one_layer(folder, layer, shape, **files):
    return write_espresso(folder, [{"bottom": "x", "top": "y", **layer}], {"x": X.shape, "y": shape}, **files)


def convolved(left, right, top, bottom, stride=1, kernel=KERNEL, **options):
    padded = functional.pad(torch.tensor(X), (left, right, top, bottom))
    return functional.conv2d(
        padded, torch.tensor(kernel), torch.tensor(BIAS), stride, groups=2, **options
    ).numpy()
