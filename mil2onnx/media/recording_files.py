"""Reads, resamples and writes recordings."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.media.extras import import_extra
from mil2onnx.media.input_file import InputFile
from mil2onnx.mil.types import Array

SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".caf", ".m4a")
_MAGIC = (b"fLaC", b"OggS")
_BLOCK_SAMPLES = 1 << 16


@dataclass(frozen=True)
class Recording:
    name: str
    samples: Array  # A row for each moment and a column for each channel, from -1 to 1.
    rate: int

    def at_rate(self, rate: int) -> "Recording":
        if rate == self.rate:
            return self
        _require_within_limit(self.name, self.samples.nbytes * rate // self.rate)
        soxr = _library("soxr", f"resampling {self.name}")
        return Recording(self.name, soxr.resample(self.samples, self.rate, rate), rate)


def _library(module: str, purpose: str) -> ModuleType:
    return import_extra(module, "soundfile soxr", purpose)


def _require_within_limit(name: str, size: int) -> None:
    if size > limits.RECORDING_BYTES:
        raise Mil2OnnxError(f"the samples of {name} take over {limits.size_text(limits.RECORDING_BYTES)}")


def is_recording(file: InputFile) -> bool:
    head = file.head()
    return head.startswith(_MAGIC) or head[8:12] in (b"WAVE", b"AIFF") or file.suffix in SUFFIXES


def read_recording(file: InputFile) -> Recording:
    soundfile = _library("soundfile", f"reading {file}")
    blocks: list[Array] = []
    try:
        # In blocks, as the length in the header of a piped or damaged file can be anything.
        with _on_disk(file) as path, soundfile.SoundFile(_name(path)) as sound:
            while len(block := sound.read(_BLOCK_SAMPLES, "float32", always_2d=True)):
                blocks.append(block)
                _require_within_limit(str(file), len(blocks) * blocks[0].nbytes)
    except soundfile.LibsndfileError as error:
        raise Mil2OnnxError(
            f"cannot read the recording {file} (WAV, FLAC, Ogg, MP3 and AIFF work): "
            f"{printable(error.error_string)}"
        ) from None
    if not blocks:
        raise Mil2OnnxError(f"the recording {file} is empty")
    return Recording(str(file), np.concatenate(blocks), sound.samplerate)


def write_wav(path: Path, samples: Array, rate: int) -> None:
    """With 16 bits, which every player takes, unless that would clip it."""
    soundfile = _library("soundfile", "writing a WAV file")
    subtype = "PCM_16" if (np.abs(samples) <= 1).all() else "FLOAT"
    try:
        soundfile.write(_name(path), samples.astype(np.float32), rate, subtype, format="WAV")
    except soundfile.LibsndfileError as error:
        raise OSError(error.error_string) from error


@contextmanager
def _on_disk(file: InputFile) -> Iterator[Path]:
    """The library reads a Python stream through callbacks, which would swallow errors and Ctrl-C."""
    if file.piped is None:
        yield file.path
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "piped").write_bytes(file.piped)
        yield Path(folder, "piped")


def _name(path: Path) -> str | bytes:
    """A path as soundfile needs it: bytes outside Windows, since as text it takes only UTF-8."""
    return str(path) if os.name == "nt" else os.fsencode(path.absolute())
