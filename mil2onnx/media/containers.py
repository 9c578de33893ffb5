"""Opens MP4, QuickTime, Matroska and AVI files with PyAV, for their pictures or their sound."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.media.extras import import_extra
from mil2onnx.media.input_file import InputFile

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
_BOXES = (b"ftyp", b"moov", b"mdat", b"wide")  # What an MP4 or QuickTime file may start with.
_MATROSKA = b"\x1aE\xdf\xa3"
# FFmpeg has hundreds more, and some of those are playlists that name other files and hosts.
_RESTRICTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}


def is_container(file: InputFile) -> bool:
    head = file.head()
    starts_with_box = head.startswith(b"\0") and head[4:8] in _BOXES
    return starts_with_box or head.startswith(_MATROSKA) or head[:4] + head[8:12] == b"RIFFAVI "


def is_video(file: InputFile) -> bool:
    return is_container(file) or file.suffix in VIDEO_SUFFIXES


@contextmanager
def opened(file: InputFile) -> Iterator[Any]:
    """PyAV's container. What goes wrong while it is read becomes an error that names the file."""
    av = import_extra("av", "av", f"reading {file}")
    try:
        with (
            file.on_disk() as path,
            av.open(f"file:{path}", container_options=_RESTRICTIONS, metadata_errors="replace") as container,
        ):
            yield container
    except av.FFmpegError as error:
        raise Mil2OnnxError(
            f"cannot read {file} (MP4, M4A, MOV, MKV, WebM and AVI work): {printable(str(error.strerror))}"
        ) from None
