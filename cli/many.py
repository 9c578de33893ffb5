"""How `convert` and `inspect` show their way through several models."""

from __future__ import annotations

import glob
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mil2onnx import SeveralModelsError
from mil2onnx.display import counted

from .output import Verdict, say_json, say_table, tell

if TYPE_CHECKING:
    from mil2onnx.evaluation.many import Outcome

Shown = tuple[
    Mapping[str, Any], Sequence[object]
]  # What --json prints of a model, and its cells in the table.


def one_or_many(
    sources: Sequence[str], one: Callable[[str], None], many: Callable[[Sequence[str]], None]
) -> None:
    sources = with_patterns_expanded(sources)
    if len(sources) == 1:
        try:
            return one(sources[0])
        except SeveralModelsError:
            pass
    many(sources)


def with_patterns_expanded(names: Sequence[str]) -> Sequence[str]:
    if sys.platform != "win32":
        return names
    return [match for name in names for match in _matches(name) or [name]]


def _matches(source: str) -> list[str]:
    """Expands * and ?, which Windows' shells leave to the program. No name there holds one."""
    if not re.search("[*?]", source) or os.path.lexists(source):
        return []
    return sorted(glob.glob(source.replace("[", "[[]"), recursive=True))  # noqa: PTH207 (it may be absolute)


def show_in_turn(
    outcomes: Iterable[Outcome[Any]],
    show: Callable[[Outcome[Any]], Shown],
    headings: Sequence[str],
    as_json: bool,
) -> None:
    """Shows each outcome as it comes, sums them up, and exits with 1 if any failed."""
    entries, rows = [], {}
    for outcome in outcomes:
        fields, cells = show(outcome)
        entries.append({"source": outcome.source, **fields})
        rows[outcome.source] = cells or (Verdict("failed", False), *[""] * (len(headings) - 1))
        if error := fields.get("error"):
            is_named = re.match(f"'?{re.escape(outcome.source)}[ :,']", error)
            tell(error if is_named else f"{outcome.source}: {error}", "error")
    failed = sum("error" in entry for entry in entries)
    verdict = {"error": f"{failed} of {counted(len(entries), 'model')} failed"} if failed else {}
    if as_json:
        say_json({"results": entries, **verdict})
    else:
        # The folder that they all share is named once, which leaves room for the other columns.
        shared = os.path.commonprefix(list(rows))  # noqa: RUF071 (cut at a slash below)
        folder = shared[: shared.rfind("/") + 1]
        heading = (f"in {folder}" if folder else "source", *headings)
        say_table(
            [heading, *((source.removeprefix(folder), *cells) for source, cells in rows.items())], indent=""
        )
    if failed:
        tell(verdict["error"], "error")
        sys.exit(1)
