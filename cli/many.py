"""How `convert` and `inspect` work through several models: one failure does not stop the rest."""

from __future__ import annotations

import gc
import glob
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from mil2onnx.errors import Mil2OnnxError, counted, system_errors

from .output import Verdict, say_json, say_table, tell

if TYPE_CHECKING:
    from mil2onnx.sources.collection import Member


@dataclass(frozen=True)
class Done:
    """What came of one model."""

    fields: Mapping[str, Any]  # What --json prints of it. A failure has an "error".
    cells: Sequence[object] = ()  # Its row in the table, after its source.


def one_or_many(
    sources: Sequence[str],
    conversion: Mapping[str, Any],
    one: Callable[[str], None],
    many: Callable[[list[Member]], None],
) -> None:
    from mil2onnx.sources.collection import members_of
    from mil2onnx.sources.finding import SeveralModelsError

    if sys.platform == "win32":
        sources = [match for source in sources for match in _matches(source) or [source]]
    if len(sources) == 1:
        try:
            return one(sources[0])
        except SeveralModelsError:
            pass
    if "weights" in conversion:  # Another model of the same shapes would take them without a complaint.
        raise click.UsageError("--weights belongs to one model, so give only that one")
    many(members_of(sources))


def _matches(source: str) -> list[str]:
    """Windows' shells leave * and ? to the program. No name there holds one, but brackets are common."""
    if not re.search("[*?]", source) or os.path.lexists(source):
        return []
    return sorted(glob.glob(source.replace("[", "[[]"), recursive=True))  # noqa: PTH207 (it may be absolute)


def work_through(
    members: Sequence[Member], job: Callable[[Member], Done], headings: Sequence[str], as_json: bool
) -> None:
    """Sums up, and exits with 1 if any failed."""
    from mil2onnx.sources.collection import unpacked_in_turn

    results: list[Done] = []
    with closing(unpacked_in_turn(members)) as ready:
        for member in ready:
            results.append(_attempt(job, member))
            if error := results[-1].fields.get("error"):
                is_named = re.match(f"'?{re.escape(member.label)}[ :,']", error)
                tell(error if is_named else f"{member.label}: {error}", "error")
            gc.collect()  # A graph has cycles, which would keep each model in memory beside the next.
    failed = sum("error" in result.fields for result in results)
    verdict = {"error": f"{failed} of {counted(len(results), 'model')} failed"} if failed else {}
    if as_json:
        entries = [{"source": member.label, **result.fields} for member, result in zip(members, results)]
        say_json({"results": entries, **verdict})
    else:
        _print_table(members, results, headings)
    if failed:
        tell(verdict["error"], "error")
        sys.exit(1)


def _attempt(job: Callable[[Member], Done], member: Member) -> Done:
    if member.problem:
        return Done({"error": member.problem})
    try:
        with system_errors():
            return job(member)
    except Exception as error:
        if isinstance(error.__cause__, BrokenPipeError) or os.environ.get("MIL2ONNX_DEBUG"):
            raise
        message = str(error) if isinstance(error, Mil2OnnxError) else f"a bug in mil2onnx, {error!r}"
        if member.packed_as:  # The user never sees where it was unpacked.
            message = message.replace(str(member.path), member.label)
        return Done({"error": message})


def _print_table(members: Sequence[Member], results: Sequence[Done], headings: Sequence[str]) -> None:
    # The folder that they all share is named once, which leaves room for the other columns.
    shared = os.path.commonprefix([member.label for member in members])  # noqa: RUF071 (cut at a slash below)
    folder = shared[: shared.rfind("/") + 1]
    rows: list[Sequence[object]] = [(f"in {folder}" if folder else "source", *headings)]
    for member, result in zip(members, results):
        cells = result.cells or (Verdict("failed", False), *[""] * (len(headings) - 1))
        rows.append((member.label.removeprefix(folder), *cells))
    say_table(rows, indent="")
