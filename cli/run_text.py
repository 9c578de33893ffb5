"""`mil2onnx run` with --text or --text-file."""

import functools
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mil2onnx
from mil2onnx.display import counted, json_ready
from mil2onnx.options import TextOptions

from .options import PLACE, flag, flags_of
from .output import progress_bar, say, say_as_is, say_json, say_table
from .run_screens import Report, tell_provider

_ONLY_FOR_ARRAYS = ("inputs_file", "random_inputs", "seed", "load_state", "save_state")
_FIRST_VALUES, _TOP_LABELS = 6, 5


def or_on_text(run_on_arrays: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags for text to `run`, and takes its place when a text is given."""

    @flag("Text", "--text", multiple=True, help="A text to embed, classify or tag. Repeat it for more.")
    @flag(
        "Text",
        "--text-file",
        type=PLACE,
        metavar="FILE",
        callback=lambda _, __, text: sys.stdin.buffer if text == "-" else text,
        help="One text a line, or - for a pipe. -o is a .npy, .npz, .jsonl, .json or .csv.",
    )
    @flags_of(TextOptions)
    @functools.wraps(run_on_arrays)
    def run(text: tuple[str, ...], text_file: Any, **options: Any) -> None:
        if text or text_file is not None:
            _remove(options, _ONLY_FOR_ARRAYS, "does not go with a text")
            _run(text=text or None, text_file=text_file, **options)
        else:
            _remove(options, [name for name, _, _ in TextOptions.rows()], "needs `text` or `text_file`")
            run_on_arrays(**options)

    return run


def _remove(options: dict[str, Any], names: Sequence[str], complaint: str) -> None:
    for name in names:
        if options.pop(name):
            raise mil2onnx.OptionError(f"`{name}` {complaint}")


def _run(
    model: str, text: tuple[str, ...] | None, output: Path | None, as_json: bool, **options: Any
) -> None:
    is_single = text is not None and len(text) == 1
    held: dict[str, Any] = {}

    def show(report: dict[str, Any]) -> None:
        if is_single:
            held.update(report)
        elif as_json and not output:
            say_as_is(json.dumps(json_ready(report)))
        elif not output:
            say(f"{report['line']}: {_gist(report)}")

    with progress_bar() as progress:
        summary = mil2onnx.run_text(model, text, output=output, on_report=show, progress=progress, **options)
    tell_provider(summary)
    if as_json and (is_single or output):
        return say_json(held | summary)
    if is_single:
        _print_result(held)
    if output and not as_json:
        say(f"saved {output}" + ("" if is_single else f", for {counted(summary['texts'], 'text')}"))


def _print_result(report: Report) -> None:
    if "labels" in report:
        say("top labels:")
        say_table([(f"{each.probability:.4f}", each.label) for each in report["labels"][:_TOP_LABELS]])
    elif entities := report.get("entities"):
        rows = [(each.label, f"{each.score:.3f}", each.start, each.end, each.text) for each in entities]
        say_table([("label", "score", "start", "end", "text"), *rows], indent="")
    else:
        say(_gist(report))


def _gist(report: Report) -> str:
    if "labels" in report:
        return ", ".join(f"{each.label} {each.probability:.2f}" for each in report["labels"][:3])
    if "entities" in report:
        return ", ".join(f"{each.text} ({each.label})" for each in report["entities"]) or "no entities"
    values = ", ".join(f"{value:.4f}" for value in report["embedding"][:_FIRST_VALUES])
    return f"an embedding of {len(report['embedding'])}: {values}, ..."
