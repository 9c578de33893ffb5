"""Puts the files of a compiled network together as one stage."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from mil2onnx.errors import Mil2OnnxError, counted, listing, printable
from mil2onnx.mil.model import Feature, InlinedWeights, Model
from mil2onnx.mil.shapes import shape_text
from mil2onnx.readers import schema
from mil2onnx.readers.coremldata import CompiledData
from mil2onnx.readers.espresso import layers  # noqa: F401 (registers the translations)
from mil2onnx.readers.espresso.blobs import FULL_RANK, SHAPE_FILE, Blobs
from mil2onnx.readers.espresso.layer import Layer
from mil2onnx.readers.espresso.preprocessing import image_scaler
from mil2onnx.readers.espresso.records import Cursor, Record
from mil2onnx.readers.espresso.weights import open_weights
from mil2onnx.readers.folder import Folder
from mil2onnx.readers.network import NETWORK_TYPES, NetworkStage
from mil2onnx.readers.weight_choice import WeightChoice

_NET = "model.espresso.net"
_STRING_LABELS, _INTEGER_LABELS = 100, 101
_MOST_SHOWN = 40


def read_espresso(folder: Folder, compiled: CompiledData, choice: WeightChoice) -> Model:
    if compiled.kind not in NETWORK_TYPES:
        raise Mil2OnnxError(f"{folder.path} holds an Espresso network, but is described as a {compiled.kind}")
    model = schema.message_class("Model")(description=compiled.description_message, **{compiled.kind: {}})
    network, inputs = getattr(model, compiled.kind), compiled.description.signature("").inputs
    if compiled.kind == "neuralNetworkClassifier":
        _read_labels(network, Cursor(compiled.rest, str(folder.path / "coremldata.bin")))
    net, shape_file = folder.read_json(_NET), folder.read_json(SHAPE_FILE)
    weights = open_weights(folder, choice)
    try:
        entries, transforms = _contents(Record(net, _NET))
        blobs = Blobs(Record(shape_file, SHAPE_FILE))
        _map_inputs(network, inputs, blobs)
        translated = _translated(entries, lambda entry: Layer(entry, network, weights, blobs))
        for feature in inputs:
            try:
                _check_input(feature, blobs)
                if feature.color:
                    scaler = image_scaler(feature, transforms, folder)
                    network.preprocessing.add(featureName=feature.name, scaler=scaler)
            except Mil2OnnxError as error:
                raise Mil2OnnxError(f"input '{printable(feature.name)}': {error}") from None
        transforms.require_all_read()
    except Mil2OnnxError as error:
        raise Mil2OnnxError(f"{folder.path}, a compiled NeuralNetwork (Espresso): {error}") from None

    expected_shapes = {
        top: blobs.expected_shape(top, has_fixed_channels=layer.type.endswith("convolution"))
        for layer in translated
        for top in layer.tops
    }
    stage = NetworkStage(model, _NET, expected_shapes)
    stage.weights = InlinedWeights(weights.is_synthetic)
    notice = f"the model's sizes are flexible, so only ranks and channels are checked against {SHAPE_FILE}"
    return Model([stage], compiled.description, notices=[notice] if blobs.are_flexible else [])


def _contents(net: Record) -> tuple[list[Any], Record]:
    """The layers, and the preprocessing of each image."""
    net.choice("format_version", 200, 300)
    entries, transforms = net.take("layers"), Record(net.take("transform_params", {}), "transform_params")
    # No layer depends on these. The last two repeat the blobs' shapes and the inputs' allowed shapes.
    net.ignore("storage", "analyses", "properties", "metadata_in_weights", "shape", "configurations")
    net.require_all_read()
    if not isinstance(entries, list):
        raise Mil2OnnxError(f"{_NET} has no list of layers")
    return entries, transforms


def _map_inputs(network: Any, inputs: Sequence[Feature], blobs: Blobs) -> None:
    """Chooses between exact ranks and rank 5, by the ranks that the .shape file gives the inputs."""
    images = [feature.name for feature in inputs if feature.color]
    arrays = {feature.name: len(feature.shape.default or (1,)) for feature in inputs if not feature.color}
    if any(blobs.stated_ranks.get(name) == rank for name, rank in arrays.items()):
        network.arrayInputShapeMapping = "EXACT_ARRAY_MAPPING"
        blobs.ranks |= arrays
    else:
        blobs.ranks |= dict.fromkeys(arrays, FULL_RANK)
    if any(blobs.stated_ranks.get(name, FULL_RANK) < FULL_RANK for name in images):
        network.imageInputShapeMapping = "RANK4_IMAGE_MAPPING"
        blobs.ranks |= dict.fromkeys(images, 4)
    else:
        blobs.ranks |= dict.fromkeys(images, FULL_RANK)
    if max(blobs.ranks.values(), default=0) > FULL_RANK:
        raise Mil2OnnxError(f"an input has more than {FULL_RANK} axes")
    blobs.constant_rank = FULL_RANK if FULL_RANK in blobs.ranks.values() else 4
    blobs.are_flexible = any(feature.shape.ranges or feature.shape.enumerated for feature in inputs)


def _translated(entries: list[Any], layer_of: Callable[[Any], Layer]) -> list[Layer]:
    """Translates every layer. It goes on after a failure, so that one error names all of them."""
    done, counts = [], Counter[str]()
    first_names: dict[str, str] = {}
    for entry in entries:
        done.append(layer := layer_of(entry))
        try:
            layer.translate()
        except Mil2OnnxError as error:
            problem = f"{printable(layer.type)}: {error}"
            first_names.setdefault(problem, printable(layer.name))
            counts[problem] += 1
    if not counts:
        return done
    lines = [
        f"{problem} ({counted(n, 'layer')}, first '{first_names[problem]}')" for problem, n in counts.items()
    ]
    cure = f"cannot convert {counted(counts.total(), 'layer')}; convert the .mlmodel instead if you have it:"
    raise Mil2OnnxError("\n  ".join([cure, *lines[:_MOST_SHOWN]]))


def _check_input(feature: Feature, blobs: Blobs) -> None:
    if feature.shape.ranges or feature.shape.enumerated:
        return  # The file may have any of the sizes that it allows.
    declared, shape = feature.shape.default or (1,), blobs.shapes.get(feature.name)
    if len(declared) == 1 and blobs.rank(feature.name) == FULL_RANK:
        declared = (*declared, 1, 1)
    if shape and shape != (1,) * (FULL_RANK - len(declared)) + declared:
        raise Mil2OnnxError(
            f"it is described as {shape_text(feature.shape.default or ())}, but {SHAPE_FILE} has "
            f"{listing(f'{axis} {size}' for axis, size in shape._asdict().items())}"
        )


def _read_labels(classifier: Any, cursor: Cursor) -> None:
    """Reads a classifier's labels, which follow the description and a repeat of the model's type."""
    _, kind, count = cursor.count(), cursor.count(), cursor.count()
    if kind == _STRING_LABELS:
        classifier.stringClassLabels.vector.extend([cursor.text() for _ in range(count)])
    elif kind == _INTEGER_LABELS:
        classifier.int64ClassLabels.vector.extend([cursor.integer() for _ in range(count)])
    else:
        raise Mil2OnnxError("the Espresso classifier has no class labels")
    classifier.labelProbabilityLayerName = cursor.text()
