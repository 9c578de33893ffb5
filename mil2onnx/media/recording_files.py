"""Reads, resamples and writes recordings."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.media import containers
from mil2onnx.media.extras import import_extra
from mil2onnx.media.input_file import InputFile
from mil2onnx.mil.types import Array

SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".caf", ".m4a")
_MAGIC = (b"fLaC", b"OggS")
_BLOCK_SAMPLES = 1 << 16
_MOST_UPSAMPLING = 256
_UNKNOWN_LENGTH = 1 << 62  # libsndfile's is the greatest integer, less a little for some formats.


@dataclass(frozen=True)
class Header:
    rate: int
    channels: int
    seconds: float | None  # None if the file does not say. For MP3 and AAC it is an estimate.


def _library(module: str, purpose: str) -> ModuleType:
    return import_extra(module, "soundfile soxr", purpose)


def is_recording(file: InputFile) -> bool:
    head = file.head()
    has_magic = head.startswith(_MAGIC) or head[8:12] in (b"WAVE", b"AIFF") or containers.is_container(file)
    return has_magic or file.suffix in SUFFIXES


def header(file: InputFile) -> Header:
    """What a recording says about itself. No samples are read."""
    with _opened(file) as (found, _):
        return found


def blocks(file: InputFile, rate: int) -> Iterator[Array]:
    """Streams a recording or a video's sound at this rate, as float32 from -1 to 1.

    A block has a row for each moment and a column for each channel. Blocks vary in length, and none is empty.
    """
    is_empty = True
    with _opened(file) as (found, source):
        for block in source if rate == found.rate else _resampled(file, found, source, rate):
            if len(block):
                is_empty = False
                yield block
    if is_empty:
        raise Mil2OnnxError(f"the recording {file} is empty")


def _resampled(file: InputFile, found: Header, source: Iterator[Array], rate: int) -> Iterator[Array]:
    if rate > found.rate * _MOST_UPSAMPLING:
        raise Mil2OnnxError(f"{file} is at {found.rate} Hz, which is too far below {rate} Hz to resample")
    stream = _library("soxr", f"resampling {file}").ResampleStream(found.rate, rate, found.channels)
    yield from map(stream.resample_chunk, source)
    yield stream.resample_chunk(np.empty((0, found.channels), np.float32), last=True)


def at_rate(samples: Array, own_rate: int, rate: int) -> Array:
    """Resamples a recording that is in memory, with a column for each channel."""
    if rate == own_rate:
        return samples
    return np.asarray(_library("soxr", "resampling an array").resample(samples, own_rate, rate))


def _opened(file: InputFile) -> AbstractContextManager[tuple[Header, Iterator[Array]]]:
    return _sound_track(file) if containers.is_container(file) else _sound_file(file)


@contextmanager
def _sound_file(file: InputFile) -> Iterator[tuple[Header, Iterator[Array]]]:
    soundfile = _library("soundfile", f"reading {file}")

    def read(sound: Any) -> Iterator[Array]:
        sound.seekable = lambda: False  # Or it seeks after each read, which garbles an MP3.
        # To the end of the samples, as the length in the header of a piped or damaged file can be anything.
        while len(block := sound.read(_BLOCK_SAMPLES // sound.channels, "float32", always_2d=True)):
            yield block

    try:
        with file.on_disk() as path, soundfile.SoundFile(_name(path)) as sound:
            seconds = sound.frames / sound.samplerate if sound.frames < _UNKNOWN_LENGTH else None
            yield Header(sound.samplerate, sound.channels, seconds), read(sound)
    except soundfile.LibsndfileError as error:
        raise Mil2OnnxError(
            f"cannot read the recording {file} (WAV, FLAC, Ogg, MP3, M4A and AIFF work): "
            f"{printable(error.error_string)}"
        ) from None


@contextmanager
def _sound_track(file: InputFile) -> Iterator[tuple[Header, Iterator[Array]]]:
    with containers.opened(file) as container:
        import av

        if not container.streams.audio or not container.streams.audio[0].codec_context:
            raise Mil2OnnxError(f"{file} has no sound that can be read")
        track = container.streams.audio[0]
        found = Header(track.rate, track.channels, container.duration and container.duration / av.time_base)

        def read() -> Iterator[Array]:
            to_floats = av.AudioResampler("flt")
            for frame in container.decode(track):
                if (frame.rate, len(frame.layout.channels)) != (found.rate, found.channels):
                    raise Mil2OnnxError(f"the rate or the channels of {file} change midway")
                yield from (x.to_ndarray().reshape(-1, found.channels) for x in to_floats.resample(frame))

        if not found.rate or not found.channels:
            raise Mil2OnnxError(f"{file} has no sound that can be read")
        yield found, read()


def write_wav(path: Path, parts: Sequence[Array], rate: int) -> None:
    """Writes the parts end to end. It has 16 bits, which every player takes, unless that would clip it."""
    soundfile = _library("soundfile", "writing a WAV file")
    subtype = "PCM_16" if all(part.min() >= -1 and part.max() <= 1 for part in parts) else "FLOAT"
    try:
        with soundfile.SoundFile(_name(path), "w", rate, parts[0].shape[1], subtype, format="WAV") as sound:
            for part in parts:
                sound.write(np.asarray(part, np.float32))
    except soundfile.LibsndfileError as error:
        raise OSError(error.error_string) from error


def _name(path: Path) -> str | bytes:
    """A path as soundfile needs it: bytes outside Windows, since as text it takes only UTF-8."""
    return str(path) if os.name == "nt" else os.fsencode(path.absolute())
