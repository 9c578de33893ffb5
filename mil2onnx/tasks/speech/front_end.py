"""The parts that turn sound into a vector for each frame: a preprocessor and an encoder, or one that is both.

Exports spell their ports in many ways, so those are told apart by their types and shapes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from mil2onnx.interface import HEARD_FRAMES, Interface, Port
from mil2onnx.mil.types import Array
from mil2onnx.tasks.parts import Part, PartsFolder
from mil2onnx.tasks.speech import mel
from mil2onnx.tasks.speech.recogniser import Opener

if TYPE_CHECKING:
    from mil2onnx.session import Session

_LEAST_SAMPLES = 4000  # A shorter input is no recording, and convolutions have no room in it.
_FLEXIBLE_SAMPLES = 320_000  # For a model that takes more, as the cost of attention grows with the square.


@dataclass(frozen=True)
class Inputs:
    """A part's inputs, by what they are for."""

    signal: Port  # The samples, or their spectrogram.
    lengths: list[Port]
    masks: list[Port]
    flags: list[Port]  # Single floats, which some exports need to be 1.

    @classmethod
    def of(cls, part: Part) -> "Inputs | None":
        """Sorts a part's inputs by role. None if it takes more, such as a streaming encoder's caches."""
        ports = [port for port in part.inputs.values() if port.default is None]
        singles = [port for port in ports if all(size == 1 for size in port.shape)]
        masks = [port for port in ports if "mask" in port.name.lower() and port not in singles]
        signals = [port for port in ports if port not in singles + masks]
        if len(signals) != 1 or not _is_float(signals[0]) or part.interface.states:
            return None
        if signals[0].color or signals[0].name.endswith("ids"):  # Old text models take their ids as floats.
            return None
        flags = [port for port in singles if _is_float(port) and "len" not in port.name.lower()]
        signal = signals[0]
        if _window_frames(part.interface) and signal.flexible.default:
            # It would take less, but the preprocessor's last frames depend on where its sound ends.
            signal = replace(signal, shape=signal.flexible.default)
        return cls(signal, [port for port in singles if port not in flags], masks, flags)

    @property
    def takes_samples(self) -> bool:
        shape = self.signal.shape
        is_one_row = all(size == 1 or isinstance(size, str) for size in shape[:-1]) and len(shape) <= 3
        return is_one_row and (_most_size(self.signal) or math.inf) >= _LEAST_SAMPLES

    def feeds(self, signal: Array, length: int) -> dict[str, Array]:
        mask = (np.arange(signal.shape[-1]) < length)[None]
        return {
            self.signal.name: signal,
            **{port.name: np.array(length) for port in self.lengths},
            **{port.name: mask for port in self.masks},
            **{port.name: np.array(1) for port in self.flags},
        }


def _takes_samples(part: Part) -> bool:
    inputs = Inputs.of(part)
    return inputs is not None and inputs.takes_samples


def _most_size(port: Port) -> int | None:
    """Of its last axis, or None if that has no bound."""
    size = port.shape[-1]
    return size if isinstance(size, int) else port.flexible.bounds(len(port.shape) - 1)[1]


def find_front_end(folder: PartsFolder, encoders: Sequence[Part]) -> dict[str, Part] | None:
    """The first encoder that we can feed, with its preprocessor if it needs one and there is one."""
    for encoder in encoders:
        if (inputs := Inputs.of(encoder)) is None:
            continue
        if inputs.takes_samples:
            return {"encoder": encoder}
        for part in (part for part in folder.having() if part not in encoders and _takes_samples(part)):
            if (spectrogram := _spectrogram_port(part)) and _may_match(spectrogram, inputs.signal):
                return {"preprocessor": part, "encoder": encoder}
        # These are the ports of NeMo's spectrogram, which we can compute.
        if inputs.lengths and inputs.signal.shape[:-1] in ((1, 80), (1, 128)):
            return {"encoder": encoder}
    return None


def counting_encoder(parts: Mapping[str, Part]) -> Part | None:
    """The encoder, if it is told how much of its window is sound."""
    encoder = parts["encoder"]
    inputs = Inputs.of(encoder)
    return encoder if inputs and inputs.lengths and len(encoder.interfaces) == 1 else None


