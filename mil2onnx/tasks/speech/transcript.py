"""A transcript, how timed tokens are grouped into its segments, and its forms as text."""

import html
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from mil2onnx.arguments import checked
from mil2onnx.disk.staging import replacing
from mil2onnx.errors import OptionError, listing, printable
from mil2onnx.options import TRANSCRIPT_FORMATS, PathLike

_SENTENCE_END = re.compile("[.!?\u2026\u3002\uff01\uff1f][\"')\u201d\u300d]*$")
_CLAUSE_ENDS = (",", ";", ":", "\u3001", "\uff0c")
# A segment is read as a subtitle, which has two lines of 42 characters and stays for 7 seconds at most.
_MOST_CHARACTERS, _MOST_SECONDS = 84, 7.0
_PAUSE_SECONDS = 0.8


@dataclass(frozen=True)
class Segment:
    """Some speech, with its times in seconds from the start of the recording."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    """What a recording says. `language` is the code that was given or detected, where the model has one."""

    text: str
    segments: list[Segment]
    language: str | None = None

    @classmethod
    def of(cls, segments: list[Segment], language: str | None) -> "Transcript":
        pieces: list[str] = []
        for segment in segments:
            is_spaced = pieces and not (_is_unspaced(pieces[-1][-1]) and _is_unspaced(segment.text[0]))
            pieces.append(" " + segment.text if is_spaced else segment.text)
        return cls("".join(pieces), segments, language)

    @checked
    def formatted(self, format: str) -> str:
        """The content of a "txt", "srt", "vtt" or "json" file."""
        if format not in TRANSCRIPT_FORMATS:
            raise OptionError(f"a transcript's formats are {listing(TRANSCRIPT_FORMATS)}, and not {format!r}")
        if format == "json":
            return json.dumps(asdict(self), ensure_ascii=False, indent=2) + "\n"
        if format == "txt":
            return "".join(f"{segment.text}\n" for segment in self.segments)
        if format == "vtt":
            cues = (f"\n{_span(x, '.')}\n{html.escape(x.text, quote=False)}\n" for x in self.segments)
            return "WEBVTT\n" + "".join(cues)
        # SRT has no escapes, and a reader may take a line with an arrow for a cue's times.
        return "".join(
            f"{number}\n{_span(segment, ',')}\n{re.sub('--+>', '->', segment.text)}\n\n"
            for number, segment in enumerate(self.segments, 1)
        )

    @checked
    def save(self, path: PathLike) -> None:
        """Saves it in the format that the name ends in."""
        write_text(Path(path), self.formatted(Path(path).suffix.lower().removeprefix(".")))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def tidied(segment: Segment, offset: float, seconds: float) -> Segment:
    """A segment of a window that starts at `offset`, with its text as one line that is safe to show."""
    line = " ".join(segment.text.split())
    visible = (printable(c) if unicodedata.category(c) in ("Cc", "Cs") else c for c in line)
    start, end = (round(offset + min(time, seconds), 3) for time in (segment.start, segment.end))
    return Segment(start, end, "".join(visible))


def sentences(tokens: Iterable[Segment]) -> list[Segment]:
    """Groups timed tokens into segments, which end with a sentence, at a pause, or when they are long."""
    groups: list[list[Segment]] = []
    for word in _words(tokens):
        last = groups[-1][-1] if groups else None
        if last is None or _SENTENCE_END.search(last.text) or word.start - last.end >= _PAUSE_SECONDS:
            groups.append([])
        groups[-1].append(word)
    return [segment for words in groups for segment in _short_enough(words)]


def _short_enough(words: list[Segment]) -> list[Segment]:
    """Splits a long sentence near its middle, after a comma or at a gap if one is near."""
    whole = _joined(words)
    is_short = whole.end - whole.start <= _MOST_SECONDS and len(whole.text.strip()) <= _MOST_CHARACTERS
    if is_short or len(words) == 1:
        return [whole]

    def merit(index: int) -> float:
        before = words[index - 1]
        ends_clause = before.text.endswith(_CLAUSE_ENDS)
        return 0.25 * ends_clause + 0.5 * (words[index].start - before.end) - abs(index / len(words) - 0.5)

    cut = max(range(1, len(words)), key=merit)
    return _short_enough(words[:cut]) + _short_enough(words[cut:])


def _words(tokens: Iterable[Segment]) -> Iterator[Segment]:
    word: list[Segment] = []
    for token in (token for token in tokens if token.text):
        starts_word = token.text[0].isspace() or (_is_unspaced(token.text[0]) and token.text[0].isalnum())
        if starts_word and any(each.text.strip() for each in word):
            yield _joined(word)
            word = []
        word.append(token)
    if any(each.text.strip() for each in word):
        yield _joined(word)


def _joined(parts: Sequence[Segment]) -> Segment:
    """Joins segments. A space between words is not timed, as it may come anywhere in their pause."""
    spoken = [each for each in parts if each.text.strip()]
    return Segment(spoken[0].start, spoken[-1].end, "".join(each.text for each in parts))


def _is_unspaced(character: str) -> bool:
    """Whether it is of Chinese or Japanese, which have no spaces between words."""
    is_wide = unicodedata.east_asian_width(character) in ("W", "F")
    return is_wide and not unicodedata.name(character, "").startswith("HANGUL")


def _span(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        minutes, thousandths = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{thousandths // 1000:02}{point}{thousandths % 1000:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
