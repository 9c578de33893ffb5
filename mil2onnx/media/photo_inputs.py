"""Between pictures and the NCHW tensors, 0 to 255, that Core ML programs have for them."""

import math
import os
from collections.abc import Iterable
from typing import Any, NoReturn

import numpy as np
from PIL import Image

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.media import containers, photo_files
from mil2onnx.media.clips import Clip
from mil2onnx.media.context import Photo
from mil2onnx.media.fits import Fit, fit_for
from mil2onnx.media.framing import Framing
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.input_kind import InputKind, Loaded
from mil2onnx.media.recording_inputs import layout_of
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions

_BORDER = 114  # The grey that YOLO models see around a photo in training.


def is_image(value: object) -> bool:
    return isinstance(value, Image.Image)


def to_tensor(image: Image.Image, port: Port) -> Array:
    return fitted([image], port, Fit("stretch"))[0]


def require_image_port(port: Port) -> None:
    if port.color is None or len(port.shape) != 4:
        raise Mil2OnnxError(
            f"input '{printable(port.name)}' is not an image but an array, {shape_text(port.shape)}, and "
            "nothing says how to scale pixels for it: prepare them yourself and give a .npy file"
        )


def fitted(images: Iterable[Image.Image], port: Port, fit: Fit) -> tuple[Array, list[Framing]]:
    """A batch of the images: upright, in the model's colours, and of one size that it takes."""
    require_image_port(port)
    is_gray, tensors, framings = port.color == "GRAY", [], list[Framing]()
    for image in images:
        if 0 in image.size:
            raise Mil2OnnxError(f"the image for '{printable(port.name)}' has no pixels")
        image = photo_files.as_shown(image, keeps_floats=port.float_pixels)
        if is_gray and image.mode == "RGB":
            image = image.convert("L")
        size = framings[0].input_size if framings else _size(port, image.height, image.width)[::-1]
        framings.append(Framing.of(fit.name, image.size, size, fit.crop_fraction))
        image = _resized(image, framings[-1], Image.Resampling[fit.resample.upper()])
        planes = np.atleast_3d(np.asarray(image if is_gray else image.convert("RGB"))).transpose(2, 0, 1)
        tensors.append(planes[::-1] if port.color == "BGR" else planes)
    return np.stack(tensors), framings


def _resized(image: Image.Image, framing: Framing, resampling: Image.Resampling) -> Image.Image:
    if framing.fit == "letterbox":
        left, top, right, bottom = np.rint(framing.extent).astype(int).tolist()
        border = {"F": 0, "L": _BORDER, "RGB": (_BORDER,) * 3}[image.mode]
        canvas = Image.new(image.mode, framing.input_size, border)  # type: ignore[arg-type]
        canvas.paste(image.resize((right - left, bottom - top), resampling), (left, top))
        return canvas
    seen = framing.in_photo(np.array([0, 0, *framing.input_size])).clip(0, framing.size * 2)
    return image.resize(framing.input_size, resampling, tuple(seen.tolist()))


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
    require_image_port(port)
    is_batch = isinstance(value, list | tuple)
    sources = [each if is_image(each) else InputFile.at(each) for each in (value if is_batch else [value])]
    for clip in filter(None, (Clip.of(each) for each in sources if isinstance(each, InputFile))):
        if is_batch:
            raise Mil2OnnxError(f"{clip.file} has several frames or pages, so it cannot be one of a batch")
        return Loaded(clip, _refuse_as_one, is_clip=True)
    images = (photo_files.open_photo(each) if isinstance(each, InputFile) else each for each in sources)
    tensor, framings = fitted(images, port, fit_for(interface, options.fit))
    return Loaded(tensor, photos=tuple(map(Photo, framings, sources)))


def _refuse_as_one(clip: Clip, port: Port) -> NoReturn:
    raise Mil2OnnxError(
        f"{clip.file} has several frames or pages, and '{printable(port.name)}' takes one here"
    )


def _is_video(value: Any, port: Port) -> bool:
    """Whether this is a video for its pictures. An input that may be a sound gets its sound instead."""
    return isinstance(value, InputFile) and not layout_of(port) and containers.is_video(value)


KIND = InputKind(
    suffixes=lambda port: (*photo_files.SUFFIXES, ".npy") if port.color else (),
    recognises=_recognises,
    load=_load,
)
VIDEO_KIND = InputKind(
    suffixes=lambda port: containers.VIDEO_SUFFIXES if port.color else (), recognises=_is_video, load=_load
)
