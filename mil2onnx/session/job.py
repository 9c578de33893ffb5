"""All that `run` does with a session: one run or one for each file, and the files that it saves."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mil2onnx import stopping
from mil2onnx.disk.reservations import Reservations
from mil2onnx.disk.staging import replacing
from mil2onnx.errors import Mil2OnnxError, system_errors
from mil2onnx.media import saving
from mil2onnx.media.context import unbatched
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.many_files import Item, batch_size, find_items
from mil2onnx.media.rows import TableInputs
from mil2onnx.mil.types import Array
from mil2onnx.options import Progress
from mil2onnx.runtime.random_inputs import advising
from mil2onnx.session import Session, reports
from mil2onnx.session.running import Inputs

RESULTS_FILE = "results.jsonl"
_INPUT, _OUTPUT, _STATE = "an input", "an output", "the state"


@dataclass(frozen=True, kw_only=True)
class Request:
    inputs: Inputs
    inputs_file: Path | None = None
    seed: int | None = None  # With one, the inputs that are not given are made up.
    output: Path | None = None
    load_state: Path | None = None
    save_state: Path | None = None


class Job:
    """Whatever can be found wrong with the request is refused before the model runs."""

    def __init__(self, session: Session, request: Request) -> None:
        self._session, self._request = session, request
        inputs = request.inputs
        self._given = inputs.others if isinstance(inputs, TableInputs) else inputs
        self.items = find_items(session.interface, self._given)
        self._batch = batch_size(session.interface, self.items)
        if isinstance(inputs, TableInputs) and (self.items or request.seed is not None):
            raise Mil2OnnxError("a table of rows cannot go with a folder, a pattern or --random-inputs")
        if (request.load_state or request.save_state) and not session.interface.states:
            raise Mil2OnnxError("this model has no state to load or save")
        if self.items and request.save_state:
            raise Mil2OnnxError(
                "each of several files starts from the same state, so --save-state cannot apply"
            )
        self._reservations = Reservations()
        self._reservations.note(self._input_paths(), _INPUT)
        self._reservations.note(filter(None, [request.load_state]), _STATE)
        if request.save_state:
            self._take([request.save_state], _STATE)

    def run(self) -> dict[str, Any]:
        output = self._request.output
        if output and output.stem == "*":
            raise Mil2OnnxError(f"{output} names many files, but no input is a folder or a pattern")
        if output:
            saving.require_format(output, self._session.interface)
            self._take([output], _OUTPUT)
        report = self._finish(self._predict(self._given), [output] if output else [], _OUTPUT)
        if self._request.save_state:
            self._session.save_state(self._request.save_state)
        return report

    def run_each(self, progress: Progress | None) -> Generator[dict[str, Any], None, None]:
        """A report for each file. One that fails has an `error`, and does not stop the others."""
        folder, suffixes, results_path = self._destinations()
        self._take(filter(None, [results_path]), "the results")
        planned = {item.name: [folder / f"{item.name}{suffix}" for suffix in suffixes] for item in self.items}
        for item in self.items:
            self._take(planned[item.name], f"the output for {item.path}")
        with system_errors(), ExitStack() as stack:
            scratch = stack.enter_context(replacing(results_path)) if results_path else os.devnull
            results = stack.enter_context(Path(scratch).open("w", encoding="utf-8"))
            for done, (item, outputs) in enumerate(self._predictions(), 1):
                try:
                    found = outputs or self._predict_together([item])[0]
                    report = self._finish(found, planned[item.name], f"the output for {item.path}")
                except Mil2OnnxError as error:
                    report = {"error": str(error)}
                report = {"file": item.path, **report}
                results.write(reports.json_line(report) + "\n")
                if progress:
                    progress("Running files", done, len(self.items))
                yield report

    def _predictions(self) -> Iterator[tuple[Item, Mapping[str, Array] | None]]:
        """The files of a batch that fails get None, so that each is tried alone."""
        for start in range(0, len(self.items), self._batch):
            items = self.items[start : start + self._batch]
            outputs: list[Mapping[str, Array]] = []
            if len(items) > 1:
                with suppress(Mil2OnnxError):
                    outputs = self._predict_together(items)
            yield from itertools.zip_longest(items, outputs)

    def _predict_together(self, items: list[Item]) -> list[Mapping[str, Array]]:
        """The last file fills what is left of a batch."""
        stopping.note_more_work()
        if problems := [item.problem for item in items if item.problem]:
            raise Mil2OnnxError(problems[0])
        self._session.reset_state()
        if self._batch == 1:
            return [self._predict({**self._given, **items[0].files})]
        batch = items + items[-1:] * (self._batch - len(items))
        photos = {name: [item.files[name] for item in batch] for name in items[0].files}
        return unbatched(self._predict({**self._given, **photos}))[: len(items)]

    def _predict(self, given: Mapping[str, Any]) -> dict[str, Array]:
        inputs = self._request.inputs
        if self._request.load_state:
            self._session.load_state(self._request.load_state)
        made_up = self._made_up(given)
        with advising(bool(made_up)):
            return self._session.run(inputs if isinstance(inputs, TableInputs) else {**given, **made_up})

    def _finish(self, outputs: Mapping[str, Array], paths: list[Path], use: str) -> dict[str, Any]:
        """Saves the outputs, and reports on them."""
        session = self._session
        for path in paths:
            self._take(saving.planned_files(path, session.interface, outputs), use)
        saved = [file for path in paths for file in session.save_outputs(outputs, path)]
        return {
            "provider": session.provider,
            "precision": session.interface.precision,
            "placement": session.placement,
            "synthetic_weights": session.interface.synthetic_weights,
            **reports.describe(session.interface, outputs, saved),
        }

    def _made_up(self, given: Mapping[str, Any]) -> dict[str, Array]:
        if self._request.seed is None:
            return {}
        settings = self._session._input_settings
        # What is given can suggest the others' sizes, but a whole signal is not the size of a frame.
        hints = given if self._session.interface.is_flexible and not settings.frames else {}
        inputs = self._session.random_inputs(self._request.seed, hints)
        return {name: x for name, x in inputs.items() if name not in (*given, *settings.feed_back.values())}

    def _destinations(self) -> tuple[Path, list[str], Path | None]:
        """The folder for outputs, the formats to save there, and the file of JSON lines."""
        output, interface = self._request.output, self._session.interface
        if output is None or output.suffix.lower() == ".jsonl":
            return Path(), [], output
        if output.stem == "*":
            saving.require_format(output, interface)
            return output.parent, [output.suffix], output.parent / RESULTS_FILE
        if output.is_file() or (output.suffix.lower() in saving.SUFFIXES and not output.is_dir()):
            raise Mil2OnnxError(
                f"{output} is one file, and each input has outputs of its own: "
                'give -o a folder, a pattern such as "out/*.json", or a .jsonl file'
            )
        suffixes = [".npz", ".png"] if saving.has_own_pictures(interface) else [".npz"]
        return output, suffixes, output / RESULTS_FILE

    def _input_paths(self) -> Iterator[Path]:
        yield from filter(None, [self._request.inputs_file])
        yield from (path for item in self.items for path in item.files.values())
        for value in self._given.values():
            if isinstance(value, InputFile):
                yield value.path
            for text in value if isinstance(value, list) else [value]:
                if isinstance(text, str) and os.path.isfile(text):  # noqa: PTH113 (it may be any text)
                    yield Path(text)

    def _take(self, paths: Iterable[Path], use: str) -> None:
        self._reservations.take(map(self._session._outside_model, paths), use)
