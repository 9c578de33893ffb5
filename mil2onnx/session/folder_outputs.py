"""Where a run over many files puts its results. It replaces only files that such a run wrote."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mil2onnx.disk.own_files import OwnFiles
from mil2onnx.disk.staging import replacing
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface
from mil2onnx.media import result_tables, saving
from mil2onnx.media.many_files import Item
from mil2onnx.session.journal import Journal
from mil2onnx.session.result import Result

_RESULTS_FILE = "results.jsonl"


class FolderOutputs:
    def __init__(self, output: Path, interface: Interface) -> None:
        self._interface = interface
        self.suffixes, self.results = _formats_and_results(output, interface)
        self._folder = self.results.parent
        self._own = OwnFiles(self._folder)
        self.journal = Journal(self.results.with_name(f"{self.results.stem}.partial.jsonl"))

    def paths(self, item: Item) -> list[Path]:
        return [self._folder / f"{item.name}{suffix}" for suffix in self.suffixes]

    def require_free(self, items: Sequence[Item]) -> None:
        self._own.require_replaceable(self.results)
        for item in items:
            for path in self.paths(item):
                self._own.require_replaceable(path)

    def save(self, result: Result, path: Path) -> list[Path]:
        return saving.save_outputs(path, result.interface, result, self._own.claim)

    def finished(self, fingerprint: str) -> dict[str, Any] | None:
        """The report of a stopped run, if that succeeded on the same inputs and its files are still there."""
        report = self.journal.earlier(fingerprint)
        is_whole = report and "error" not in report and all(self._own.has(Path(x)) for x in report["saved"])
        return report if is_whole else None

    def complete(self, fingerprints: Sequence[str]) -> None:
        """Writes the file of all results, which takes the place of the journal."""
        with replacing(self.results) as scratch:
            if self.results.suffix.lower() == ".csv":
                result_tables.write_reports(
                    scratch, self._interface, lambda: self.journal.reports(fingerprints)
                )
            else:
                with scratch.open("w", encoding="utf-8") as file:
                    file.writelines(
                        json.dumps(report) + "\n" for report in self.journal.reports(fingerprints)
                    )
            self._own.claim(self.results, scratch)
        self.journal.path.unlink(missing_ok=True)
        self._own.forget_replaced()


def _formats_and_results(output: Path, interface: Interface) -> tuple[list[str], Path]:
    """The suffixes of what is saved for each file, and the file that has the results of all."""
    suffix = output.suffix.lower()
    if output.stem == "*":
        saving.require_format(output, interface)
        return [output.suffix], output.parent / _RESULTS_FILE
    if suffix in (".jsonl", ".csv") and not output.is_dir():
        if suffix == ".csv":
            result_tables.require_columns(interface)
        return [], output
    if output.is_file() or (suffix in saving.SUFFIXES and not output.is_dir()):
        raise Mil2OnnxError(
            f"{output} is one file, and each input has outputs of its own: "
            'give `output` a folder, a pattern such as "out/*.json", or a .jsonl or .csv file'
        )
    return [".npz", ".png"] if saving.has_own_pictures(interface) else [".npz"], output / _RESULTS_FILE
