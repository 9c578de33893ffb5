"""Brings a picture's colours to sRGB, which is what models were trained on."""

import functools
import io
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from mil2onnx.errors import printable, warn
from mil2onnx.mil.types import Array

_SPACES = {"L": b"GRAY", "RGB": b"RGB ", "CMYK": b"CMYK"}  # As bytes 16 to 20 of an ICC profile name them.

# Video and HEIC name their colours by the code points of ITU-T H.273. These give linear sRGB.
_TO_SRGB = {
    9: [[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]],  # BT.2020
    12: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]],  # Display P3
}
_PQ, _HLG = 16, 18  # The two transfer functions of HDR.
_PAPER_WHITE_NITS = 203
_SHOULDER = 0.5  # HDR light above this share of paper white is squeezed into what is left below white.
_TABLE_SIDE = 65


def from_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Applies an ICC profile. One for another mode is left over from before a conversion, and is ignored."""
    if profile[16:20] != _SPACES.get(image.mode) or not (transform := _transform(profile, image.mode)):
        return image
    result: Image.Image = transform.apply(image)
    return result.convert("L") if image.mode == "L" else result


@functools.lru_cache(maxsize=4)
def _transform(profile: bytes, mode: str) -> Any:
    """A transform from an ICC profile to sRGB, or None if the profile is unusable, or is sRGB already."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError) as error:
        warn(f"a photo's colour profile is damaged ({printable(str(error))}), so its colours go in as stored")
        return None
    probe = Image.fromarray(np.uint8(_grid(9)[None] * 255)).convert(mode)
    change = np.subtract(np.asarray(transform.apply(probe)), np.asarray(probe.convert("RGB")), dtype=int)
    return transform if np.abs(change).max() > 1 else None


def from_code_points(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """Converts wide colours and HDR. Others are as near to sRGB as viewers take them to be."""
    is_special = primaries in _TO_SRGB or transfer in (_PQ, _HLG)
    return image.filter(_table(primaries, transfer)) if is_special and image.mode == "RGB" else image


def _grid(side: int) -> Array:
    """Evenly spaced colours from 0 to 1, in the order of a lookup table: red changes fastest."""
    return np.indices([side] * 3).reshape(3, -1).T[:, ::-1] / (side - 1)


@functools.lru_cache(maxsize=2)
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    light = (_light(_grid(_TABLE_SIDE), transfer) @ np.transpose(_TO_SRGB.get(primaries, np.eye(3)))).clip(0)
    if transfer in (_PQ, _HLG):
        peak, room = light.max(axis=1, keepdims=True).clip(_SHOULDER), 1 - _SHOULDER
        light *= (_SHOULDER + room * np.tanh((peak - _SHOULDER) / room)) / peak
    signal = np.where(light < 0.0031308, light * 12.92, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, signal.clip(0, 1).astype(np.float32))


def _light(signal: Array, transfer: int) -> Array:
    """Linear light, in which paper white is 1. The formulas are those of ITU-R BT.2100 and of sRGB."""
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    elif transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        nits = 1000 * scene * (scene @ [[0.2627], [0.678], [0.0593]]) ** 0.2
    else:
        return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return np.asarray(nits / _PAPER_WHITE_NITS)
