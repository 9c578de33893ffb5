"""Puts the files of a compiled network together as one stage."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, counted, listing, printable
from mil2onnx.mil.model import Feature, Model
from mil2onnx.mil.shapes import shape_text
from mil2onnx.readers import schema
from mil2onnx.readers.coremldata import CompiledData
from mil2onnx.readers.espresso.layers import BlobShape, Layer
from mil2onnx.readers.espresso.preprocessing import image_scaler
from mil2onnx.readers.espresso.records import Cursor, Record, WeightBlobs
from mil2onnx.readers.folder import Folder
from mil2onnx.readers.network import NETWORK_TYPES, NetworkStage

_NET, _SHAPE, _WEIGHTS = "model.espresso.net", "model.espresso.shape", "model.espresso.weights"
_STRING_LABELS, _INTEGER_LABELS = 100, 101
_MOST_SHOWN = 40


def read_espresso(folder: Folder, compiled: CompiledData) -> Model:
    if compiled.kind not in NETWORK_TYPES:
        raise Mil2OnnxError(f"{folder.path} holds an Espresso network, but is described as a {compiled.kind}")
    model = schema.message_class("Model")(description=compiled.description_message, **{compiled.kind: {}})
    network, inputs = getattr(model, compiled.kind), compiled.description.signature("").inputs
    if compiled.kind == "neuralNetworkClassifier":
        _read_labels(network, Cursor(compiled.rest, str(folder.path / "coremldata.bin")))
    net, shape_file = folder.read_json(_NET), folder.read_json(_SHAPE)
    weights = WeightBlobs(folder.read(_WEIGHTS, limits.PROTOBUF_BYTES), str(folder.path / _WEIGHTS))
    try:
        entries, transforms = _contents(Record(net, _NET))
        shapes = _blob_shapes(Record(shape_file, _SHAPE))
        layers = _translated(entries, lambda entry: Layer(entry, network, weights, shapes))
        for feature in inputs:
            try:
                _check_input(feature, shapes)
                if feature.color:
                    scaler = image_scaler(feature, transforms, folder)
                    network.preprocessing.add(featureName=feature.name, scaler=scaler)
            except Mil2OnnxError as error:
                raise Mil2OnnxError(f"input '{printable(feature.name)}': {error}") from None
        transforms.require_all_read()
    except Mil2OnnxError as error:
        raise Mil2OnnxError(f"{folder.path}, a compiled NeuralNetwork (Espresso): {error}") from None

    notices = []
    is_flexible = any(feature.shape.ranges or feature.shape.enumerated for feature in inputs)
    if is_flexible:
        notices.append(f"the model's sizes are flexible, so only channel counts are checked against {_SHAPE}")
    stage = NetworkStage(model, _NET, _checked_shapes(layers, shapes, is_flexible))
    return Model([stage], compiled.description, notices=notices)


def _contents(net: Record) -> tuple[list[Any], Record]:
    """The layers, and the preprocessing of each image."""
    net.choice("format_version", 200)
    entries, transforms = net.take("layers"), Record(net.take("transform_params", {}), "transform_params")
    net.ignore("storage", "analyses", "properties", "metadata_in_weights")  # No layer depends on them.
    net.require_all_read()
    if not isinstance(entries, list):
        raise Mil2OnnxError(f"{_NET} has no list of layers")
    return entries, transforms


def _blob_shapes(file: Record) -> dict[str, BlobShape]:
    entries = file.take("layer_shapes")
    if not isinstance(entries, dict):
        raise Mil2OnnxError(f"{_SHAPE} has no layer_shapes")
    records = {name: Record(entry, f"a shape in {_SHAPE}") for name, entry in entries.items()}
    return {
        name: BlobShape(*(record.integer(axis, default=1) for axis in BlobShape._fields))
        for name, record in records.items()
    }


def _translated(entries: list[Any], layer_of: Callable[[Any], Layer]) -> list[Layer]:
    """Goes on after a failure, so that one run names all that is not understood."""
    layers, counts = [], Counter[str]()
    first_names: dict[str, str] = {}
    for entry in entries:
        layers.append(layer := layer_of(entry))
        try:
            layer.translate()
        except Mil2OnnxError as error:
            problem = f"{printable(layer.type)}: {error}"
            first_names.setdefault(problem, printable(layer.name))
            counts[problem] += 1
    if not counts:
        return layers
    lines = [
        f"{problem} ({counted(n, 'layer')}, first '{first_names[problem]}')" for problem, n in counts.items()
    ]
    cure = f"cannot convert {counted(counts.total(), 'layer')}; convert the .mlmodel instead if you have it:"
    raise Mil2OnnxError("\n  ".join([cure, *lines[:_MOST_SHOWN]]))


def _check_input(feature: Feature, shapes: Mapping[str, BlobShape]) -> None:
    declared = feature.shape.default or (1,)
    declared = (*declared, 1, 1) if len(declared) == 1 else declared
    if feature.name in shapes and shapes[feature.name] != (1,) * (5 - len(declared)) + declared:
        raise Mil2OnnxError(
            f"it is described as {shape_text(feature.shape.default or ())}, but {_SHAPE} has "
            f"{listing(f'{axis} {size}' for axis, size in shapes[feature.name]._asdict().items())}"
        )


def _checked_shapes(
    layers: list[Layer], shapes: Mapping[str, BlobShape], is_flexible: bool
) -> dict[str, tuple[int | None, ...]]:
    """The file has the shapes for the default inputs. None stands for a size that other inputs change."""
    if is_flexible:
        with_weights = (layer.top for layer in layers if layer.type in ("convolution", "inner_product"))
        return {name: (None, None, shapes[name].k, None, None) for name in with_weights}
    # `shapes` can give a sequence or a batch.
    return {name: (*(None if n == 1 else n for n in shape[:2]), *shape[2:]) for name, shape in shapes.items()}


def _read_labels(classifier: Any, cursor: Cursor) -> None:
    """They follow the description, after the model's type once more."""
    _, kind, count = cursor.count(), cursor.count(), cursor.count()
    if kind == _STRING_LABELS:
        classifier.stringClassLabels.vector.extend([cursor.text() for _ in range(count)])
    elif kind == _INTEGER_LABELS:
        classifier.int64ClassLabels.vector.extend([cursor.integer() for _ in range(count)])
    else:
        raise Mil2OnnxError("the Espresso classifier has no class labels")
    classifier.labelProbabilityLayerName = cursor.text()
