"""The scale and biases of a compiled network's image inputs.

The oldest compilers keep them only in `model/coremldata.bin`. A pair shows that a BGR network has its biases
there as blue, green, red. No file shows the order for RGB. A grey image takes the file's one other bias.
"""

from dataclasses import dataclass
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.model import Feature
from mil2onnx.readers.espresso.records import Cursor, Record
from mil2onnx.readers.folder import Folder

_OLDER_FILE = "model/coremldata.bin"


@dataclass(frozen=True)
class _Transform:
    is_bgr: bool
    scale: float
    biases: tuple[float, ...]  # Red, green and blue.
    gray_bias: float = 0


def image_scaler(image: Feature, transforms: Record, folder: Folder) -> dict[str, Any]:
    """The fields of Apple's NeuralNetworkImageScaler. The oldest compilers write no `transforms`."""
    older = _from_older_file(folder, image.name)
    if image.name in transforms:
        transform = _from_json(Record(transforms.take(image.name), "its transform_params"))
    elif older is not None:
        transform = older
        if image.color == "RGB" and older.biases[0] != older.biases[2]:
            raise Mil2OnnxError(
                f"its red and blue biases differ, and {_OLDER_FILE} is understood only for a BGR image; "
                "convert the .mlmodel instead if you have it"
            )
    else:
        raise Mil2OnnxError(f"neither transform_params nor {_OLDER_FILE} says how it is preprocessed")
    if transform.is_bgr != (image.color == "BGR"):
        raise Mil2OnnxError(f"it is described as {image.color}, and its preprocessing disagrees")
    if image.color != "GRAY":
        return {
            "channelScale": transform.scale,
            **dict(zip(("redBias", "greenBias", "blueBias"), transform.biases)),
        }
    gray_bias = older.gray_bias if older else 0
    if not set(transform.biases) <= {0, gray_bias}:
        raise Mil2OnnxError("it is grey, and whether its colour biases apply is not understood")
    return {"channelScale": transform.scale, "grayBias": gray_bias}


def _from_json(record: Record) -> _Transform:
    biases = tuple(record.number(f"bias_{colour}") for colour in "rgb")
    transform = _Transform(record.flag("is_network_bgr"), record.number("scale", 1), biases)
    record.require_all_read()
    return transform


def _from_older_file(folder: Folder, name: str) -> _Transform | None:
    """Reads an input's transform from the older file, which has eight maps from input names to numbers."""
    if not folder.has(_OLDER_FILE):
        return None
    cursor = Cursor(folder.read(_OLDER_FILE, limits.JSON_BYTES), _OLDER_FILE)
    maps = [{cursor.text(): cursor.number() for _ in range(cursor.count())} for _ in range(8)]
    if any(name not in each for each in maps):
        return None
    _, is_bgr, _, blue, green, red, gray_bias, scale = (each[name] for each in maps)
    return _Transform(bool(is_bgr), scale, (red, green, blue), gray_bias)
