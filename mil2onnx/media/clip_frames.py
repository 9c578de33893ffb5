"""Runs a model over the pictures of a video, an animation or a TIFF."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.interface import Interface
from mil2onnx.media import photo_files, photo_inputs
from mil2onnx.media.clips import Clip
from mil2onnx.media.context import Photo
from mil2onnx.media.fits import fit_for
from mil2onnx.media.frames import OtherInputs
from mil2onnx.media.input_kind import Loaded
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions


class ClipFrames:
    """The calls for a clip. Several clips run side by side, and results are laid on the first."""

    def __init__(self, interface: Interface, loaded: Mapping[str, Loaded], options: InputOptions) -> None:
        self._ports = [port for port in interface.inputs if port.name in loaded and loaded[port.name].is_clip]
        self._clips: list[Clip] = [loaded[port.name].content for port in self._ports]
        self._others = OtherInputs(interface, loaded, {port.name for port in self._ports}, options.feed_back)
        self._fit, batch = fit_for(interface, options.fit), self._ports[0].shape[0]
        self._batch = max(batch, 1) if isinstance(batch, int) else 1
        self.file, self.expected_count = self._clips[0].file, self._clips[0].count

    def first(self) -> dict[str, Any]:
        return next(self._batches())[0]

    def run(
        self, call: Callable[[Mapping[str, Any]], dict[str, Array]]
    ) -> Iterator[tuple[dict[str, Array], Photo]]:
        """Each picture's outputs, and the picture. A model with a fixed batch gets that many at a time."""
        for inputs, photos in self._batches():
            outputs = call(inputs)
            self._others.feed_back(outputs)
            if self._batch == 1:
                yield outputs, photos[0]
                continue
            if others := [name for name, array in outputs.items() if array.shape[:1] != (self._batch,)]:
                raise Mil2OnnxError(
                    f"output {listing(others)} does not have a row for each frame of the batch"
                )
            for row, photo in enumerate(photos):
                yield {name: array[row : row + 1] for name, array in outputs.items()}, photo

    def _batches(self) -> Iterator[tuple[dict[str, Any], list[Photo]]]:
        moments = enumerate(self._moments())
        while group := list(itertools.islice(moments, self._batch)):
            filled = group + group[-1:] * (self._batch - len(group))
            fitted = {
                port.name: photo_inputs.fitted((images[index] for _, (_, images) in filled), port, self._fit)
                for index, port in enumerate(self._ports)
            }
            photos = [
                Photo(framing, images[0], frame, seconds)
                for (frame, (seconds, images)), framing in zip(group, fitted[self._ports[0].name][1])
            ]
            yield self._others.values | {name: tensor for name, (tensor, _) in fitted.items()}, photos

    def _moments(self) -> Iterator[tuple[float | None, list[Any]]]:
        """Each time, with the picture that each clip has then."""
        for pictures in itertools.zip_longest(*(clip.pictures() for clip in self._clips)):
            if None in pictures:
                raise Mil2OnnxError(f"{listing(clip.file for clip in self._clips)} differ in length")
            images = []
            for (_, picture), port in zip(pictures, self._ports):
                images.append(photo_files.as_shown(picture, port.float_pixels).copy())
                images[-1].info.clear()  # Its profile and its orientation have been applied.
            yield pictures[0][0], images
