"""Outputs as pictures: images, masks and depth maps, and boxes on a photo."""

import colorsys
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mil2onnx.errors import Mil2OnnxError, printable, warn
from mil2onnx.interface import Port
from mil2onnx.media import clips, photo_files, photo_inputs
from mil2onnx.media.context import Photo
from mil2onnx.media.framing import Framing
from mil2onnx.media.predictions import Detection
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array

_LEAST_MAP_SIDE = 8
_MOST_MAP_ELONGATION = 4  # A longer array is a list of boxes or of tokens.
_DARKEST_VISIBLE = 32
_FAR_BEYOND_WHITE = 512
_GOLDEN_TURN = 0.618034  # Hues this far apart stay distinct for the longest.


def _color(index: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * _GOLDEN_TURN % 1, 0.7, 1))


def with_boxes(photo: Photo | None, detections: Sequence[Detection]) -> Image.Image:
    if photo is None:
        raise Mil2OnnxError("there is no photo to draw the boxes on: give one as the input")
    image = photo_files.as_shown(clips.picture_of(photo)).convert("RGB")
    line = max(round(max(image.size) / 300), 1)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(max(max(image.size) // 36, 10))
    for each in reversed(detections):  # The most confident ends up on top.
        if each.box is None or each.box.right < each.box.left or each.box.bottom < each.box.top:
            continue
        box, color = each.box, _color(zlib.crc32(printable(str(each.label)).encode()))
        draw.rectangle((box.left, box.top, box.right - 1, box.bottom - 1), outline=color, width=line)
        text = f"{printable(str(each.label))[:40]} {each.confidence:.2f}"
        _, _, width, height = (size + 2 * line for size in font.getbbox(text))
        left = max(min(box.left, image.width - width), 0)
        top = box.top - height if box.top >= height else box.top
        draw.rectangle((left, top, left + width, top + height), fill=color)
        draw.text((left + line, top), text, fill="black", font=font)
    image.info.clear()  # A profile for other colours, or an orientation, would no longer be true.
    return image


def is_map(port: Port) -> bool:
    """Whether the output has a number, or a score for each class, at each place of a picture."""
    sizes = [size for size in port.shape if size != 1]
    if port.role or port.dtype == "object" or len(sizes) < 2:
        return False
    if any(isinstance(size, str) for size in sizes[-2:]):
        return True
    fixed = [size for size in sizes[-3:] if isinstance(size, int)]
    shorter, longer = sorted(fixed[:2] if _has_planes_last(fixed) else fixed[-2:])
    return shorter >= _LEAST_MAP_SIDE and longer <= shorter * _MOST_MAP_ELONGATION


def _has_planes_last(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[2] < min(shape[:2])


def of_output(array: Array, port: Port, photo: Photo | None) -> Image.Image:
    """An output as a picture. An image keeps its size; a map gets the photo's, so that it lies on it."""
    if port.color and not _is_map_in_gray(array, port):
        image = photo_inputs.to_image(array, port)
    else:
        image = _of_map(array, port)
    if photo is None or (port.color and photo.framing.fit != "letterbox"):
        return image
    return _on_photo(image, photo.framing, keeps_scale=bool(port.color))


def _is_map_in_gray(array: Array, port: Port) -> bool:
    """Whether a grey image is really a mask or a depth map, which would look all black or all white."""
    finite = array[np.isfinite(array)]
    if port.color != "GRAY" or not finite.any():
        return False
    return not _DARKEST_VISIBLE <= finite.max() < _FAR_BEYOND_WHITE


def _of_map(array: Array, port: Port) -> Image.Image:
    planes = array.squeeze()
    if planes.ndim < 2 <= array.ndim:  # A picture may be one pixel high or wide.
        planes = planes.reshape(-1, array.shape[-1])
    elif _has_planes_last(planes.shape):
        planes = planes.transpose(2, 0, 1)
    if planes.ndim not in (2, 3) or not planes.size:
        raise Mil2OnnxError(f"output '{printable(port.name)}', {shape_text(array.shape)}, is not one picture")
    planes = planes.astype(np.float32)
    if planes.ndim == 3 and len(planes) == 3 and not np.allclose(planes.sum(axis=0), 1, atol=0.01):
        return Image.fromarray(np.ascontiguousarray(_shades(planes, port).transpose(1, 2, 0)))
    values = planes.argmax(axis=0) if planes.ndim == 3 else planes
    if not ((values >= 0) & (values <= 255) & (values == np.rint(values))).all():
        return Image.fromarray(_shades(values, port))
    mask = Image.fromarray(values.astype(np.uint8))  # With a palette, each pixel is still its class.
    mask.putpalette([0, 0, 0, *(part for index in range(1, 256) for part in _color(index))])
    return mask


def _shades(values: Array, port: Port) -> Array:
    """Values as grey levels: from 0 to 1 if they lie there, and otherwise from least to greatest."""
    finite = values[np.isfinite(values)]
    black, white = 0.0, 1.0
    if finite.size and (finite.min() < 0 or finite.max() > 1):
        black, white = float(finite.min()), float(finite.max())
        message = (
            f"the picture of '{printable(port.name)}' has its least value as black, and its greatest as white"
        )
        warn(message)
    scaled = (np.nan_to_num(values, nan=black).clip(black, white) - black) / (white - black or 1)
    return np.asarray(np.rint(scaled * 255), np.uint8)


def _on_photo(image: Image.Image, framing: Framing, keeps_scale: bool) -> Image.Image:
    """The image in the photo's frame. Borders are cut off, and what a crop left out is black."""
    extent = framing.extent * np.tile(np.divide(image.size, framing.input_size), 2)
    if keeps_scale:
        return image.crop(tuple(np.rint(extent).astype(int).tolist()))
    resampling = Image.Resampling.NEAREST if image.mode == "P" else Image.Resampling.BILINEAR
    return image.transform(framing.size, Image.Transform.EXTENT, extent.tolist(), resampling)
