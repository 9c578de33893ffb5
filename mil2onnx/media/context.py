"""A run's outputs, with what it takes to relate them to the photo, recording or table that they came from."""

from collections.abc import Mapping, Sequence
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
    is_lost: bool = False  # The outputs are a plain mapping, which may have been copied from a result.

    def photo(self, sample: int) -> Photo | None:
        return self.photos[sample] if sample < len(self.photos) else None

    def step_starts(self) -> tuple[str, list[float]]:
        """The unit that steps are counted in (row, sample or seconds), and where each step starts."""
        steps = range(self.steps or 0)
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


def stacked(steps: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """Each output with a new first axis. One whose shape varies becomes an array of arrays."""
    result = {}
    for name in steps[0]:
        arrays = [step[name] for step in steps]
        if len({array.shape for array in arrays}) == 1:
            result[name] = np.stack(arrays)
        else:
            result[name] = np.fromiter(arrays, object, len(arrays))
    return result
