"""Between recordings and the tensors that a model has for them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable, warn
from mil2onnx.interface import Interface, Port
from mil2onnx.media import recording_files
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.input_kind import InputKind, Loaded
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions

_MOST_CHANNELS = 8
_PCM_RANGE = 32768  # An input of integers takes 16-bit samples.


@dataclass(frozen=True)
class Layout:
    time_axis: int
    channel_axis: int | None = None
    channels: int = 1


@dataclass(frozen=True)
class Recording:
    """A file that suits an input. Its samples are read when they are needed, at the model's rate."""

    file: InputFile
    rate: int
    layout: Layout
    expected_length: int  # By its header, in samples at that rate. It is 0 if that does not say.

    def blocks(self, port: Port) -> Iterator[Array]:
        """Its samples with the input's channels and axes, but for time, which is swapped with the first."""
        layout = self.layout
        for samples in recording_files.blocks(self.file, self.rate):
            if layout.channels == 1:
                samples = samples.mean(axis=1, keepdims=True)
            elif samples.shape[1] == 1:
                samples = samples.repeat(layout.channels, axis=1)
            if np.dtype(port.dtype).kind == "i":
                samples = np.rint(samples * _PCM_RANGE).clip(-_PCM_RANGE, _PCM_RANGE - 1)
            shape = [layout.channels if axis == layout.channel_axis else 1 for axis in range(len(port.shape))]
            shape[layout.time_axis], shape[0] = shape[0], len(samples)
            yield samples.reshape(shape)


def _bounds(port: Port, axis: int) -> tuple[int, float]:
    size = port.shape[axis]
    least, most = (size, size) if isinstance(size, int) else port.flexible.bounds(axis)
    return least, math.inf if most is None else most


def layout_of(port: Port) -> Layout | None:
    """A port's time axis, which is its longest, and any axis of channels. None for any other shape."""
    long_axes = [axis for axis in range(len(port.shape)) if _bounds(port, axis)[1] > _MOST_CHANNELS]
    if len(long_axes) > 1 and isinstance(port.shape[0], str) and long_axes[0] == 0:
        del long_axes[0]  # It is a batch.
    if not long_axes or port.color or port.dtype == "object":
        return None
    time_axis = max(reversed(long_axes), key=lambda axis: _bounds(port, axis)[1])
    others = {axis: _bounds(port, axis)[0] for axis in range(len(port.shape)) if axis != time_axis}
    wide = [(axis, size) for axis, size in others.items() if size > 1]
    if len(wide) > 1 or any(size > _MOST_CHANNELS for _, size in wide):
        return None
    return Layout(time_axis, *wide[0]) if wide else Layout(time_axis)


def longest(port: Port, axis: int) -> int | None:
    most = _bounds(port, axis)[1]
    return None if math.isinf(most) else int(most)


def to_tensor(recording: Recording, port: Port) -> Array:
    """The whole recording. A short one is followed by silence, and a long one is never cut."""
    port = port.for_one_step()
    axis, data, length = recording.layout.time_axis, bytearray(), 0
    if recording.expected_length > _bounds(port, axis)[1] + recording.rate:  # A header may only estimate.
        _require_room(recording, port, recording.expected_length)
    _require_within_limit(recording, recording.expected_length)
    for block in recording.blocks(port):
        length += len(block)
        _require_room(recording, port, length)
        _require_within_limit(recording, length)
        data += block.tobytes()
    listed = [shape[axis] for shape in port.flexible.enumerated if shape[axis] >= length]
    is_listed = listed and isinstance(port.shape[axis], str)
    wanted = min(listed) if is_listed else max(length, _bounds(port, axis)[0])
    if wanted > length:
        warn(f"silence is added after a recording, as the model takes {_described(wanted, recording.rate)}")
        _require_within_limit(recording, wanted)
        data += bytes((wanted - length) * block[0].nbytes)
    return np.frombuffer(data, block.dtype).reshape(wanted, *block.shape[1:]).swapaxes(0, axis)


def _require_room(recording: Recording, port: Port, length: int) -> None:
    (least, most), rate = _bounds(port, recording.layout.time_axis), recording.rate
    if length > most:
        raise Mil2OnnxError(
            f"{recording.file} has {_described(max(length, recording.expected_length), rate)} at {rate} Hz, "
            f"but input '{printable(port.name)}' takes {'' if least == most else 'at most '}"
            f"{_described(most, rate)}: `frames` takes it window by window"
        )


def _require_within_limit(recording: Recording, length: int) -> None:
    if length * recording.layout.channels * np.float32().nbytes > limits.RECORDING_BYTES:
        raise Mil2OnnxError(
            f"the samples of {recording.file} take over {limits.size_text(limits.RECORDING_BYTES)}: "
            "`frames` takes it window by window"
        )


def _described(count: float, rate: int) -> str:
    return f"{count:,} samples ({count / rate:.5g} s)"


def to_samples(array: Array, port: Port) -> Array:
    """An output as sound, with a row for each moment and a column for each channel."""
    sizes = [size for size in array.shape if size != 1]
    if len(sizes) > 2 or (len(sizes) == 2 and min(sizes) > _MOST_CHANNELS) or not array.size:
        raise Mil2OnnxError(f"output '{printable(port.name)}', {shape_text(array.shape)}, is not one sound")
    samples = array.reshape(sizes[0] if sizes else 1, -1)
    return samples.T if samples.shape[0] < samples.shape[1] else samples


def _load(file: InputFile, port: Port, interface: Interface, options: InputOptions) -> Loaded:
    """Refuses what the input and the file's header rule out. No samples are read yet."""
    name, rate = printable(port.name), options.sample_rate or interface.sample_rate
    if not (layout := layout_of(port.for_one_step())):
        raise Mil2OnnxError(
            f"input '{name}', {port.dtype} {shape_text(port.shape)}, does not take the "
            "samples of a recording: compute its features yourself, and give a .npy file"
        )
    header = recording_files.header(file)
    if not rate:
        raise Mil2OnnxError(
            f"the model does not say which sample rate it takes: give that as `sample_rate` "
            f"({file} is at {header.rate} Hz, and is resampled if need be)"
        )
    if 1 not in (layout.channels, header.channels) and layout.channels != header.channels:
        raise Mil2OnnxError(
            f"{file} has {header.channels} channels, but input '{name}' takes {layout.channels}"
        )
    recording = Recording(file, rate, layout, round((header.seconds or 0) * rate))
    return Loaded(recording, to_tensor, is_recording=True)


KIND = InputKind(
    suffixes=lambda port: () if port.color else recording_files.SUFFIXES,
    recognises=lambda value, _: isinstance(value, InputFile) and recording_files.is_recording(value),
    load=_load,
)
