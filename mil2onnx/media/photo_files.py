"""Opens photos, and gives them pixels that a model can take: upright, opaque, sRGB from 0 to 255."""

import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageStat, UnidentifiedImageError

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable, warn
from mil2onnx.media import color_spaces
from mil2onnx.media.extras import import_extra
from mil2onnx.media.input_file import InputFile

_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    *_HEIF_SUFFIXES,
)
# Pillow has more, and one of those starts another program.
_FORMATS = ("AVIF", "BMP", "GIF", "HEIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
# The other pictures of a JPEG or a HEIC are depth maps, gain maps and the like.
_WITH_PAGES = ("AVIF", "GIF", "PNG", "TIFF", "WEBP")
_THUMBNAIL_OR_MASK = 0b101  # Bits of a TIFF's NewSubfileType.
_WHITE_IS_ZERO = 0
_USUAL_MILLISECONDS = 100  # How long viewers show a frame that has no duration.
_NEARLY_WHITE = 224
_LIMIT_LOCK = threading.Lock()
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, LookupError, struct.error)


def is_photo(file: InputFile) -> bool:
    head = file.head()
    has_magic = head.startswith(_MAGIC) or head[8:12] in (b"WEBP", b"avif", b"avis", *_HEIF_BRANDS)
    return has_magic or file.suffix in SUFFIXES


def open_photo(file: InputFile) -> Image.Image:
    with _opened(file) as image:
        return _page(image, _page_indices(image)[0])


def count_pages(file: InputFile) -> int:
    """How many pages or frames of an animation it has."""
    with _opened(file) as image:
        return len(_page_indices(image))


def pages(file: InputFile) -> Iterator[tuple[float | None, Image.Image]]:
    """Each page or frame, after its time in seconds if it has one. It is good until the next is read."""
    with _opened(file) as image:
        milliseconds = 0
        for index in _page_indices(image):
            page = _page(image, index)
            yield (None if image.format == "TIFF" else round(milliseconds / 1000, 6)), page
            milliseconds += image.info.get("duration") or _USUAL_MILLISECONDS


def _page_indices(image: Any) -> Sequence[int]:
    with _our_pixel_limit():
        count = getattr(image, "n_frames", 1) if image.format in _WITH_PAGES else 1
        if count == 1:
            return [image.tell()]
        if image.format != "TIFF":
            return range(bool(image.info.get("default_image")), count)  # That one is no part of an APNG.
        found = []
        for index in range(count):
            image.seek(index)
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
                found.append(index)
        return found or [0]


def _page(image: Image.Image, index: int) -> Image.Image:
    with _our_pixel_limit():
        image.seek(index)
        if image.width * image.height > limits.PHOTO_PIXELS:
            raise Image.DecompressionBombError
        image.load()
        image.getexif()  # Pillow keeps it, and would need the file to read it later.
    return image


@contextmanager
def _opened(file: InputFile) -> Iterator[Image.Image]:
    """The image with only its header read. What goes wrong in the block becomes an error that names it."""
    Image.init()
    if file.head()[8:12] in _HEIF_BRANDS and b"avif" not in file.head():
        import_extra("pillow_heif", "pillow-heif", f"reading {file}").register_heif_opener()
    try:
        with file.open() as stream:
            with _our_pixel_limit():
                image = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
            yield image
        return
    except Image.DecompressionBombError:
        problem = f"it has over {limits.PHOTO_PIXELS // 10**6} megapixels, which is the limit"
    except UnidentifiedImageError:
        problem = "it is damaged, or is no JPEG, PNG, HEIC, AVIF, WebP, TIFF, GIF, BMP or PPM"
    except _DAMAGE as error:
        problem = printable(str(error).strip())
    raise Mil2OnnxError(f"cannot read the image {file}: {problem}")


@contextmanager
def _our_pixel_limit() -> Iterator[None]:
    """Sets Pillow's pixel limit, which is process-wide and below a phone's photo, to ours for a block."""
    with _LIMIT_LOCK:
        before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, limits.PHOTO_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


def as_shown(image: Image.Image, keeps_floats: bool = False) -> Image.Image:
    """The image upright, opaque and in sRGB, in mode L or RGB; with `keeps_floats`, F for over 8 bits."""
    tags: Mapping[int, Any] = getattr(image, "tag_v2", {})  # A TIFF's, which a turned copy lacks.
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image) or image
    if image.mode == "F" and keeps_floats:
        return image
    if image.mode == "F" or image.mode.startswith("I"):
        pixels = _in_8_bit_range(image, is_12_bit=tags.get(ExifTags.Base.BitsPerSample) == (12,))
        if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            pixels = 255 - pixels  # Pillow does this only up to 8 bits.
        return Image.fromarray(pixels if keeps_floats else np.rint(pixels).astype(np.uint8))
    # Pillow carries a page's profile over to the next page of a TIFF.
    profile = tags.get(ExifTags.Base.InterColorProfile) if tags else image.info.get("icc_profile")
    code_points, is_gray = image.info.get("nclx_profile"), image.mode in ("1", "L", "LA", "La")
    if image.has_transparency_data:
        image = _opaque((image.convert("LA") if image.mode == "La" else image).convert("RGBA"))
    if image.mode != "CMYK":
        image = _in_mode(image, "L" if is_gray else "RGB")
    if isinstance(profile, bytes) and profile:
        image = color_spaces.from_profile(image, profile)
    elif code_points:
        primaries, transfer = code_points["color_primaries"], code_points["transfer_characteristics"]
        image = color_spaces.from_code_points(image, primaries, transfer)
    return _in_mode(image, "L" if is_gray else "RGB")


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _in_8_bit_range(image: Image.Image, is_12_bit: bool) -> np.typing.NDArray[np.float32]:
    pixels = np.asarray(image).astype(np.float32)
    finite = pixels[np.isfinite(pixels)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    if is_12_bit:
        return pixels * np.float32(255 / 4095)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        if 0 < most < 2**12:
            warn("a 16-bit image uses 12 bits or fewer, so it reaches the model nearly black")
        return pixels / np.float32(257)
    # Floats and 32-bit integers have no agreed range, so take the smallest usual one that holds them.
    whites = (1, 255, 65535) if image.mode == "F" else (255, 65535)
    holding = [white for white in whites if least >= 0 and most <= white]
    black, white = (0, holding[0]) if holding else (least, most)
    warn(f"an image's pixels have no fixed range: {black:g} is read as black, and {white:g} as white")
    pixels = np.nan_to_num(pixels, nan=black).clip(black, white)
    return np.asarray((pixels - black) * (255 / (white - black or 1)), np.float32)


def _opaque(image: Image.Image) -> Image.Image:
    """The image on white, as a viewer shows it, or on black if what is drawn would vanish on white."""
    alpha = image.getchannel("A")
    least, most = alpha.getextrema()
    if least == 255:
        return image.convert("RGB")
    is_light = most != 0 and ImageStat.Stat(image.convert("L"), alpha).mean[0] > _NEARLY_WHITE
    color = "black" if is_light else "white"
    warn(f"an image's transparent parts are filled with {color}")
    ground = Image.new("RGB", image.size, color)
    ground.paste(image, mask=alpha)
    return ground
