"""All that `transcribe` does: it finds the recordings, transcribes each, and saves the transcripts."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from io import IOBase
from pathlib import Path
from typing import TypeAlias

from mil2onnx.disk.reservations import Reservations
from mil2onnx.disk.staging import require_outside, staged
from mil2onnx.errors import Mil2OnnxError, OptionError, listing, printable, system_errors
from mil2onnx.media import many_files, recording_files
from mil2onnx.media.input_file import InputFile
from mil2onnx.options import TRANSCRIPT_FORMATS, PathLike
from mil2onnx.tasks.speech.transcriber import Transcriber
from mil2onnx.tasks.speech.transcript import Segment, Transcript, write_text

Recording: TypeAlias = PathLike | IOBase

_FORMATS_FOR_MANY = ("txt", "json", "jsonl")


@dataclass(frozen=True)
class Transcribed:
    """What came of one recording: a transcript, or else an error."""

    file: str
    transcript: Transcript | None = None
    error: Mil2OnnxError | None = None

    def as_dict(self) -> dict[str, object]:
        outcome = asdict(self.transcript) if self.transcript else {"error": str(self.error)}
        return {"file": self.file, **outcome}


class Job:
    """Carries out a request. Whatever can be found wrong with it is refused before any work is done."""

    def __init__(
        self, given: Sequence[Recording] | Recording, output: PathLike | None, format: str | None
    ) -> None:
        recordings = [given] if isinstance(given, str | os.PathLike | IOBase) else list(given)
        with system_errors():
            self._recordings = _named(recordings)
            self._is_many = len(recordings) > 1 or any(map(_is_folder, recordings))
            if not self._is_many and isinstance(recordings[0], str | os.PathLike):
                Path(recordings[0]).stat()
        self._output = None if output is None else Path(output)
        self._is_folder = output is not None and _names_a_folder(output)
        self._format = self._chosen_format(format)
        reservations = Reservations()
        reservations.note((x for x in self._recordings.values() if isinstance(x, Path)), "a recording")
        reservations.take(self._outputs(), "an output")

    def _chosen_format(self, given: str | None) -> str:
        if given not in (None, *TRANSCRIPT_FORMATS):
            raise OptionError(f"`format` is one of {listing(TRANSCRIPT_FORMATS)}, and not {given!r}")
        if self._output is None or self._is_folder:
            return given or "txt"
        suffix = _suffix(self._output)
        if suffix not in (*TRANSCRIPT_FORMATS, "jsonl"):
            formats = listing(f".{each}" for each in TRANSCRIPT_FORMATS)
            raise OptionError(f"`output` is a folder, or a file whose name ends in one of {formats}")
        if given not in (None, suffix):
            raise OptionError(f"`format` is {given}, but `output` ends in .{suffix}")
        if self._is_many and suffix not in _FORMATS_FOR_MANY:
            raise OptionError(f"subtitles are a file each: give `output` a folder, and `format={suffix}`")
        return suffix

    def _outputs(self) -> list[Path]:
        if self._output and self._is_folder:
            return [self._output / f"{name}.{self._format}" for name in self._recordings]
        return [self._output] if self._output else []

    def run(
        self,
        transcriber: Transcriber,
        language: str | None,
        on_segment: Callable[[Segment], None] | None,
        on_done: Callable[[Transcribed], None] | None,
    ) -> list[Transcribed]:
        """Transcribes the recordings. One of several that fails is reported, and the rest are done."""
        outputs, done = self._outputs(), []
        require_outside(transcriber.paths, *outputs)
        language = transcriber.language_of(language)
        if outputs:
            with staged(outputs[0]):  # So that an hour's work is not lost to a folder that is read-only.
                pass
        for index, recording in enumerate(self._recordings.values()):
            try:
                transcript = transcriber.transcribe(recording, language=language, on_segment=on_segment)
                done.append(Transcribed(_label(recording), transcript))
            except Mil2OnnxError as error:
                if not self._is_many or isinstance(error.__cause__, BrokenPipeError):
                    raise
                done.append(Transcribed(_label(recording), error=Mil2OnnxError(str(error))))
            else:
                if self._is_folder:
                    transcript.save(outputs[index])
            if on_done:
                on_done(done[-1])
        if self._output and not self._is_folder and any(each.transcript for each in done):
            write_text(self._output, self._in_one_file(done))
        return done

    def _in_one_file(self, done: list[Transcribed]) -> str:
        if self._format == "jsonl":
            return "".join(json.dumps(each.as_dict(), ensure_ascii=False) + "\n" for each in done)
        if self._is_many and self._format == "json":
            return json.dumps([each.as_dict() for each in done], ensure_ascii=False, indent=2) + "\n"
        texts = [(x.file, x.transcript.formatted(self._format)) for x in done if x.transcript]
        if not self._is_many:
            return texts[0][1]
        return "\n".join(f"== {printable(file)}\n{text}" for file, text in texts)


def _named(recordings: Sequence[Recording]) -> dict[str, Path | IOBase]:
    """Each recording, in the order given, by a name for its output. A folder stands for those in it."""
    found: list[Path | IOBase] = []
    for given in recordings:
        if isinstance(given, IOBase):
            found.append(given)
        elif isinstance(given, str | os.PathLike):
            found += _in_folder(Path(given)) if _is_folder(given) else [Path(given)]
        else:
            raise OptionError("`recordings` are paths or binary streams; a `Transcriber` also takes arrays")
    if not found:
        raise OptionError("there is no recording to transcribe")
    paths = list(dict.fromkeys(each for each in found if isinstance(each, Path)))
    names = {path: name for name, path in many_files.by_short_name(paths).items()} if paths else {}
    return {names[x] if isinstance(x, Path) else f"stream-{n}": x for n, x in enumerate(found, 1)}


def _in_folder(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith(".") and path.is_file())
    if not (paths := [path for path in visible if recording_files.is_recording(InputFile(path))]):
        raise Mil2OnnxError(f"{folder} holds no recording")
    return list(many_files.by_short_name(paths).values())


def _is_folder(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and os.path.isdir(given)  # noqa: PTH112 (a name may be long)


def _names_a_folder(output: PathLike) -> bool:
    return _is_folder(output) or os.fspath(output).endswith(("/", os.sep)) or not Path(output).suffix


def _suffix(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def _label(recording: Path | IOBase) -> str:
    return str(recording) if isinstance(recording, Path) else "-"
