"""`mil2onnx transcribe`."""

from __future__ import annotations

import json
import os
import sys
from typing import TYPE_CHECKING, Any

import click

import mil2onnx
from mil2onnx.display import counted
from mil2onnx.options import TRANSCRIPT_FORMATS, Options, SessionOptions

from .many import with_patterns_expanded
from .options import PLACE, Command, ep_flag, flags_named, flags_of
from .output import for_json, progress_bar, reporting, say, say_as_is, say_json, tell, tell_failure

if TYPE_CHECKING:
    from mil2onnx.tasks.speech.job import Transcribed


@click.command(cls=Command)
@click.argument("model", type=PLACE)
@click.argument("recordings", metavar="RECORDING...", type=PLACE, nargs=-1, required=True)
@click.option("--language", metavar="CODE", help="Whisper's language, such as de. Default: it is detected.")
@click.option(
    "-o", "--output", type=PLACE, help="A .txt, .srt, .vtt or .json file, or a folder for a file each."
)
@click.option(
    "--format", type=click.Choice(TRANSCRIPT_FORMATS), help="Of a folder's files, or of what is printed."
)
@click.option(
    "--part", "parts", metavar="NAME", multiple=True, help="Use this variant of a part, such as EncoderInt4."
)
@reporting
@ep_flag
@flags_of(SessionOptions)
@flags_named(Options, "precision", "quantize", "int8_activations", "tokenizer")
def transcribe(model: str, recordings: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Turn speech into text or subtitles.

    MODEL is a WhisperKit folder, a FluidAudio Parakeet folder or a CTC model, in Core ML or as convert wrote
    it. A RECORDING is a sound or video file of any rate and length, a folder of recordings, or - for a pipe.
    """
    names, output = with_patterns_expanded(recordings), options["output"]
    is_many = len(names) > 1 or os.path.isdir(names[0])  # noqa: PTH112 (Path.is_dir raises on long names)
    printed = "json" if as_json else None if output else options["format"] or "txt"
    if is_many and printed in ("srt", "vtt"):
        raise click.UsageError("subtitles are a file each: give -o a folder")
    is_live = printed == "txt" and not is_many

    def show(done: Transcribed) -> None:
        if done.error:
            tell_failure(done.file, str(done.error))
        if printed == "json" and is_many:
            say_as_is(json.dumps(for_json(done.as_dict())))
        elif printed == "json":
            say_json(done.transcript)
        elif printed and done.transcript and not is_live:
            if is_many:
                say(f"== {done.file}")
            for line in done.transcript.formatted(printed).splitlines():
                say_as_is(line)

    given: list[Any] = [sys.stdin.buffer if name == "-" else name for name in names]
    with progress_bar() as progress:
        results = mil2onnx.transcribe(
            model,
            given,
            on_segment=(lambda segment: say(segment.text)) if is_live else None,
            on_done=show,
            progress=progress,
            **options,
        )
    transcripts = [each.transcript for each in results if each.transcript]
    failures = len(results) - len(transcripts)
    if not is_many and not transcripts[0].segments:
        tell("no speech was heard", "notice")
    facts = [f"transcribed {counted(len(transcripts), 'recording')}"] if is_many else []
    facts += [f"{failures:,} failed"] if failures else []
    facts += [f"saved {output}"] if output and transcripts else []
    if facts:
        tell("; ".join(facts))
    if failures:
        sys.exit(1)
