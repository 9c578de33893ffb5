"""Between pictures and the NCHW tensors, 0 to 255, that Core ML programs have for them."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.media import photo_files
from mil2onnx.media.context import Photo
from mil2onnx.media.framing import Framing
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.input_kind import InputKind, Loaded
from mil2onnx.mil.shapes import FlexibleShape, shape_text
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions

_BORDER = 114  # The grey that YOLO models see around a photo in training.
_ULTRALYTICS_DETECTION_TASKS = ("detect", "segment", "pose", "obb")


def is_image(value: object) -> bool:
    return isinstance(value, Image.Image)


def default_fit(interface: Interface) -> str:
    """A detector has learnt the proportions of things, and takes a stretched cat for a cow."""
    ends_in_suppression = any(port.role == "coordinates" for port in interface.outputs)
    is_detector = ends_in_suppression or interface.user_metadata.get("task") in _ULTRALYTICS_DETECTION_TASKS
    return "letterbox" if is_detector else "stretch"


def to_tensor(image: Image.Image, port: Port) -> Array:
    return fitted(image, port, "stretch")[0]


def fitted(image: Image.Image, port: Port, fit: str) -> tuple[Array, Framing]:
    """Upright, in the model's colours, and of a size that it takes."""
    if port.color is None or len(port.shape) != 4:
        raise Mil2OnnxError(
            f"input '{printable(port.name)}' is not an image but an array, {shape_text(port.shape)}, and "
            "nothing says how to scale pixels for it: prepare them yourself and give a .npy file"
        )
    if 0 in image.size:
        raise Mil2OnnxError(f"the image for '{printable(port.name)}' has no pixels")
    is_gray = port.color == "GRAY"
    image = photo_files.plain(photo_files.upright(image), keeps_floats=port.float_pixels)
    if is_gray and image.mode == "RGB":
        image = image.convert("L")
    height, width = _size(port, image.height, image.width)
    framing = Framing.of(fit, image.size, (width, height))
    image = _resized(image, framing)
    planes = np.atleast_3d(np.asarray(image if is_gray else image.convert("RGB"))).transpose(2, 0, 1)
    return (planes[::-1] if port.color == "BGR" else planes)[None], framing


def _resized(image: Image.Image, framing: Framing) -> Image.Image:
    if framing.fit == "letterbox":
        left, top, right, bottom = np.rint(framing.extent).astype(int).tolist()
        border = {"F": 0, "L": _BORDER, "RGB": (_BORDER,) * 3}[image.mode]
        canvas = Image.new(image.mode, framing.input_size, border)  # type: ignore[arg-type]
        canvas.paste(image.resize((right - left, bottom - top), Image.Resampling.BILINEAR), (left, top))
        return canvas
    seen = framing.in_photo(np.array([0, 0, *framing.input_size])).clip(0, framing.size * 2)
    return image.resize(framing.input_size, Image.Resampling.BILINEAR, tuple(seen.tolist()))


def _size(port: Port, height: int, width: int) -> tuple[int, int]:
    if port.flexible.enumerated:
        sizes = [(shape[2], shape[3]) for shape in port.flexible.enumerated if min(shape) > 0]
        if sizes:
            return min(
                sizes, key=lambda size: math.hypot(math.log(size[0] / height), math.log(size[1] / width))
            )
    bounds = [
        (size, size) if isinstance(size, int) else port.flexible.bounds(axis)
        for axis, size in enumerate(port.shape)
    ]
    (least_height, most_height), (least_width, most_width) = bounds[2:]
    # Keep the proportions as far as the ranges allow.
    scale = min(
        max(1, least_height / height, least_width / width),
        (most_height or math.inf) / height,
        (most_width or math.inf) / width,
    )
    return max(round(height * scale), least_height, 1), max(round(width * scale), least_width, 1)


def to_image(array: Array, port: Port) -> Image.Image:
    if array.ndim < 3 or array.shape[-3] not in (1, 3) or math.prod(array.shape[:-3]) != 1:
        raise Mil2OnnxError(f"output '{printable(port.name)}', {shape_text(array.shape)}, is not one picture")
    planes = np.rint(np.nan_to_num(array.reshape(array.shape[-3:]))).clip(0, 255).astype(np.uint8)
    planes = planes[::-1] if port.color == "BGR" else planes
    return Image.fromarray(planes[0] if len(planes) == 1 else np.ascontiguousarray(planes.transpose(1, 2, 0)))


def _recognises(value: Any, port: Port) -> bool:
    if isinstance(value, list | tuple) and value and port.color:  # A batch.
        return all(isinstance(each, str | os.PathLike | Image.Image) for each in value)
    return is_image(value) or (isinstance(value, InputFile) and photo_files.is_photo(value))


def _load(value: Any, port: Port, interface: Interface, options: InputOptions) -> Loaded:
    fit, tensors, photos = options.fit or default_fit(interface), [], []
    for each in value if isinstance(value, list | tuple) else [value]:
        source = each if is_image(each) else InputFile.at(each)
        image = photo_files.open_photo(source) if isinstance(source, InputFile) else source
        tensor, framing = fitted(image, port, fit)
        port = replace(port, shape=tensor.shape, flexible=FlexibleShape())  # A batch has one size.
        tensors.append(tensor)
        photos.append(Photo(framing, source))
    return Loaded(np.concatenate(tensors), photos=tuple(photos))


KIND = InputKind(
    suffixes=lambda port: (*photo_files.SUFFIXES, ".npy") if port.color else (),
    recognises=_recognises,
    load=_load,
)
