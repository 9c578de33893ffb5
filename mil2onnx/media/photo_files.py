"""Opens photos, and gives them pixels that a model can take: opaque, and from 0 to 255."""

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageStat, UnidentifiedImageError

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable, warn
from mil2onnx.media.extras import import_extra
from mil2onnx.media.input_file import InputFile

_HEIF_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    *_HEIF_SUFFIXES,
)
# Pillow has more, and one of those starts another program.
_FORMATS = ("AVIF", "BMP", "GIF", "HEIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_NEARLY_WHITE = 224
_LIMIT_LOCK = threading.Lock()


def is_photo(file: InputFile) -> bool:
    head = file.head()
    has_magic = head.startswith(_MAGIC) or head[8:12] in (b"WEBP", b"avif", *_HEIF_BRANDS)
    return has_magic or file.suffix in SUFFIXES


def open_photo(file: InputFile) -> Image.Image:
    Image.init()
    if file.head()[8:12] in _HEIF_BRANDS and b"avif" not in file.head():
        import_extra("pillow_heif", "pillow-heif", f"reading {file}").register_heif_opener()
    try:
        with _our_pixel_limit(), file.open() as stream:
            image = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
            if image.width * image.height > limits.PHOTO_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            return upright(image)
    except Image.DecompressionBombError:
        problem = f"it has over {limits.PHOTO_PIXELS // 10**6} megapixels, which is the limit"
    except UnidentifiedImageError:
        problem = "it is damaged, or is no JPEG, PNG, HEIC, AVIF, WebP, TIFF, GIF, BMP or PPM"
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error) as error:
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


def upright(image: Image.Image) -> Image.Image:
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return image if is_upright else ImageOps.exif_transpose(image) or image


def plain(image: Image.Image, keeps_floats: bool = False) -> Image.Image:
    """In the mode L or RGB. With `keeps_floats`, an image with more than 8 bits is in the mode F."""
    if image.mode == "F" and keeps_floats:
        return image
    if image.mode == "F" or image.mode.startswith("I"):
        pixels = _in_8_bit_range(image)
        return Image.fromarray(pixels if keeps_floats else np.rint(pixels).astype(np.uint8))
    if image.has_transparency_data:
        return _opaque((image.convert("LA") if image.mode == "La" else image).convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _in_8_bit_range(image: Image.Image) -> np.typing.NDArray[np.float32]:
    pixels = np.asarray(image).astype(np.float32)
    finite = pixels[np.isfinite(pixels)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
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
