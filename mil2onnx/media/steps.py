"""The calls of a model that one run stands for: a single one, or one for each frame or each row."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface
from mil2onnx.media import loading
from mil2onnx.media.context import Context, stacked
from mil2onnx.media.given import Given
from mil2onnx.media.input_kind import Loaded
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions, Progress

Call = Callable[[Mapping[str, Any]], dict[str, Array]]  # Runs the model once, on array-likes by name.


def _labels_a_recording(interface: Interface, loaded: Mapping[str, Loaded]) -> bool:
    """Whether a sound classifier with a window of one length is given a recording."""
    if not (interface.labels and interface.sample_rate) or interface.is_flexible or interface.states:
        return False
    return any(each.sample_rate for each in loaded.values())


class Steps:
    def __init__(self, interface: Interface, given: Given, options: InputOptions) -> None:
        self._interface, self._options, self._table = interface, options, given.table
        self._loaded = loading.load_all(interface, given.named, options)
        self._context = loading.context_of_inputs(interface, self._loaded, options)
        self._frames = self._rows = None
        if given.table and options.frames:
            raise Mil2OnnxError("`frames` takes a signal from `inputs`, and no table of rows")
        if given.table:
            from mil2onnx.media.rows import Rows

            self._rows = Rows(interface, given.table, self._loaded)
        elif options.frames or _labels_a_recording(interface, self._loaded):
            from mil2onnx.media.frames import Frames

            self._frames = Frames(interface, self._loaded, options)

    def first(self) -> dict[str, Any]:
        """The inputs of the first call."""
        if self._rows is not None:
            return next(self._row_inputs())[1]
        return (
            loading.array_likes(self._interface, self._loaded)
            if self._frames is None
            else next(iter(self._frames))
        )

    def run(self, call: Call, progress: Progress) -> tuple[dict[str, Array], Context]:
        """The outputs, which have a new first axis for frames or rows."""
        results = []
        if self._frames is not None:
            for inputs in self._frames:
                results.append(call(inputs))
                self._frames.feed_back(results[-1])
                progress("Running frames", len(results), len(self._frames))
            return stacked(results), replace(self._context, steps=len(results), windows=self._frames.windows)
        if self._rows is None or self._table is None:
            return call(self.first()), self._context
        for line, inputs in self._row_inputs():
            try:
                results.append(call(inputs))
            except Mil2OnnxError as error:
                raise Mil2OnnxError(f"{self._table.name}: line {line}: {error}") from error
            progress("Running rows", len(results), len(self._rows))
        photos = self._context.photos * len(results)
        return stacked(results), replace(self._context, steps=len(results), photos=photos)

    def _row_inputs(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for line, cells in self._rows or ():
            yield (
                line,
                loading.array_likes(self._interface, loading.load_all(self._interface, cells, self._options)),
            )
