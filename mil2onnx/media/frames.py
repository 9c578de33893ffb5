"""Runs a model over a long signal, window by window."""

import difflib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.media import loading, recording_inputs
from mil2onnx.media.context import Windows
from mil2onnx.media.input_kind import Loaded
from mil2onnx.media.recording_files import Recording
from mil2onnx.media.table_files import Table
from mil2onnx.media.table_inputs import numbers_of
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions
from mil2onnx.runtime import feeds


@dataclass(frozen=True)
class _Signal:
    samples: Array
    axis: int
    window: int

    def windows(self, hop: int, count: int) -> Iterator[Array]:
        """Each ends in `hop` new samples, as in a stream that starts and ends with silence."""
        after = count * hop - self.samples.shape[self.axis]
        padded = recording_inputs.padded(self.samples, self.axis, self.window - hop, after).swapaxes(
            0, self.axis
        )
        for start in range(0, count * hop, hop):
            yield padded[start : start + self.window].swapaxes(0, self.axis)


class Frames:
    """The inputs for each frame. `feed_back` takes one frame's outputs before the next is asked for."""

    def __init__(self, interface: Interface, loaded: Mapping[str, Loaded], settings: InputOptions) -> None:
        self._feed_back = settings.feed_back
        ports = {port.name: port for port in interface.inputs}
        _require_pairs(interface, settings.feed_back)
        found = {name: _as_signal(ports[name], value.content) for name, value in loaded.items()}
        self._signals = {name: signal for name, signal in found.items() if signal}
        if not self._signals:
            raise Mil2OnnxError("`frames` needs a recording, or an array that is longer than its input")
        if both := self._signals.keys() & settings.feed_back.values():
            raise Mil2OnnxError(f"input {listing(both)} cannot take both a signal and what is fed back")
        self.windows = _windows(self._signals, settings)
        self._others = loading.array_likes(
            interface, {name: x for name, x in loaded.items() if not found[name]}
        )
        fed = [ports[name] for name in settings.feed_back.values() if name not in self._others]
        for port, shape in zip(fed, feeds.default_shapes(interface, fed, {})):
            feeds.require_fillable(port, shape)
            self._others[port.name] = np.full(shape, port.default or 0, port.dtype)
        _require_state_given(interface, {*self._others, *self._signals})

    def __len__(self) -> int:
        return max(math.ceil(self.windows.signal_length / self.windows.hop), 1)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        streams = [signal.windows(self.windows.hop, len(self)) for signal in self._signals.values()]
        for windows in zip(*streams):
            yield self._others | dict(zip(self._signals, windows))

    def feed_back(self, outputs: Mapping[str, Array]) -> None:
        self._others |= {name: outputs[output] for output, name in self._feed_back.items()}


def _windows(signals: Mapping[str, _Signal], settings: InputOptions) -> Windows:
    sizes = {signal.window for signal in signals.values()}
    if len(sizes) > 1 and settings.hop is None:
        raise Mil2OnnxError(f"inputs {listing(signals)} take windows of different sizes: give `hop`")
    size, hop = min(sizes), settings.hop or min(sizes)
    if hop > size:
        raise Mil2OnnxError(f"`hop` {hop} would skip samples, as a window has {size}")
    length = max(signal.samples.shape[signal.axis] for signal in signals.values())
    return Windows(size=size, hop=hop, signal_length=length, fed_back=tuple(settings.feed_back))


def _as_signal(port: Port, value: Any) -> _Signal | None:
    """A recording always is one. An array is if it is too long on one axis, and fits otherwise."""
    if isinstance(value, Recording):
        samples, axis = recording_inputs.signal(value, port)
        window = recording_inputs.longest(port, axis)
        if not window:
            raise Mil2OnnxError(
                f"input '{printable(port.name)}' takes any length: set a window with `shapes`"
            )
        return _Signal(samples, axis, window)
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
    return _Signal(array, too_long[0], most[too_long[0]]) if len(too_long) == 1 else None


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
    """A missing input that an output matches is most likely state, so the error suggests the pair."""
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
