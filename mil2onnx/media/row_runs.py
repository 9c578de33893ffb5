"""Runs the rows of a table: one by one, or many in a call where that gives the same values."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface
from mil2onnx.media import loading
from mil2onnx.media.context import stacked
from mil2onnx.media.input_kind import Loaded
from mil2onnx.media.rows import Rows
from mil2onnx.media.steps import Call, OpenBatched
from mil2onnx.media.table_files import Table
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions, Progress
from mil2onnx.runtime import feeds

Arrays = dict[str, Array]

_BLOCK_ROWS = 1024
_FEWEST_ROWS_FOR_BATCHES = 2000  # Fewer run alone in the time that a second conversion takes.
_MOST_SECONDS_A_ROW = 0.002  # A slower model gains little from a batch, and would need much memory for it.
_TIMED_ROWS = 8  # The first calls may be slow for other reasons.
_FIRST_COMPARED, _COMPARED_EVERY = 64, 256  # Which rows also run alone, to check the batches.


class RowRuns:
    def __init__(
        self, interface: Interface, table: Table, loaded: Mapping[str, Loaded], options: InputOptions
    ) -> None:
        self._interface, self._name, self._options = interface, table.name, options
        self._rows = Rows(interface, table, loaded)
        self._shared = loading.array_likes(interface, loaded)

    def __len__(self) -> int:
        return len(self._rows.lines)

    def inputs(self, index: int) -> dict[str, Any]:
        """The inputs of one row."""
        cells = {name: x[index] for name, x in self._rows.values.items() if x[index] is not None}
        typed = {name: x for name, x in cells.items() if isinstance(x, list | dict)}
        loaded = loading.load_all(self._interface, typed, self._options) if typed else {}
        return self._shared | cells | loading.array_likes(self._interface, loaded)

    def run(self, call: Call, open_batched: OpenBatched, progress: Progress) -> Arrays:
        """Each output, with a first axis of rows."""
        blocks = [range(len(self))[start : start + _BLOCK_ROWS] for start in range(0, len(self), _BLOCK_ROWS)]
        results = self._in_batches(call, open_batched, blocks, progress) if self._suits_batches() else None
        results = results or [self._one_by_one(call, block, progress) for block in blocks]
        return {name: _joined(name, results) for name in results[0]}

    def _suits_batches(self) -> bool:
        """A batch would pad an output whose size varies, and state goes from each row to the next."""
        return (
            len(self) >= _FEWEST_ROWS_FOR_BATCHES
            and not self._interface.states
            and not any(isinstance(size, str) for port in self._interface.outputs for size in port.shape[1:])
            and all(isinstance(values, np.ndarray) for values in self._rows.values.values())
        )

    def _alone(self, call: Call, index: int) -> Arrays:
        try:
            return call(self.inputs(index))
        except Mil2OnnxError as error:
            raise Mil2OnnxError(f"{self._name}: line {self._rows.lines[index]}: {error}") from error

    def _one_by_one(self, call: Call, block: range, progress: Progress) -> Arrays:
        results = []
        for index in block:
            results.append(self._alone(call, index))
            progress("Running rows", index + 1, len(self))
        return stacked(results)

    def _in_batches(
        self, call: Call, open_batched: OpenBatched, blocks: list[range], progress: Progress
    ) -> list[Arrays] | None:
        """The result of each block, or None if batches do not pay or a row differs from its run alone.

        A kernel may add in another order for a batch, and that rounding could decide a label.
        """
        alone, least_seconds = {}, float("inf")
        for index in range(_FIRST_COMPARED):
            started = time.perf_counter()
            alone[index] = self._alone(call, index)
            least_seconds = min(least_seconds, time.perf_counter() - started)
            if index >= _TIMED_ROWS and least_seconds > _MOST_SECONDS_A_ROW:
                return None
        if not (batched := open_batched()):
            return None
        results = []
        for block in blocks:
            together = self._together(*batched, block, alone[0]) or self._one_by_one(call, block, progress)
            samples = (*(index for index in alone if index in block), *block[::-_COMPARED_EVERY])
            for index in samples:
                if not _is_row_of(
                    together, index - block.start, alone.get(index) or self._alone(call, index)
                ):
                    return None
            results.append(together)
            progress("Running rows", block.stop, len(self))
        return results

    def _together(self, batched: Interface, call: Call, block: range, example: Arrays) -> Arrays | None:
        """Runs a block in one call. None if that fails, so that single rows can find the line to blame."""
        shared = feeds.fit_given(self._interface, self._shared)
        stacks = {name: np.broadcast_to(x, (len(block), *x.shape)) for name, x in shared.items()}
        stacks |= {name: np.asarray(x[block.start : block.stop]) for name, x in self._rows.values.items()}
        ranks = {port.name: len(port.shape) for port in batched.inputs}
        with suppress(Mil2OnnxError, ValueError):  # The batch replaces a first size of 1, or is a new axis.
            outputs = call({name: x.squeeze(1) if x.ndim > ranks[name] else x for name, x in stacks.items()})
            return {name: outputs[name].reshape(len(block), *x.shape) for name, x in example.items()}
        return None


def _is_row_of(together: Arrays, row: int, alone: Arrays) -> bool:
    return all(np.array_equal(together[name][row], x, x.dtype.kind == "f") for name, x in alone.items())


def _joined(name: str, blocks: list[Arrays]) -> Array:
    """An output of all the blocks. One whose shape varies becomes an array of arrays."""
    parts = [block[name] for block in blocks]
    if len({(part.shape[1:], part.dtype == object) for part in parts}) == 1:
        return np.concatenate(parts)
    return stacked([{name: row} for part in parts for row in part])[name]
