"""A run's outputs, with what it takes to relate them to the photo, recording or table that they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.interface import Interface, Port
from mil2onnx.media.input_file import InputFile
from mil2onnx.media.photo_inputs import Framing
from mil2onnx.mil.types import Array


@dataclass(frozen=True)
class Photo:
    framing: Framing
    source: InputFile | Image.Image | None  # To draw on. A file is read again, so as not to hold its pixels.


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

    def photo(self, sample: int) -> Photo | None:
        return self.photos[sample] if sample < len(self.photos) else None

    def step_starts(self) -> tuple[str, list[float]]:
        """What tells one step from another, and its value for each."""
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
    """To a user, a plain dict of arrays by name."""

    def __init__(self, arrays: Mapping[str, Array], context: Context) -> None:
        super().__init__(arrays)
        self.context = context


def context_of(outputs: Mapping[str, Array]) -> Context:
    return outputs.context if isinstance(outputs, Outputs) else Context()


def unbatched(outputs: Mapping[str, Array]) -> list[Mapping[str, Array]]:
    """The outputs for each photo, as a batch of one."""
    photos = context_of(outputs).photos
    if others := [name for name, array in outputs.items() if array.shape[:1] != (len(photos),)]:
        raise Mil2OnnxError(f"output {listing(others)} does not have a row for each photo of the batch")
    return [
        Outputs({name: array[row : row + 1] for name, array in outputs.items()}, Context(photos=(photo,)))
        for row, photo in enumerate(photos)
    ]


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
