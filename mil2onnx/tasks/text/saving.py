"""Writes the results for texts as they come, so that memory does not grow with their number."""

import csv
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mil2onnx.display import json_ready
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.media.result_tables import cell
from mil2onnx.tasks.text.outputs import Kind

Report = dict[str, Any]  # On one text: its `line`, its `text`, `is_cut`, and the result under its kind.

_TABLE_COLUMNS = {
    "labels": ("label", "probability"),
    "entities": ("label", "start", "end", "entity", "score"),
}


def require_format(path: Path, kind: Kind | None = None) -> None:
    suffixes = [
        suffix for suffix in _WRITERS if kind in (None, "embedding") or suffix not in (".npy", ".npz")
    ]
    if path.suffix.lower() not in suffixes:
        raise Mil2OnnxError(f"cannot save {kind or 'results'} as {path}: end its name in {listing(suffixes)}")


def write_reports(path: Path, kind: Kind, reports: Iterable[Report]) -> None:
    _WRITERS[path.suffix.lower()](path, kind, reports)


def _write_npy(path: Path, _: Kind, reports: Iterable[Report]) -> None:
    """NumPy leaves room in a header for the first size to grow, so it is put right at the end."""
    with path.open("wb") as file:
        rows = width = 0
        for rows, report in enumerate(reports, 1):
            width = len(report["embedding"])
            if rows == 1:
                _write_header(file, rows, width)
            file.write(report["embedding"].astype("<f4").tobytes())
        file.seek(0)
        _write_header(file, rows, width)


def _write_header(file: BinaryIO, *shape: int) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})


def _write_npz(path: Path, kind: Kind, reports: Iterable[Report]) -> None:
    array = path.with_suffix(".npy")  # Both are in a scratch folder.
    _write_npy(array, kind, reports)
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        archive.write(array, "embeddings.npy")


def _write_json_lines(path: Path, _: Kind, reports: Iterable[Report]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(json_ready(report)) + "\n" for report in reports)


def _write_json(path: Path, _: Kind, reports: Iterable[Report]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write("[")
        for index, report in enumerate(reports):
            file.write(("," if index else "") + "\n" + json.dumps(json_ready(report)))
        file.write("\n]\n")


def _write_csv(path: Path, kind: Kind, reports: Iterable[Report]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(map(cell, row) for row in _table(kind, reports))


def _table(kind: Kind, reports: Iterable[Report]) -> Iterator[Sequence[Any]]:
    """A header, and a row for each embedding, best label or entity. A text with no entity keeps one row."""
    for index, report in enumerate(reports):
        result = report[kind]
        columns = _TABLE_COLUMNS.get(kind) or [f"embedding[{place}]" for place in range(len(result))]
        if not index:
            yield "line", "text", *columns
        rows = (
            [result] if kind == "embedding" else list(map(astuple, result[: 1 if kind == "labels" else None]))
        )
        for row in rows or [[""] * len(columns)]:
            yield report["line"], report["text"], *row


_WRITERS: dict[str, Callable[[Path, Kind, Iterable[Report]], None]] = {
    ".npy": _write_npy,
    ".npz": _write_npz,
    ".jsonl": _write_json_lines,
    ".json": _write_json,
    ".csv": _write_csv,
}
