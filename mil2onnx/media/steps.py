"""The calls of a model that one run stands for: a single one, or one for each frame or each row."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface
from mil2onnx.media import loading
from mil2onnx.media.context import Context, stacked
from mil2onnx.media.given import Given
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions, Progress

Call = Callable[[Mapping[str, Any]], dict[str, Array]]  # Runs the model once, on array-likes by name.
OpenBatched = Callable[[], tuple[Interface, Call] | None]  # Gives the model for any number of samples.


class Steps:
    def __init__(self, interface: Interface, given: Given, options: InputOptions) -> None:
        self._interface = interface
        self._loaded = loading.load_all(interface, given.named, options)
        self._context = loading.context_of_inputs(interface, self._loaded, options)
        self._frames = self._rows = None
        if given.table and options.frames:
            raise Mil2OnnxError("`frames` takes a signal from `inputs`, and no table of rows")
        if given.table:
            from mil2onnx.media.row_runs import RowRuns

            self._rows = RowRuns(interface, given.table, self._loaded, options)
        elif options.frames:
            from mil2onnx.media.frames import Frames

            self._frames = Frames(interface, self._loaded, options)

    def first(self) -> dict[str, Any]:
        """The inputs of the first call."""
        if self._rows is not None:
            return self._rows.inputs(0)
        return (
            loading.array_likes(self._interface, self._loaded)
            if self._frames is None
            else next(iter(self._frames))
        )

    def run(
        self, call: Call, progress: Progress, open_batched: OpenBatched
    ) -> tuple[dict[str, Array], Context]:
        """The outputs, which have a new first axis for frames or rows."""
        results = []
        if self._frames is not None:
            for inputs in self._frames:
                results.append(call(inputs))
                self._frames.feed_back(results[-1])
                progress("Running frames", len(results), len(self._frames))
            return stacked(results), replace(self._context, steps=len(results), windows=self._frames.windows)
        if self._rows is None:
            return call(self.first()), self._context
        count = len(self._rows)
        context = replace(self._context, steps=count, photos=self._context.photos * count)
        return self._rows.run(call, open_batched, progress), context
