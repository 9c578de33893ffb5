"""Runs a model over a long signal, window by window."""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.media import loading, recording_inputs
from mil2onnx.media.context import Windows
from mil2onnx.media.input_kind import Loaded
from mil2onnx.media.recording_inputs import Recording
from mil2onnx.media.table_files import Table
from mil2onnx.media.table_inputs import numbers_of
from mil2onnx.mil import metadata
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions
from mil2onnx.runtime import feeds


@dataclass(frozen=True)
class _Signal:
    blocks: Callable[[], Iterable[Array]]  # In these, the axis of time is swapped with the first.
    axis: int
    window: int
    expected_length: int

    def windows(self, first: int, hop: int) -> Iterator[tuple[Array, int]]:
        """Each window, and how many of its samples are new. Silence comes before, and for ever after.

        The first takes `first` samples, and each other takes `hop`.
        """
        blocks, wanted = iter(self.blocks()), first
        rest = next(blocks)
        window = np.zeros((self.window, *rest.shape[1:]), rest.dtype)
        while True:
            while len(rest) < wanted and (block := next(blocks, None)) is not None:
                rest = np.concatenate([rest, block])
            new, rest = rest[:wanted], rest[wanted:]
            window = np.concatenate([window[wanted:], new, np.zeros_like(window[: wanted - len(new)])])
            yield window.swapaxes(0, self.axis), len(new)
            wanted = hop


class OtherInputs:
    """The inputs that a stream does not fill: those that stay as they are, and those that are fed back."""

    def __init__(
        self,
        interface: Interface,
        loaded: Mapping[str, Loaded],
        streamed: Collection[str],
        pairs: Mapping[str, str],
    ) -> None:
        _require_pairs(interface, pairs)
        if both := set(streamed) & set(pairs.values()):
            raise Mil2OnnxError(f"input {listing(both)} cannot take both a signal and what is fed back")
        self._pairs = pairs
        self.values = loading.array_likes(interface, {k: x for k, x in loaded.items() if k not in streamed})
        fed = [x for x in interface.inputs if x.name in pairs.values() and x.name not in self.values]
        for port, shape in zip(fed, feeds.default_shapes(interface, fed, {})):
            feeds.require_fillable(port, shape)
            self.values[port.name] = np.full(shape, port.default or 0, port.dtype)

    def feed_back(self, outputs: Mapping[str, Array]) -> None:
        self.values |= {name: outputs[output] for output, name in self._pairs.items()}


class Frames:
    """The calls for a signal, which is read as they go."""

    def __init__(self, interface: Interface, loaded: Mapping[str, Loaded], options: InputOptions) -> None:
        ports = {port.name: port.for_one_step() for port in interface.inputs}
        found = {name: _as_signal(ports[name], value.content) for name, value in loaded.items()}
        self._signals = {name: signal for name, signal in found.items() if signal}
        if not self._signals:
            raise Mil2OnnxError("`frames` needs a recording, or an array that is longer than its input")
        self._others = OtherInputs(interface, loaded, self._signals, options.feed_back)
        _require_state_given(interface, {*self._others.values, *self._signals})
        self.windows = _windows(self._signals, interface, options)
        # `frames` runs as a live stream would. A classifier that runs without it sees no silence first.
        self._first = self.windows.hop if options.frames else self.windows.size
        longest = max(signal.expected_length for signal in self._signals.values())
        self.expected_count = math.ceil(max(longest - self._first, 0) / self.windows.hop) + 1

    def first(self) -> dict[str, Any]:
        return next(self._inputs())

    def run(self, call: Callable[[Mapping[str, Any]], dict[str, Array]]) -> Iterator[dict[str, Array]]:
        """Each frame's outputs. After the last, `windows` has the signal's length."""
        for inputs in self._inputs():
            outputs = call(inputs)
            self._others.feed_back(outputs)
            yield outputs

    def _inputs(self) -> Iterator[dict[str, Any]]:
        length = 0
        for moment in zip(*(each.windows(self._first, self.windows.hop) for each in self._signals.values())):
            windows, counts = zip(*moment)
            if not any(counts):
                break
            length += max(counts)
            yield self._others.values | dict(zip(self._signals, windows))
        self.windows = replace(self.windows, signal_length=length)