def _window_frames(interface: Interface) -> dict[str, int | None]:
    """How many frames a whole window gives, for each output that `length` has cut to the heard ones."""
    cut = (port for port in interface.outputs if HEARD_FRAMES in port.shape)
    return {port.name: port.flexible.bounds(port.shape.index(HEARD_FRAMES))[1] for port in cut}


@dataclass(frozen=True)
class Encoded:
    outputs: Mapping[str, Array]
    samples: int  # How many the model was given, with the padding.
    window_frames: Mapping[str, int | None]

    def samples_in_a_frame(self, output: str, frames_given: int) -> float:
        return self.samples / (self.window_frames.get(output) or frames_given)


class FrontEnd:
    def __init__(self, parts: Mapping[str, Part], open_part: Opener) -> None:
        self._stages: list[tuple[Inputs, Session]] = []
        for part in filter(None, [parts.get("preprocessor"), parts["encoder"]]):
            inputs = Inputs.of(part)
            assert inputs is not None
            self._stages.append((inputs, open_part(part)))
        first, last = self._stages[0][0], self._stages[-1][0]
        self._audio = first.signal if first.takes_samples else None
        self._spectrogram = None if last.takes_samples else last.signal
        self.window = self._padded_size(None)

    def encode(self, samples: Array) -> Encoded:
        signal = np.pad(samples, (0, self._padded_size(len(samples)) - len(samples)))
        # A spectrogram is scaled by its spread, and a few frames have none.
        length, padded = min(max(len(samples), _LEAST_SAMPLES), len(signal)), len(signal)
        if self._audio:
            signal = signal.reshape([1] * (len(self._audio.shape) - 1) + [-1])
        elif self._spectrogram:
            signal, length = mel.spectrogram(signal, length, int(self._spectrogram.shape[1]))
        *preprocessors, (inputs, encoder) = self._stages
        for own, session in preprocessors:
            outputs = session.run(own.feeds(signal, length))
            signal = max(outputs.values(), key=np.size)
            length = length_in(outputs, otherwise=length // mel.HOP + 1)
        return Encoded(encoder.run(inputs.feeds(signal, length)), padded, _window_frames(encoder.interface))

    def _padded_size(self, count: int | None) -> int:
        """The fewest samples that the parts take for `count` of them, or else the size of a window."""
        if self._audio and isinstance(self._audio.shape[-1], int):
            return self._audio.shape[-1]
        if self._spectrogram is None:
            assert self._audio is not None
            return _allowed_size(self._audio, count and max(count, _LEAST_SAMPLES), _FLEXIBLE_SAMPLES)
        wanted = count and math.ceil(max(count, _LEAST_SAMPLES) / mel.HOP) + 1
        frames = _allowed_size(self._spectrogram, wanted, _FLEXIBLE_SAMPLES // mel.HOP + 1)
        size = (frames - 1) * mel.HOP
        return _allowed_size(self._audio, size, size) if self._audio else size


def length_in(outputs: Mapping[str, Array], otherwise: int) -> int:
    """How many frames a part says that the sound fills."""
    return next((int(array.item()) for array in outputs.values() if array.size == 1), otherwise)


def _allowed_size(port: Port, wanted: int | None, usual: int) -> int:
    """The least size of its last axis that holds `wanted`, or else the one nearest to `usual`."""
    if isinstance(port.shape[-1], int):
        return port.shape[-1]
    wanted = wanted or usual
    if sizes := sorted(shape[-1] for shape in port.flexible.enumerated):
        return next((size for size in sizes if size >= wanted), sizes[-1])
    low, high = port.flexible.bounds(len(port.shape) - 1)
    return max(low, min(wanted, high or wanted))


def _is_float(port: Port) -> bool:
    return port.dtype.startswith("float")


def _spectrogram_port(part: Part) -> Port | None:
    return next((port for port in part.outputs.values() if len(port.shape) >= 3), None)


def _may_match(given: Port, taken: Port) -> bool:
    pairs = zip(given.shape, taken.shape)
    return len(given.shape) == len(taken.shape) and all(
        a == b or isinstance(a, str) or isinstance(b, str) for a, b in pairs
    )
