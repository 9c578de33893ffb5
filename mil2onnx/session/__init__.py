"""`Session`: a model that is ready to run, from an ONNX file or straight from Core ML."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from mil2onnx.arguments import checked, require_kind
from mil2onnx.closing import Closable
from mil2onnx.disk.staging import require_outside
from mil2onnx.errors import Mil2OnnxError, listing, system_errors
from mil2onnx.evaluation.converting import convert
from mil2onnx.interface import Interface
from mil2onnx.keywords import SessionKeywords
from mil2onnx.media import loading, predictions
from mil2onnx.media.context import context_of
from mil2onnx.media.given import Given
from mil2onnx.media.many_files import find_items
from mil2onnx.media.steps import Call, PlainCalls, Steps
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions, Options, PathLike, Progress, SessionOptions, no_progress
from mil2onnx.runnable import OnnxModel, open_runnable
from mil2onnx.runtime import random_inputs
from mil2onnx.session.each_file import results_by_file
from mil2onnx.session.result import Result
from mil2onnx.session.supervisor import Supervisor
from mil2onnx.sources.coremltools_objects import ModelSource

__all__ = ["Result", "Session"]


class Session(Closable):
    """Runs a model and keeps its state. A Core ML source takes `convert`'s options, and is converted once.

    `ep` is "auto" or the name of an execution provider. One that is named either runs the model or raises.
    With `all_functions`, it runs any function of the model, and they share their state and their weights.
    Threads may share a session, and take turns if it has state.
    """

    @checked
    def __init__(
        self,
        model: "ModelSource | OnnxModel",
        ep: str = "auto",
        *,
        all_functions: bool = False,
        progress: Progress | None = None,
        **options: Unpack[SessionKeywords],
    ) -> None:
        self.input_options, self._progress = InputOptions.from_keywords(options), progress or no_progress
        chosen = Options.from_keywords(options, all_functions=all_functions)
        self._settings = SessionOptions.from_keywords(options)
        self._batched: dict[str, Supervisor | None] = {}  # By function, once a table has needed it.
        self._model = open_runnable(model, chosen, convert, self._progress, uses_cache=True)
        try:
            self._running: Supervisor | None = Supervisor(self._model, ep, self._settings)
        except BaseException:
            self._model.close()  # The traceback would keep its files.
            raise
        self._plain_calls = {
            name: PlainCalls(each, self.input_options) for name, each in self.interfaces.items()
        }

    def close(self) -> None:
        """Frees the model's memory and files. The session cannot be used afterwards."""
        self._running, self._batched = None, {}
        self._model.close()

    @property
    def _supervisor(self) -> Supervisor:
        if self._running is None:
            raise Mil2OnnxError("the session is closed")
        return self._running

    @property
    def interface(self) -> Interface:
        """The inputs, outputs, states and labels of the default function."""
        return next(iter(self.interfaces.values()))

    @property
    def interfaces(self) -> dict[str, Interface]:
        """The interface of each function that is loaded, by name."""
        return self._supervisor.interfaces

    @property
    def paths(self) -> list[Path]:
        """The files and folders that make up the model."""
        return self._model.paths

    @property
    def provider(self) -> str:
        """The name of the execution provider in use."""
        return self._supervisor.provider.name

    @property
    def placement(self) -> dict[str, int]:
        """How many nodes each provider runs. Empty before the first run where that waits for the shapes."""
        return self._supervisor.placement

    def run(self, inputs: Mapping[str, Any] | PathLike | Given, function: str | None = None) -> Result:
        """Runs the model. An input is array-like, a Pillow image, or the path of a file.

        `inputs` may itself be a file. For rows, frames or pages, each output gains a first axis.
        """
        interface, supervisor = self._interface_of(function), self._supervisor
        with system_errors():
            if (plain := self._plain_calls[interface.function]).takes(inputs, self.input_options):
                arrays = supervisor.run(interface.function, inputs)
                return Result(arrays, supervisor.interfaces[interface.function], plain.context, self.paths)
            if not isinstance(inputs, Given):
                encoding = self.input_options.encoding
                inputs = (
                    Given.of({}, inputs, encoding) if isinstance(inputs, str | os.PathLike) else Given(inputs)
                )
            steps = Steps(interface, inputs, self.input_options)
            with supervisor.as_one_call(steps.has_several):
                arrays, context = steps.run(
                    partial(supervisor.run, interface.function),
                    self._progress,
                    partial(self._with_batch, interface.function),
                )
        # A fallback may have brought another precision.
        return Result(arrays, self._interface_of(function), context, self.paths)

    def run_frames(self, inputs: Mapping[str, Any], function: str | None = None) -> Iterator[Result]:
        """Runs each frame of a video or an animation, or each page of a TIFF, as the iterator is read.

        No frame is kept, and state carries on from one to the next. Other inputs give one result.
        """
        name = self._interface_of(function).function
        with system_errors():
            steps = Steps(self._interface_of(function), Given(inputs), self.input_options)
            for arrays, context in steps.each_picture(
                lambda x: self._supervisor.run(name, x), self._progress
            ):
                yield Result(arrays, self._interface_of(function), context, self.paths)

    def run_many(
        self, inputs: Iterable[Mapping[str, Any]] | Mapping[str, Any], function: str | None = None
    ) -> Iterator[Result]:
        """Runs each of many sets of inputs, as the iterator is read. Each starts from the session's state.

        One set stands for many if an input of it is a folder or a pattern. Each result then has its `file`.
        """

        def run(given: Mapping[str, Any]) -> Result:
            with self._supervisor.as_one_call(keeps_changes=False):
                return self.run(given, function)

        interface = self._interface_of(function)
        if not isinstance(inputs, Mapping):
            require_kind("inputs", inputs, Sequence[Mapping[str, Any]])
            return map(run, inputs)
        if items := find_items(interface, inputs):
            return map(_or_raise, results_by_file(lambda files: run({**inputs, **files}), interface, items))
        return map(run, [inputs])

    @checked
    def random_inputs(
        self, seed: int = 0, given: Mapping[str, Any] | None = None, function: str | None = None
    ) -> dict[str, Array]:
        """The `given` inputs as arrays, with made-up values for the others."""
        interface = self._interface_of(function)
        with system_errors():
            return random_inputs.fill(
                interface, loading.arrays(interface, given or {}, self.input_options), seed
            )

    def get_state(self) -> dict[str, Array]:
        """A copy of the state."""
        return self._supervisor.get_state()

    @checked
    def set_state(self, state: Mapping[str, Any]) -> None:
        """Replaces the state with a copy of these arrays."""
        self._supervisor.set_state(state)

    def reset_state(self) -> None:
        """Sets the state to zeros, as it is at first."""
        self._supervisor.reset_state()

    @checked
    def save_state(self, path: PathLike) -> None:
        """Saves the state as an .npz."""
        from mil2onnx.media.array_files import save_npz

        require_outside(self.paths, Path(path))
        save_npz(Path(path), self.get_state())

    @checked
    def load_state(self, path: PathLike) -> None:
        """Replaces the state with one that was saved."""
        from mil2onnx.media.array_files import read_arrays

        self.set_state(read_arrays(Path(path)))

    @checked
    def save_outputs(self, outputs: Mapping[str, Array], path: PathLike) -> list[Path]:
        """Does `Result.save`, for any mapping of outputs."""
        return self._as_result(outputs).save(path)

    @checked
    def top_labels(
        self, outputs: Mapping[str, Array], count: int = 5, sample: int | None = None
    ) -> list[predictions.Label] | None:
        """Does `Result.top_labels`, for any mapping of outputs."""
        return self._as_result(outputs).top_labels(count, sample)

    @checked
    def detections(
        self, outputs: Mapping[str, Array], sample: int | None = None
    ) -> list[predictions.Detection] | None:
        """Does `Result.detections`. A plain dict is refused if it may have lost its photo."""
        return self._as_result(outputs).detections(sample)

    def _with_batch(self, function: str) -> tuple[Interface, Call] | None:
        from mil2onnx.session.batched import with_batch

        if function not in self._batched:
            self._batched[function] = with_batch(self._model, self._supervisor, function, self._settings)
        batched = self._batched[function]
        return (batched.interfaces[function], partial(batched.run, function)) if batched else None

    def _as_result(self, outputs: Mapping[str, Array]) -> Result:
        if isinstance(outputs, Result):
            return outputs
        return Result(outputs, self.interface, context_of(outputs), self.paths)

    def _interface_of(self, function: str | None) -> Interface:
        if function is None:
            return self.interface
        if not (isinstance(function, str) and function in self.interfaces):
            require_kind("function", function, str)  # `run` is not `checked`, which would slow a small model.
            cure = "" if self._model.options.all_functions else "; all_functions=True loads every function"
            raise Mil2OnnxError(
                f"the session has {listing(self.interfaces)}, and no function {function!r}{cure}"
            )
        return self.interfaces[function]


def _or_raise(outcome: Result | Mil2OnnxError) -> Result:
    if isinstance(outcome, Mil2OnnxError):
        raise outcome
    return outcome
