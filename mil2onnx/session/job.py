"""All that `run` does with a session: one run or one for each file, and the files that it saves."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from mil2onnx.disk.reservations import Reservations
from mil2onnx.disk.staging import replacing, require_outside
from mil2onnx.display import json_ready
from mil2onnx.errors import Mil2OnnxError, system_errors
from mil2onnx.media.given import Given
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.many_files import find_items
from mil2onnx.mil.types import Array
from mil2onnx.options import PathLike, Progress
from mil2onnx.runtime.random_inputs import advising
from mil2onnx.session import Result, Session, reports
from mil2onnx.session.each_file import results_by_file

Report = dict[str, Any]

_RESULTS_FILE = "results.jsonl"
_INPUT, _OUTPUT, _STATE = "an input", "an output", "the state"


@dataclass(frozen=True)
class Request:
    given: Given
    seed: int | None  # With one, the inputs that are not given are made up.
    output: Path | None
    load_state: Path | None
    save_state: Path | None

    @classmethod
    def of(
        cls, inputs: Mapping[str, Any], inputs_file: Any, seed: int | None, *paths: PathLike | None
    ) -> Self:
        return cls(
            Given.of(inputs, inputs_file), seed, *(None if path is None else Path(path) for path in paths)
        )


class Job:
    """Carries out a request. Whatever can be found wrong with it is refused before the model runs."""

    def __init__(self, session: Session, request: Request) -> None:
        self._session, self._request = session, request
        self._items = find_items(session.interface, request.given.named)
        if request.given.table and (self._items or request.seed is not None):
            raise Mil2OnnxError("a table of rows cannot go with a folder, a pattern or `random_inputs`")
        if (request.load_state or request.save_state) and not session.interface.states:
            raise Mil2OnnxError("this model has no state to load or save")
        if self._items and request.save_state:
            raise Mil2OnnxError(
                "each of several files starts from the same state, so `save_state` cannot apply"
            )
        self._reservations = Reservations()
        self._reservations.note(self._input_paths(), _INPUT)
        self._reservations.note(filter(None, [request.load_state]), _STATE)
        self._take(filter(None, [request.save_state]), _STATE)

    def run(self, on_report: Callable[[Report], None], progress: Progress) -> list[Report]:
        found = []
        with system_errors(), ExitStack() as files:
            if frames := self._run_clip(on_report):
                return frames
            for report in self._run_each(files, progress) if self._items else [self._run_once()]:
                found.append(report)
                on_report(report)
        return found

    def _run_once(self) -> Report:
        output = self._request.output
        if output and output.stem == "*":
            raise Mil2OnnxError(f"{output} names many files, but no input is a folder or a pattern")
        if output:
            from mil2onnx.media import saving

            saving.require_format(output, self._session.interface)
            self._take([output], _OUTPUT)
        report = self._finish(self._predict({}), [output] if output else [], _OUTPUT)
        if self._request.save_state:
            self._session.save_state(self._request.save_state)
        return report

    def _run_clip(self, on_report: Callable[[Report], None]) -> list[Report]:
        """A report for each frame, if an input is a video or an animation that can be streamed."""
        session, request, named = self._session, self._request, self._request.given.named
        images = {x.name: named[x.name] for x in session.interface.inputs if x.color and x.name in named}
        if self._items or request.given.table or all(isinstance(x, np.ndarray) for x in images.values()):
            return []
        from mil2onnx.session import each_frame

        if not (clip := each_frame.clip_to_stream(session, images, request.output)):
            return []
        self._take(filter(None, [request.output]), _OUTPUT)
        if request.load_state:
            session.load_state(request.load_state)
        results = session.run_frames({**named, **self._random_inputs(named, has_hints=False)})
        found = each_frame.report_and_save(session, clip, results, request.output, on_report)
        if request.save_state:
            session.save_state(request.save_state)
        return found

    def _run_each(self, files: ExitStack, progress: Progress) -> Iterator[Report]:
        """A report for each file. One that fails has an `error`, and does not stop the others."""
        folder, suffixes, results_path = self._destinations()
        self._take(filter(None, [results_path]), "the results")
        planned = {
            item.name: [folder / f"{item.name}{suffix}" for suffix in suffixes] for item in self._items
        }
        for item in self._items:
            self._take(planned[item.name], f"the output for {item.path}")
        scratch = files.enter_context(replacing(results_path)) if results_path else os.devnull
        results = files.enter_context(Path(scratch).open("w", encoding="utf-8"))  # noqa: SIM115
        outcomes = results_by_file(self._predict, self._session.interface, self._items)
        for done, (item, outcome) in enumerate(zip(self._items, outcomes), 1):
            try:
                if isinstance(outcome, Mil2OnnxError):
                    raise outcome
                report = self._finish(outcome, planned[item.name], f"the output for {item.path}")
            except Mil2OnnxError as error:
                report = {"error": str(error)}
            report = {"file": item.path, **report}
            results.write(json.dumps(json_ready(report)) + "\n")
            progress("Running files", done, len(self._items))
            yield report

    def _predict(self, files: Mapping[str, Any]) -> Result:
        if self._request.load_state:
            self._session.load_state(self._request.load_state)
        else:
            self._session.reset_state()
        named = {**self._request.given.named, **files}
        made_up = self._random_inputs(named)
        with advising(bool(made_up)):
            return self._session.run(replace(self._request.given, named={**named, **made_up}))

    def _finish(self, result: Result, paths: list[Path], use: str) -> Report:
        """Saves the outputs, and reports on them."""
        for path in paths:
            from mil2onnx.media import saving

            self._take(saving.planned_files(path, result.interface, result), use)
        return reports.describe(self._session, result, [file for path in paths for file in result.save(path)])

    def _random_inputs(self, given: Mapping[str, Any], has_hints: bool = True) -> dict[str, Array]:
        if self._request.seed is None:
            return {}
        options = self._session.input_options
        # What is given can suggest the others' sizes, but a whole signal is not the size of a frame.
        hints = given if has_hints and self._session.interface.is_flexible and not options.frames else {}
        inputs = self._session.random_inputs(self._request.seed, hints)
        return {name: x for name, x in inputs.items() if name not in (*given, *options.feed_back.values())}

    def _destinations(self) -> tuple[Path, list[str], Path | None]:
        """The folder for outputs, the formats to save there, and the file of JSON lines."""
        from mil2onnx.media import saving

        output, interface = self._request.output, self._session.interface
        if output is None or output.suffix.lower() == ".jsonl":
            return Path(), [], output
        if output.stem == "*":
            saving.require_format(output, interface)
            return output.parent, [output.suffix], output.parent / _RESULTS_FILE
        if output.is_file() or (output.suffix.lower() in saving.SUFFIXES and not output.is_dir()):
            raise Mil2OnnxError(
                f"{output} is one file, and each input has outputs of its own: "
                'give `output` a folder, a pattern such as "out/*.json", or a .jsonl file'
            )
        suffixes = [".npz", ".png"] if saving.has_own_pictures(interface) else [".npz"]
        return output, suffixes, output / _RESULTS_FILE

    def _input_paths(self) -> Iterator[Path]:
        yield from (path for item in self._items for path in item.files.values())
        for value in (self._request.given.file, *self._request.given.named.values()):
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, InputFile):
                    yield each.path
                elif isinstance(each, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(each)):  # noqa: PTH111, PTH113
                    yield Path(path)

    def _take(self, paths: Iterable[Path], use: str) -> None:
        paths = list(paths)
        require_outside(self._session.paths, *paths)
        self._reservations.take(paths, use)
