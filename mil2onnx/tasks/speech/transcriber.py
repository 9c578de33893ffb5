"""`Transcriber`: a speech model that is ready to turn recordings into text."""

import os
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from mil2onnx.arguments import ArgumentError, checked
from mil2onnx.closing import Closable
from mil2onnx.errors import Mil2OnnxError, OptionError, listing, system_errors
from mil2onnx.keywords import SessionKeywords
from mil2onnx.media import recording_files
from mil2onnx.media.input_file import InputFile
from mil2onnx.mil.types import Array
from mil2onnx.options import PathLike, Progress, no_progress
from mil2onnx.session import Session
from mil2onnx.tasks.layouts import require_layout
from mil2onnx.tasks.layouts.speech_layout import SpeechLayout
from mil2onnx.tasks.parts import Part, open_parts, require_for_all_parts
from mil2onnx.tasks.reshaping import reshaped_sessions
from mil2onnx.tasks.speech.listening import Listener
from mil2onnx.tasks.speech.recogniser import Recogniser
from mil2onnx.tasks.speech.transcript import Segment, Transcript, tidied

_BLOCK_SAMPLES = 1 << 16


class Transcriber(Closable):
    """Transcribes recordings with a WhisperKit folder, a Parakeet folder or a CTC model.

    The model is in Core ML, or as `convert` wrote it. `parts` names the variants to use, where a folder has
    several of a part. The other keywords are `Session`'s. Threads may share it, and take turns.
    """

    @checked
    def __init__(
        self,
        model: PathLike,
        ep: str = "auto",
        *,
        parts: Sequence[str] = (),
        progress: Progress | None = None,
        **options: Unpack[SessionKeywords],
    ) -> None:
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        tokenizer = given.pop("tokenizer", None)
        require_for_all_parts(given, "transcribing")
        self._progress, self._turn = progress or no_progress, threading.Lock()
        layout = _layout_of(model, [parts] if isinstance(parts, str) else list(parts))
        self.layout = layout.name
        self.paths: list[Path] = [part.path for part in layout.parts.values()]
        with system_errors(), ExitStack() as sessions:

            def open_part(part: Part) -> Session:
                return sessions.enter_context(_opened(part, layout, ep, {**given, "progress": progress}))

            self._recogniser: Recogniser | None = layout.recogniser(open_part, tokenizer)
            self._sessions = sessions.pop_all()

    def close(self) -> None:
        """Frees the model's memory and files. It cannot be used afterwards."""
        self._recogniser = None
        self._sessions.close()

    @checked
    def transcribe(
        self,
        recording: Any,
        *,
        language: str | None = None,
        sample_rate: int | None = None,
        on_segment: Callable[[Segment], None] | None = None,
    ) -> Transcript:
        """Transcribes a file, a binary stream, or an array of samples that has a `sample_rate`.

        An array has floats from -1 to 1, and may have a column for each channel. `language` is a code such as
        "de"; Whisper otherwise detects it. `on_segment` gets each segment as it is heard.
        """
        recogniser, language = self._open_recogniser, self.language_of(language)
        rate, segments = recogniser.rate, []
        with system_errors(), self._turn:
            blocks, seconds = _sound_of(recording, sample_rate, rate)
            with closing(blocks):
                listener = Listener(blocks, rate, recogniser.window)
                while window := listener.next_window():
                    self._progress("Transcribing", window.start // rate, round(seconds))
                    heard = recogniser.hear(window, language)
                    for segment in (each for each in heard.segments if each.text.strip()):
                        segments.append(tidied(segment, window.start / rate, heard.used / rate))
                        language = language or heard.language
                        if on_segment:
                            on_segment(segments[-1])
                    listener.advance(heard.used)
        return Transcript.of(segments, language)

    def language_of(self, given: str | None) -> str | None:
        """The model's code for a language. It raises for one that it lacks, and is None if it has none."""
        return None if given is None else self._open_recogniser.language_of(given)

    @property
    def _open_recogniser(self) -> Recogniser:
        if self._recogniser is None:
            raise Mil2OnnxError("the transcriber is closed")
        return self._recogniser


def _opened(part: Part, layout: SpeechLayout, ep: str, keywords: dict[str, Any]) -> Session:
    if part is layout.parts.get("preprocessor"):
        keywords |= {"quantize": None}  # A spectrogram needs its digits, and costs little.
    # An encoder that takes several lengths is given the shortest that holds the sound.
    has_one_window = part is layout.padded_part and not part.interface.is_flexible
    shortened = reshaped_sessions(part.path, ep, keywords, [{"length": "any"}] if has_one_window else [])
    return next(shortened, None) or part.open(ep, **keywords)


def _layout_of(model: PathLike, preferred: list[str]) -> SpeechLayout:
    folder = open_parts(model)
    names = [part.name for part in folder.parts]
    preferred = [name if name in names else Path(name).stem for name in preferred]
    if unknown := [name for name in preferred if name not in names]:
        raise Mil2OnnxError(f"`parts` names {listing(unknown)}, but the folder has {listing(names, most=50)}")
    layout = require_layout(replace(folder, preferred=preferred), SpeechLayout)  # type: ignore[type-abstract]
    used = [part.name for part in layout.parts.values()]
    if unused := [name for name in preferred if name not in used]:
        raise Mil2OnnxError(f"`parts` names {listing(unused)}, which cannot replace any of {listing(used)}")
    return layout


def _sound_of(recording: Any, own_rate: int | None, rate: int) -> tuple[Generator[Array, None, None], float]:
    """Its blocks in one channel at this rate, and how many seconds it has, or 0 if that is not known."""
    if isinstance(recording, str | os.PathLike) or hasattr(recording, "read"):
        if own_rate is not None:
            raise OptionError("`sample_rate` is for an array, as a file has its own")
        file = InputFile.at(recording)
        return _mixed(recording_files.blocks(file, rate), str(file)), recording_files.header(
            file
        ).seconds or 0
    samples = np.asarray(recording)
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or not samples.size:
        raise ArgumentError("a recording is a path, a binary stream, or an array of floats from -1 to 1")
    if own_rate is None or not 1000 <= own_rate <= 768_000:
        raise OptionError("an array of samples needs its `sample_rate`, from 1,000 to 768,000")
    # Libraries differ in which axis has the channels, and there are always fewer of those.
    channels = samples.reshape(len(samples), -1)
    channels = channels.T if channels.shape[0] < channels.shape[1] else channels
    whole = recording_files.at_rate(channels.astype(np.float32), own_rate, rate)
    blocks = (whole[start : start + _BLOCK_SAMPLES] for start in range(0, len(whole), _BLOCK_SAMPLES))
    return _mixed(blocks, "the array"), len(whole) / rate


def _mixed(blocks: Iterator[Array], name: str) -> Generator[Array, None, None]:
    for block in blocks:
        if not np.isfinite(block).all():
            raise Mil2OnnxError(f"{name} is damaged: it has samples that are NaN or infinite")
        yield block.mean(axis=1)
