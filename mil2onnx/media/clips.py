"""A file with several pictures, each of which is run: a video, an animation, or the pages of a TIFF."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from PIL import Image

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.media import containers, photo_files, video_files
from mil2onnx.media.context import Photo
from mil2onnx.media.input_file import InputFile


@dataclass(frozen=True)
class Clip:
    file: InputFile
    count: int  # Of its pictures. For a video it is an estimate, and may be 0.
    is_video: bool

    @classmethod
    def of(cls, file: InputFile) -> Self | None:
        """The clip, or None for a file of one picture or of another kind. No pixels are read."""
        if photo_files.is_photo(file):
            count = photo_files.count_pages(file)
            return cls(file, count, is_video=False) if count > 1 else None
        return cls(file, video_files.count_frames(file), is_video=True) if containers.is_video(file) else None

    def pictures(self) -> Iterator[tuple[float | None, Image.Image]]:
        """Each picture after its time in seconds, which a page lacks."""
        return video_files.frames(self.file) if self.is_video else photo_files.pages(self.file)


def picture_of(photo: Photo) -> Image.Image:
    """Reads again what a result was computed from."""
    if not isinstance(photo.source, InputFile):
        return photo.source
    if photo.frame is None:
        return photo_files.open_photo(photo.source)
    clip = Clip.of(photo.source)
    for _, picture in itertools.islice(clip.pictures() if clip else (), photo.frame, None):
        return picture
    raise Mil2OnnxError(f"{photo.source} has changed since it was run")
