"""All that `run` does with a session: one run or one for each file, and the files that it saves."""

import errno
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mil2onnx.disk.reservations import Reservations
from mil2onnx.disk.snapshot import Snapshot
from mil2onnx.disk.staging import require_outside
from mil2onnx.errors import Mil2OnnxError, system_errors
from mil2onnx.media.given import Given
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.many_files import Item, find_items
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions, PathLike, Progress
from mil2onnx.runtime.random_inputs import advising
from mil2onnx.session import Result, Session, reports
from mil2onnx.session.each_file import results_by_file
from mil2onnx.version import __version__

if TYPE_CHECKING:
    from mil2onnx.session.folder_outputs import FolderOutputs

Report = dict[str, Any]

_INPUT, _OUTPUT, _STATE = "an input", "an output", "the state"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Request:
    given: Given
    seed: int | None  # With one, the inputs that are not given are made up.
    options: Mapping[str, Any]  # The session's keywords.
    output: Path | None
    load_state: Path | None
    save_state: Path | None

    @classmethod
    def of(
        cls,
        inputs: Mapping[str, Any],
        inputs_file: Any,
        seed: int | None,
        options: Mapping[str, Any],
        *paths: PathLike | None,
    ) -> Self:
        given = Given.of(inputs, inputs_file, InputOptions.from_keywords(options).encoding)
        chosen = {name: value for name, value in options.items() if value is not None}
        return cls(given, seed, chosen, *(None if path is None else Path(path) for path in paths))


