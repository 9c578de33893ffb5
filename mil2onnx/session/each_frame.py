"""What `run` does with a video or an animation: it reports on each frame as it comes, and keeps none."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mil2onnx.disk.staging import replacing
from mil2onnx.display import json_ready
from mil2onnx.media import saving
from mil2onnx.media.clips import Clip
from mil2onnx.media.input_file import InputFile
from mil2onnx.session import Result, Session, reports

Report = dict[str, Any]

_LINES_SUFFIX = ".jsonl"


def clip_to_stream(session: Session, images: Mapping[str, Any], output: Path | None) -> Clip | None:
    """The first clip among the image inputs, unless the output is one that needs all frames at once."""
    for value in images.values():
        if isinstance(value, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(value)):  # noqa: PTH111, PTH113
            value = InputFile(Path(path))
        if isinstance(value, InputFile) and (clip := Clip.of(value)):
            if output is None or output.suffix.lower() == _LINES_SUFFIX:
                return clip
            saving.require_format(output, session.interface, clip)
            return clip if output.suffix.lower() == saving.VIDEO_SUFFIX else None
    return None


def report_and_save(
    session: Session,
    clip: Clip,
    results: Iterator[Result],
    output: Path | None,
    on_report: Callable[[Report], None],
) -> None:
    """Saves the frames as a video or as JSON lines, and reports on each."""

    def reported() -> Iterator[tuple[Result, Report]]:
        for result in results:
            (photo,) = result.photos
            place = dict([("frame", photo.frame), photo.place])
            report = {"file": clip.file.path, **place, **reports.describe(session, result, [])}
            on_report(report)
            yield result, report

    if output is None:
        for _ in reported():
            pass
    elif output.suffix.lower() == _LINES_SUFFIX:
        with replacing(output) as scratch, scratch.open("w", encoding="utf-8") as lines:
            lines.writelines(json.dumps(json_ready(report)) + "\n" for _, report in reported())
    else:
        with replacing(output) as scratch:
            saving.write_video(scratch, session.interface, (result for result, _ in reported()))