def _windows(signals: Mapping[str, _Signal], interface: Interface, options: InputOptions) -> Windows:
    sizes = {signal.window for signal in signals.values()}
    size, stated = min(sizes), metadata.literal(interface.user_metadata, metadata.HOP, int) or 0
    hop = options.hop or (stated if 0 < stated <= size else None)
    if len(sizes) > 1 and hop is None:
        raise Mil2OnnxError(f"inputs {listing(signals)} take windows of different sizes: give `hop`")
    if hop and hop > size:
        raise Mil2OnnxError(f"`hop` {hop} would skip samples, as a window has {size}")
    return Windows(size=size, hop=hop or size, signal_length=0, fed_back=tuple(options.feed_back))


def _as_signal(port: Port, value: Any) -> _Signal | None:
    """An input as a signal to cut up: a recording, or an array that is too long on just one axis."""
    if isinstance(value, Recording):
        axis = value.layout.time_axis
        if not (window := recording_inputs.longest(port, axis)):
            raise Mil2OnnxError(
                f"input '{printable(port.name)}' takes any length: set a window with `shapes`"
            )
        return _Signal(lambda: value.blocks(port), axis, window, value.expected_length)
    if port.color or port.keys or port.dtype == "object":
        return None
    array = feeds.fit_type(port, numbers_of(port, value).squeeze() if isinstance(value, Table) else value)
    open_axes = [axis for axis, size in enumerate(port.shape) if size != 1]
    if array.ndim == len(open_axes):
        array = np.expand_dims(array, [axis for axis, size in enumerate(port.shape) if size == 1])
    if array.ndim != len(port.shape):
        return None
    most = [recording_inputs.longest(port, axis) or size for axis, size in enumerate(array.shape)]
    too_long = [axis for axis, size in enumerate(array.shape) if size > most[axis]]
    if len(too_long) != 1:
        return None
    (axis,) = too_long
    return _Signal(lambda: [array.swapaxes(0, axis)], axis, most[axis], array.shape[axis])


def _require_pairs(interface: Interface, feed_back: Mapping[str, str]) -> None:
    inputs, outputs = ({port.name: port for port in ports} for ports in (interface.inputs, interface.outputs))
    for output, name in feed_back.items():
        if output not in outputs or name not in inputs:
            raise Mil2OnnxError(
                f"`feed_back` takes OUT=IN, not {printable(f'{output}={name}')}: "
                f"the outputs are {listing(outputs)}, and the inputs {listing(inputs)}"
            )
        given, taken = outputs[output].shape, inputs[name].shape
        sizes = [pair for pair in zip(given, taken) if str not in map(type, pair)]
        if len(given) != len(taken) or any(one != other for one, other in sizes):
            raise Mil2OnnxError(
                f"output '{printable(output)}', {shape_text(given)}, "
                f"cannot be fed back to '{printable(name)}', {shape_text(taken)}"
            )
    if len(set(feed_back.values())) < len(feed_back):
        raise Mil2OnnxError("`feed_back` gives two outputs to one input")


def _require_state_given(interface: Interface, given: set[str]) -> None:
    """Refuses a missing input that an output matches, and suggests `feed_back`, as it is likely state."""
    flags = []
    missing = [port for port in interface.inputs if port.name not in given and port.default is None]
    for port in missing:
        alike = [output.name for output in interface.outputs if output.shape == port.shape]
        for output in difflib.get_close_matches(port.name, alike, n=1, cutoff=0):
            flags.append(printable(f"`feed_back` {output}={port.name}"))
    if flags:
        raise Mil2OnnxError(
            f"missing input {listing(port.name for port in missing)}: give it in `inputs` or, "
            "if it is state from the frame before, with\n  " + "\n  ".join(flags)
        )