class Job:
    """Carries out a request. Whatever can be found wrong with it is refused before the model runs."""

    def __init__(self, session: Session, request: Request) -> None:
        request = replace(request, given=request.given.with_pipes_read(session.interface))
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

    def run(self, on_report: Callable[[Report], None], progress: Progress) -> None:
        with system_errors():
            if self._run_clip(on_report):
                return
            if not self._items:
                on_report(self._run_once())
                return
            for done, report in enumerate(self._run_and_keep_each(), 1):
                progress("Running files", done, len(self._items))
                on_report(report)

    def _run_once(self) -> Report:
        output = self._request.output
        if output and output.stem == "*":
            raise Mil2OnnxError(f"{output} names many files, but no input is a folder or a pattern")
        if output:
            from mil2onnx.media import saving

            saving.require_format(output, self._session.interface)
            self._take([output], _OUTPUT)
        result, saved = self._predict({}), []
        if output:
            self._take(saving.planned_files(output, result.interface, result), _OUTPUT)
            saved = result.save(output)
        report = reports.describe(self._session, result, saved)
        if self._request.save_state:
            self._session.save_state(self._request.save_state)
        return report

    def _run_clip(self, on_report: Callable[[Report], None]) -> bool:
        """Reports on each frame, or returns False if no input is a clip that can be streamed."""
        session, request, named = self._session, self._request, self._request.given.named
        images = {x.name: named[x.name] for x in session.interface.inputs if x.color and x.name in named}
        if self._items or request.given.table or all(isinstance(x, np.ndarray) for x in images.values()):
            return False
        from mil2onnx.session import each_frame

        if not (clip := each_frame.clip_to_stream(session, images, request.output)):
            return False
        self._take(filter(None, [request.output]), _OUTPUT)
        if request.load_state:
            session.load_state(request.load_state)
        results = session.run_frames({**named, **self._random_inputs(named, has_hints=False)})
        each_frame.report_and_save(session, clip, results, request.output, on_report)
        if request.save_state:
            session.save_state(request.save_state)
        return True

    def _run_and_keep_each(self) -> Iterator[Report]:
        """A report for each file, once it is on the disk. Those that a stopped run finished do not run."""
        if self._request.output is None:
            yield from self._run_each(self._items, None)
            return
        from mil2onnx.session.folder_outputs import FolderOutputs

        outputs = FolderOutputs(self._request.output, self._session.interface)
        self._take([outputs.results, outputs.journal.path], "the results")
        for item in self._items:
            self._take(outputs.paths(item), f"the output for {item.path}")
        outputs.require_free(self._items)
        fingerprints = self._fingerprints()
        is_left = [not outputs.finished(each) for each in fingerprints]
        new_reports = self._run_each(list(itertools.compress(self._items, is_left)), outputs)
        for item, fingerprint, must_run in zip(self._items, fingerprints, is_left):
            if must_run:
                outputs.journal.add(fingerprint, report := next(new_reports))
                yield report
            else:
                yield {**(outputs.journal.earlier(fingerprint) or {}), "file": item.path, "resumed": True}
        outputs.complete(fingerprints)

    def _fingerprints(self) -> list[str]:
        """For each file, a digest of all that its result depends on."""
        from mil2onnx.session.journal import fingerprint_of

        request, model = self._request, [Snapshot.of(path).digest for path in self._session.paths]
        varying = {name for item in self._items for name in item.files}
        shared = {name: value for name, value in request.given.named.items() if name not in varying}
        settings = __version__, self._session.provider, request.options, request.seed, request.load_state
        common = fingerprint_of(model, shared, settings, ascii(request.output))
        return [fingerprint_of(common, item.name, item.files) for item in self._items]

    def _run_each(self, items: list[Item], outputs: "FolderOutputs | None") -> Iterator[Report]:
        """A file that fails has an `error`, and does not stop the others. A full disk does."""
        for item, outcome in zip(items, results_by_file(self._predict, self._session.interface, items)):
            try:
                if isinstance(outcome, Mil2OnnxError):
                    raise outcome
                saved = self._save(outcome, item, outputs) if outputs else []
                report = reports.describe(self._session, outcome, saved)
            except Mil2OnnxError as error:
                if getattr(error.__cause__, "errno", None) in _NO_ROOM:
                    raise
                report = {"error": str(error)}
            yield {"file": item.path, **report}

    def _save(self, result: Result, item: Item, outputs: "FolderOutputs") -> list[Path]:
        from mil2onnx.media import saving

        for path in outputs.paths(item):
            self._take(saving.planned_files(path, result.interface, result), f"the output for {item.path}")
        return [file for path in outputs.paths(item) for file in outputs.save(result, path)]

    def _predict(self, files: Mapping[str, Any]) -> Result:
        if self._request.load_state:
            self._session.load_state(self._request.load_state)
        else:
            self._session.reset_state()
        named = {**self._request.given.named, **files}
        made_up = self._random_inputs(named)
        with advising(bool(made_up)):
            return self._session.run(replace(self._request.given, named={**named, **made_up}))

    def _random_inputs(self, given: Mapping[str, Any], has_hints: bool = True) -> dict[str, Array]:
        if self._request.seed is None:
            return {}
        options = self._session.input_options
        # What is given can suggest the others' sizes, but a whole signal is not the size of a frame.
        hints = given if has_hints and self._session.interface.is_flexible and not options.frames else {}
        inputs = self._session.random_inputs(self._request.seed, hints)
        return {name: x for name, x in inputs.items() if name not in (*given, *options.feed_back.values())}

    def _input_paths(self) -> Iterator[Path]:
        yield from (path for item in self._items for path in item.files.values())
        given = self._request.given
        texts = {port.name for port in self._session.interface.inputs if port.dtype == "object"}
        values = [x for name, x in given.named.items() if name not in texts or not isinstance(x, str)]
        for value in (given.file, *values):
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, InputFile):
                    yield each.path
                elif isinstance(each, str | os.PathLike) and os.path.isfile(path := os.path.expanduser(each)):  # noqa: PTH111, PTH113
                    yield Path(path)

    def _take(self, paths: Iterable[Path], use: str) -> None:
        paths = list(paths)
        require_outside(self._session.paths, *paths)
        self._reservations.take(paths, use)
