"""The user's files for `calibrate`, as calls of the model."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.media import array_files
from mil2onnx.media.given import Given
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.many_files import Item, batch_size, find_items
from mil2onnx.media.steps import Steps
from mil2onnx.media.table_files import Table
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions, Options, no_progress
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.feeds import fit_all
from mil2onnx.runtime.state_buffers import StateBuffers

Calls: TypeAlias = list[dict[str, Array]]  # The inputs of calls that follow each other, from a fresh state.
T = TypeVar("T")

_MOST_FILES = 128
_FILES_PER_TEST = 4
# Files share these evenly. A video, a recording or a table is read until it has had its share.
_MOST_CALLS, _MOST_BYTES = 4096, 256 * limits.MIB


class _EnoughError(Exception):
    """A file has had its share."""


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many of the items, at even distances."""
    count = min(most, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


@dataclass(frozen=True)
class SampleFiles:
    used: list[Path]
    found: int  # How many there are, of which only some may be used.
    reading: InputOptions

    @classmethod
    def of(cls, interface: Interface, options: Options) -> Self:
        """The files of the folder or the pattern in `calibrate`, or the one file that it names."""
        assert options.calibrate is not None
        place, reading = os.fspath(options.calibrate), options.reading or InputOptions()
        port = _sole_input(interface, reading) or Port(name="calibrate", dtype="float32", shape=())
        paths = [item.path for item in find_items(replace(interface, inputs=(port,)), {port.name: place})]
        if not paths and not os.path.isfile(place):  # noqa: PTH113 (Path.is_file raises on too long a name)
            raise Mil2OnnxError(f"`calibrate` names {printable(place)}, which is no folder, pattern or file")
        return cls(spread(paths or [Path(place)], _MOST_FILES), len(paths) or 1, reading)

    @property
    def held_out(self) -> list[Path]:
        """Those that are kept out of the calibration, to measure the error on."""
        return spread(self.used, math.ceil((len(self.used) - 1) / _FILES_PER_TEST))


def read_calls(engine: Engine, path: Path, options: InputOptions, among: int) -> list[Calls]:
    """Runs one of so many files as a session would, and gives the calls that it made."""
    interface, state = engine.interface, StateBuffers(engine.interface.states)
    calls: Calls = []

    def call(given: Mapping[str, Any]) -> dict[str, Array]:
        feeds = fit_all(interface, given)
        size = sum(array.nbytes for array in feeds.values())
        if calls and among * len(calls) >= min(_MOST_CALLS, _MOST_BYTES / max(size, 1)):
            raise _EnoughError
        calls.append({name: array.copy() for name, array in feeds.items()})
        return engine.run(feeds, state)

    try:
        with suppress(_EnoughError):
            Steps(interface, as_given(interface, path, options), options).run(call, no_progress)
    except Mil2OnnxError as error:
        raise Mil2OnnxError(f"`calibrate` cannot use {printable(str(path))}: {error}") from error
    return [calls] if interface.states else [[feeds] for feeds in calls]


def replayed(engine: Engine, samples: Iterable[Calls], **more: Array) -> Iterator[dict[str, Array]]:
    """The outputs of each call."""
    for calls in samples:
        state = StateBuffers(engine.interface.states)
        for feeds in calls:
            yield engine.run(fit_all(engine.interface, feeds | more), state)


def _sole_input(interface: Interface, options: InputOptions) -> Port | None:
    """The input that a file without names is for, if only one needs a value."""
    free = [port for port in interface.inputs if port.name not in options.feed_back.values()]
    needed = [port for port in free if port.default is None] or free
    return needed[0] if len(needed) == 1 else None


def as_given(interface: Interface, path: Path, options: InputOptions) -> Given:
    """A file as the inputs that it names, or else as the model's one input."""
    content = array_files.read(InputFile.at(path)) if path.suffix.lower() in array_files.SUFFIXES else None
    names, port = [each.name for each in interface.inputs], _sole_input(interface, options)
    if isinstance(content, Table) or (isinstance(content, dict) and content.keys() & names):
        return Given.of({}, path)
    if port is None:
        raise Mil2OnnxError(f"the model has several inputs, so it needs an .npz with {listing(names)}")
    count = batch_size(interface, [Item(path.stem, {port.name: path})])
    return Given.of({port.name: [path] * count if count > 1 and content is None else path})
