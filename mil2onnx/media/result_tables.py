"""Outputs as a table, with a row for each prediction, frame or box."""

import csv
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.media import predictions
from mil2onnx.media.context import context_of
from mil2onnx.mil.types import Array

Report = Mapping[str, Any]

_STEP_KEYS = ("page", "seconds", "sample")
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(path: Path, interface: Interface, outputs: Mapping[str, Array]) -> None:
    table = _boxes if predictions.is_detector(interface) else _values
    _write(path, *table(interface, outputs))


def require_columns(interface: Interface) -> None:
    """Refuses a model whose reports have nothing that fits in a table."""
    is_single = [all(size == 1 or isinstance(size, str) for size in port.shape) for port in interface.outputs]
    if not (
        any(is_single) or any(port.role for port in interface.outputs) or predictions.is_detector(interface)
    ):
        raise Mil2OnnxError(
            "one table for many files needs labels, boxes or single values, and this model gives arrays: "
            'give `output` a folder, or a pattern such as "out/*.csv"'
        )


def write_reports(path: Path, interface: Interface, reports: Callable[[], Iterable[Report]]) -> None:
    """Writes one table for the JSON reports of many files. It reads them twice, so as not to hold them."""
    labels = {port.name for port in interface.outputs if port.role == "label"}

    def records() -> Iterator[dict[str, Any]]:
        return (record for report in reports() for record in _records(report, labels))

    header = [*dict.fromkeys(key for record in records() for key in record if key != "error"), "error"]
    _write(path, header, ([record.get(key, "") for key in header] for record in records()))


def _records(report: Report, label_outputs: set[str]) -> Iterator[dict[str, Any]]:
    """A record for the file, or for each of its frames or boxes."""
    if "error" in report:
        yield {"file": report["file"], "error": report["error"]}
        return
    singles = {
        name: x["first_values"][0] for name, x in report["outputs"].items() if math.prod(x["shape"]) == 1
    }
    for part in report.get("steps") or report.get("samples") or [report]:
        record = {"file": report["file"], **{key: part[key] for key in _STEP_KEYS if key in part}}
        record |= part["labels"][0] if part.get("labels") else {}
        for name, value in part.get("values", singles).items():
            if not (part.get("labels") and name in label_outputs):
                record[f"{name}[0]" if name in (*record, "error") else name] = value
        for found in part.get("detections") or [{}]:
            yield record | {key: x for key, x in found.items() if key != "box"} | (found.get("box") or {})


def _write(path: Path, header: list[str], rows: Iterable[list[Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(cell, header))
        writer.writerows(map(cell, row) for row in rows)


def cell(value: Any) -> str:
    """A spreadsheet runs text that starts as a formula does, unless an apostrophe comes first."""
    if isinstance(value, np.ndarray):
        value = ", ".join(map(str, value.ravel()))
    if not isinstance(value, str):
        return str(value)  # NumPy prints the fewest digits that give the same number back.
    text = printable(str(value))
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text


def _values(interface: Interface, outputs: Mapping[str, Array]) -> tuple[list[str], Iterable[list[Any]]]:
    context = context_of(outputs)
    ports = context.result_ports(interface)
    if context.steps:
        count = context.steps
    elif len(ports) == 1 and outputs[ports[0].name].size:
        count = int(np.prod(outputs[ports[0].name].shape[:-1]))
    else:
        firsts = {outputs[port.name].shape[:1] for port in ports}
        count = firsts.pop()[0] if len(firsts) == 1 and () not in firsts else 1
    if not count:
        raise Mil2OnnxError("the outputs are empty, so they make no table")
    blocks = {port: outputs[port.name].reshape(count, -1) for port in ports}
    header = [
        name for port, block in blocks.items() for name in _column_names(interface, port, block.shape[1])
    ]
    # Python prints its own numbers faster, and with the same digits unless they had fewer bits.
    columns = [x.tolist() if x.dtype == float else x for block in blocks.values() for x in block.T]
    rows = map(list, zip(*columns))
    if not context.steps:
        return header, rows
    what, starts = context.step_starts()
    return [what, *header], ([start, *row] for start, row in zip(starts, rows))


def _column_names(interface: Interface, port: Port, count: int) -> list[str]:
    keys = interface.labels if port.role == "probabilities" else port.keys
    if len(keys) == count:
        return [f"{port.name}[{key}]" for key in keys]
    return [port.name] if count == 1 else [f"{port.name}[{index}]" for index in range(count)]


def _boxes(interface: Interface, outputs: Mapping[str, Array]) -> tuple[list[str], Iterable[list[Any]]]:
    header = ["sample", "label", "confidence", "x", "y", "width", "height", "left", "top", "right", "bottom"]
    rows = [
        [sample, *dataclasses.astuple(each)[:-1], *(dataclasses.astuple(each.box) if each.box else [""] * 4)]
        for sample in range(predictions.sample_count(interface, outputs))
        for each in predictions.detections(interface, outputs, sample) or ()
    ]
    return header, rows
