"""One call of `Session.run`: a single prediction, a frame for each window, or one for each row of a table."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface
from mil2onnx.media import array_files, loading
from mil2onnx.media.context import Context, Outputs, stacked
from mil2onnx.media.frames import Frames
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.recording_files import Recording
from mil2onnx.media.rows import Rows, TableInputs
from mil2onnx.media.table_files import Table
from mil2onnx.mil.types import Array
from mil2onnx.options import PathLike, Progress
from mil2onnx.runtime import feeds
from mil2onnx.runtime.in_place import overflow
from mil2onnx.runtime.input_settings import InputSettings

Inputs = Mapping[str, Any] | TableInputs


def read_inputs(file: InputFile, others: Mapping[str, Any]) -> Inputs:
    """What a file holds by name. `others` take the place of its own."""
    content = array_files.read(file)
    return (
        TableInputs(content, others)
        if isinstance(content, Table)
        else array_files.by_name(file, content) | {**others}
    )


@dataclass(frozen=True)
class Runner:
    interface: Interface
    settings: InputSettings
    call: Callable[[Mapping[str, Array]], dict[str, Array]]  # Runs the model on checked arrays.
    progress: Progress | None

    def run(self, inputs: Inputs | PathLike) -> Outputs:
        if isinstance(inputs, str | os.PathLike):
            inputs = read_inputs(InputFile.at(inputs), {})
        given = inputs.others if isinstance(inputs, TableInputs) else inputs
        loaded = loading.load_all(self.interface, given, self.settings)
        context = self._context(loaded)
        if isinstance(inputs, TableInputs):
            return self._run_rows(inputs.table, loaded, context)
        if self.settings.frames:
            return self._run_frames(Frames(self.interface, loaded, self.settings), context)
        return Outputs(self._run_once(loaded), context)

    def _context(self, loaded: Mapping[str, Any]) -> Context:
        """The first input that has photos, in the model's order, is the one that outputs are laid on."""
        values = [loaded[port.name] for port in self.interface.inputs if port.name in loaded]
        photos = next((each.photos for each in values if isinstance(each, loading.FittedPhotos)), ())
        rates = {each.rate for each in values if isinstance(each, Recording)}
        if len(rates) > 1:
            raise Mil2OnnxError(
                "the recordings have different sample rates: give the model's with --sample-rate"
            )
        return Context(photos=photos, sample_rate=rates.pop() if rates else self.settings.sample_rate)

    def _run_once(self, loaded: Mapping[str, Any]) -> dict[str, Array]:
        try:
            arrays = feeds.fit_all(self.interface, loaded)
        except Mil2OnnxError as error:  # A mask that is too long is best explained by the cache's size.
            if past_the_end := overflow(self.interface, loaded):
                raise Mil2OnnxError(f"{error}\n{past_the_end}") from error
            raise
        return self.call(arrays)

    def _run_frames(self, frames: Frames, context: Context) -> Outputs:
        results = []
        for inputs in frames:
            results.append(self._run_once(inputs))
            frames.feed_back(results[-1])
            if self.progress:
                self.progress("Running frames", len(results), len(frames))
        return Outputs(stacked(results), replace(context, steps=len(results), windows=frames.windows))

    def _run_rows(self, table: Table, loaded: Mapping[str, Any], context: Context) -> Outputs:
        if self.settings.frames:
            raise Mil2OnnxError("--frames takes a signal from -i, and no table of rows")
        rows, results = Rows(self.interface, table, loaded), []
        for line, inputs in rows:
            try:
                results.append(self._run_once(inputs))
            except Mil2OnnxError as error:
                raise Mil2OnnxError(f"{table.name}: line {line}: {error}") from error
            if self.progress:
                self.progress("Running rows", len(results), len(rows))
        return Outputs(
            stacked(results), replace(context, steps=len(results), photos=context.photos * len(rows))
        )
