"""A run's outputs, with what it takes to relate them to the photo, recording or table that they came from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mil2onnx.interface import Interface, Port
from mil2onnx.media.framing import Framing
from mil2onnx.media.input_file import InputFile
from mil2onnx.mil.types import Array

if TYPE_CHECKING:
    from PIL import Image


@dataclass(frozen=True)
class Photo:
    framing: Framing
    source: "InputFile | Image.Image"  # A file is read again to draw on it, so as not to hold its pixels.
    frame: int | None = None  # Which picture of a video, an animation or a TIFF, from 0.
    seconds: float | None = None  # When that is shown. A page has no time.

    @property
    def place(self) -> tuple[str, float]:
        """What tells this picture from the others of its file, and its value."""
        return ("page", (self.frame or 0) + 1) if self.seconds is None else ("seconds", self.seconds)


@dataclass(frozen=True)
class Thresholds:
    """Which boxes count, for a detector with no suppression stage. The defaults are Ultralytics'."""

    confidence: float = 0.25
    iou: float = 0.7


@dataclass(frozen=True, kw_only=True)
class Windows:
    """How a signal was cut into frames. Sizes are in samples."""

    size: int
    hop: int
    signal_length: int
    fed_back: tuple[str, ...]  # The outputs that only carry state.


@dataclass(frozen=True, kw_only=True)
class Context:
    photos: tuple[Photo, ...] = ()  # One for each sample.
    sample_rate: int | None = None
    steps: int | None = None  # The number of frames or rows, which is then each output's first axis.
    windows: Windows | None = None
    thresholds: Thresholds = Thresholds()
    is_lost: bool = False  # The outputs are a plain mapping, which may have been copied from a result.

    @property
    def is_of_clip(self) -> bool:
        """Whether the photos are the pictures of a video, an animation or a TIFF."""
        return bool(self.photos) and self.photos[0].frame is not None

    def photo(self, sample: int) -> Photo | None:
        return self.photos[sample] if sample < len(self.photos) else None

    def step_starts(self) -> tuple[str, list[float]]:
        """The unit that steps are counted in (row, sample or seconds), and where each step starts."""
        steps = range(self.steps or 0)
        if self.is_of_clip:
            return self.photos[0].place[0], [photo.place[1] for photo in self.photos]
        if not self.windows:
            return "row", [step + 1 for step in steps]
        if not self.sample_rate:
            return "sample", [step * self.windows.hop for step in steps]
        return "seconds", [round(step * self.windows.hop / self.sample_rate, 6) for step in steps]

    def result_ports(self, interface: Interface) -> list[Port]:
        """The outputs that are not fed back, or all if there are no others."""
        fed_back = self.windows.fed_back if self.windows else ()
        return [port for port in interface.outputs if port.name not in fed_back] or list(interface.outputs)


class Outputs(dict[str, Array]):
    """Arrays by name, with their context."""

    def __init__(self, arrays: Mapping[str, Array], context: Context) -> None:
        super().__init__(arrays)
        self.context = context


def context_of(outputs: Mapping[str, Array]) -> Context:
    return outputs.context if isinstance(outputs, Outputs) else Context(is_lost=True)


class _Stack:
    """One output's arrays. While they are alike it keeps only their bytes, as frames come by the million."""

    def __init__(self, first: Array) -> None:
        self._first, self._count, self._bytes = first, 0, bytearray()
        self._arrays: list[Array] | None = None if first.dtype.kind in "biuf" else []

    def add(self, array: Array) -> None:
        if self._arrays is None and (array.shape, array.dtype) != (self._first.shape, self._first.dtype):
            alike = self.whole()
            self._arrays = [alike[index, ...] for index in range(self._count)]
        if self._arrays is None:
            self._bytes += array.tobytes()
        else:
            self._arrays.append(array)
        self._count += 1

    def whole(self) -> Array:
        if self._arrays is None:
            return np.frombuffer(self._bytes, self._first.dtype).reshape(self._count, *self._first.shape)
        if len({array.shape for array in self._arrays}) == 1:
            return np.stack(self._arrays)
        return np.fromiter(self._arrays, object, self._count)


def stacked(steps: Iterable[Mapping[str, Array]]) -> dict[str, Array]:
    """Each output with a new first axis. One whose shape varies becomes an array of arrays."""
    stacks: dict[str, _Stack] = {}
    for outputs in steps:
        stacks = stacks or {name: _Stack(array) for name, array in outputs.items()}
        for name, array in outputs.items():
            stacks[name].add(array)
    return {name: stack.whole() for name, stack in stacks.items()}
