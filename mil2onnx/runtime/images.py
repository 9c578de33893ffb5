"""Between pictures and the NCHW tensors, 0 to 255, that Core ML programs have for them."""

import math
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.interface import Port
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array

_SUFFIXES = {
    ".avif",
    ".bmp",
    ".gif",
    ".heic",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")


def is_image(value: object) -> bool:
    return isinstance(value, Image.Image)


def is_image_file(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return path.suffix.lower() in _SUFFIXES or file.read(4).startswith(_MAGIC)
    except OSError:
        return False


def open_image(path: Path) -> Image.Image:
    Image.init()
    try:
        with (
            warnings.catch_warnings(),
            Image.open(path, formats=[f for f in _FORMATS if f in Image.OPEN]) as image,
        ):
            warnings.simplefilter("ignore")
            return ImageOps.exif_transpose(image) or image.copy()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Mil2OnnxError(
            f"cannot read the image {path} (JPEG, PNG, WebP and TIFF work): {error}"
        ) from None


def to_tensor(image: Image.Image, port: Port) -> Array:
    """Upright, in the model's colours, and stretched to a size that it takes."""
    if port.color is None or len(port.shape) != 4:
        raise Mil2OnnxError(
            f"input '{printable(port.name)}' is not an image but an array, {shape_text(port.shape)}, and "
            "nothing says how to scale pixels for it: prepare them yourself and give a .npy file"
        )
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    image = image.convert("RGBA") if image.mode == "P" else image
    height, width = _size(port, image.height, image.width)
    image = image.convert("L" if port.color == "GRAY" else "RGB").resize(
        (width, height), Image.Resampling.BILINEAR
    )
    planes = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return (planes[::-1] if port.color == "BGR" else planes)[None].astype(port.dtype)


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
