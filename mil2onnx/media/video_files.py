"""Reads and writes videos, a frame at a time."""

import itertools
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, warn
from mil2onnx.media import color_spaces, containers
from mil2onnx.media.extras import import_extra
from mil2onnx.media.input_file import InputFile

_TICK = Fraction(1, 90_000)  # Of a second, as is usual in MPEG.
_BT601 = 6  # H.273's code for the matrix that FFmpeg takes RGB through, unless it is told another.
_MOST_PIXEL_ELONGATION = 4
_SECONDS_OF_SLACK = 1


def frames(file: InputFile) -> Iterator[tuple[float, Image.Image]]:
    """Each frame as a player shows it, after its time in seconds from the first."""
    with containers.opened(file) as container:
        track, start, end = _track(file, container), None, 0.0
        is_timed = container.format.name != "avi"  # An AVI's times are in the order of decoding.
        for frame in container.decode(track):
            time = frame.time if is_timed and frame.time is not None else end
            start = time if start is None else start
            end = time + float(frame.duration * track.time_base or 1 / (track.average_rate or 1))
            yield round(time - start, 6), _as_shown(frame, track.sample_aspect_ratio)
        if start is None:
            raise Mil2OnnxError(f"the video {file} has no frames")
        if (stated := _seconds(container, track)) > end + _SECONDS_OF_SLACK:
            warn(f"the frames of {file} end after {end:.1f} s of {stated:.1f} s: it may be cut short")


def _seconds(container: Any, track: Any) -> float:
    """How long the header says it is, or 0."""
    return float((track.duration or 0) * track.time_base or (container.duration or 0) / 1_000_000)


def count_frames(file: InputFile) -> int:
    """How many frames the header suggests, or 0."""
    with containers.opened(file) as container:
        track = _track(file, container)
        return int(track.frames or _seconds(container, track) * (track.average_rate or 0))


def _track(file: InputFile, container: Any) -> Any:
    from av.stream import Disposition

    for track in container.streams.video:
        if track.codec_context and not track.disposition & Disposition.attached_pic:
            if track.width * track.height > limits.PHOTO_PIXELS:
                raise Mil2OnnxError(
                    f"the frames of {file} have over {limits.PHOTO_PIXELS // 10**6} megapixels"
                )
            return track
    raise Mil2OnnxError(f"{file} has no video that can be read")


def _as_shown(frame: Any, pixel_shape: Fraction | None) -> Image.Image:
    image = Image.fromarray(frame.to_ndarray(format="rgb24"))
    image = color_spaces.from_code_points(image, frame.color_primaries, frame.color_trc)
    if pixel_shape and 1 < max(pixel_shape, 1 / pixel_shape) <= _MOST_PIXEL_ELONGATION:
        image = image.resize((max(round(image.width * pixel_shape), 1), image.height))
    if not (matrix := frame.side_data.get("DISPLAYMATRIX")):
        return image
    # A phone stores its frames as the sensor lies. The pixel at (x, y) belongs at (ax + cy, bx + dy).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if abs(b) > abs(a):
        image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
    image = ImageOps.mirror(image) if a < 0 else image
    return ImageOps.flip(image) if d < 0 else image


def write_mp4(path: Path, timed: Iterable[tuple[float, Image.Image]]) -> None:
    """Writes pictures, each after its time in seconds, at the size of the first."""
    av = import_extra("av", "av", "writing a video")
    pictures = iter(timed)
    opening = list(itertools.islice(pictures, 2))
    width, height = size = opening[0][1].size
    even_size = width + width % 2, height + height % 2  # Colours are stored for each two by two pixels.
    interval = Fraction(opening[-1][0] - opening[0][0]).limit_denominator(1000) or Fraction(1)
    try:
        with av.open(f"file:{path}", "w", format="mp4") as container:
            codec = "libx264" if "libx264" in av.codecs_available else "mpeg4"
            track = container.add_stream(codec, 1 / abs(interval), {"preset": "veryfast"})
            track.width, track.height = even_size
            tick = _TICK if codec == "libx264" else Fraction(1, 30_000)  # MPEG-4 has 16 bits for it.
            track.pix_fmt, track.codec_context.time_base = "yuv420p", tick
            track.codec_context.colorspace, ticks = _BT601, -1
            for seconds, image in itertools.chain(opening, pictures):
                image = ImageOps.pad(image.convert("RGB"), size).crop((0, 0, *even_size))
                frame = av.VideoFrame.from_image(image)
                ticks = max(round(seconds / tick), ticks + 1)
                frame.pts, frame.time_base = ticks, tick
                container.mux(track.encode(frame))
            container.mux(track.encode())
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror) from error
