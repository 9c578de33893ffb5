"""Between recordings and the tensors that a model has for them."""

import math
from dataclasses import dataclass

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable, warn
from mil2onnx.interface import Interface, Port
from mil2onnx.media import recording_files
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.input_kind import InputKind, Loaded
from mil2onnx.media.recording_files import Recording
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


def at_model_rate(recording: Recording, sample_rate: int | None) -> Recording:
    if sample_rate is None:
        warn(
            f"a recording at {recording.rate} Hz goes in as it is, since the model holds no sample rate: "
            "give the model's as `sample_rate`"
        )
        return recording
    return recording.at_rate(sample_rate)


def signal(recording: Recording, port: Port) -> tuple[Array, int]:
    """The samples with the input's axes and channels, however many they are, and the axis of time."""
    layout, samples = layout_of(port), recording.samples
    if layout is None:
        raise Mil2OnnxError(
            f"input '{printable(port.name)}', {port.dtype} {shape_text(port.shape)}, does not take the "
            "samples of a recording: compute its features yourself, and give a .npy file"
        )
    if layout.channels == 1:
        samples = samples.mean(axis=1, keepdims=True)
    elif samples.shape[1] == 1:
        samples = samples.repeat(layout.channels, axis=1)
    elif samples.shape[1] != layout.channels:
        raise Mil2OnnxError(
            f"{recording.name} has {samples.shape[1]} channels, "
            f"but input '{printable(port.name)}' takes {layout.channels}"
        )
    if np.dtype(port.dtype).kind == "i":
        samples = np.rint(samples * _PCM_RANGE).clip(-_PCM_RANGE, _PCM_RANGE - 1)
    shape = [1] * len(port.shape)
    shape[layout.time_axis] = len(samples)
    if layout.channel_axis is not None:
        shape[layout.channel_axis] = layout.channels
        samples = samples.T if layout.channel_axis < layout.time_axis else samples
    return samples.reshape(shape), layout.time_axis


def to_tensor(recording: Recording, port: Port) -> Array:
    """A short recording is followed by silence. A long one is never cut."""
    port = port.for_one_step()
    samples, axis = signal(recording, port)
    length, (least, most) = samples.shape[axis], _bounds(port, axis)

    def described(count: float) -> str:
        return f"{count:,} samples ({count / recording.rate:.4g} s)"

    if length > most:
        raise Mil2OnnxError(
            f"{recording.name} has {described(length)} at {recording.rate} Hz, but input "
            f"'{printable(port.name)}' takes {'' if least == most else 'at most '}{described(most)}: "
            "`frames` takes it window by window"
        )
    listed = [shape[axis] for shape in port.flexible.enumerated if shape[axis] >= length]
    wanted = min(listed) if listed and isinstance(port.shape[axis], str) else max(length, least)
    if wanted > length:
        warn(f"silence is added after a recording, as the model takes {described(wanted)}")
    return padded(samples, axis, 0, wanted - length)


def padded(samples: Array, axis: int, before: int, after: int) -> Array:
    return np.pad(samples, [(before, after) if each == axis else (0, 0) for each in range(samples.ndim)])


def to_samples(array: Array, port: Port) -> Array:
    """An output as sound, with a row for each moment and a column for each channel."""
    sizes = [size for size in array.shape if size != 1]
    if len(sizes) > 2 or (len(sizes) == 2 and min(sizes) > _MOST_CHANNELS) or not array.size:
        raise Mil2OnnxError(f"output '{printable(port.name)}', {shape_text(array.shape)}, is not one sound")
    samples = array.reshape(sizes[0] if sizes else 1, -1)
    return samples.T if samples.shape[0] < samples.shape[1] else samples


def _load(file: InputFile, _: Port, interface: Interface, options: InputOptions) -> Loaded:
    rate = options.sample_rate or interface.sample_rate
    recording = at_model_rate(recording_files.read_recording(file), rate)
    return Loaded(recording, to_tensor, sample_rate=recording.rate)


KIND = InputKind(
    suffixes=lambda port: () if port.color else recording_files.SUFFIXES,
    recognises=lambda value, _: isinstance(value, InputFile) and recording_files.is_recording(value),
    load=_load,
)
