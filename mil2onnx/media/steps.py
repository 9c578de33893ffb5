"""The calls of a model that one run stands for: a single one, or one for each frame or each row."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface
from mil2onnx.media import loading, predictions
from mil2onnx.media.context import Context, Photo, stacked
from mil2onnx.media.given import Given
from mil2onnx.media.input_kind import Loaded
from mil2onnx.mil.types import Array
from mil2onnx.options import InputOptions, Progress

if TYPE_CHECKING:
    from mil2onnx.media.clip_frames import ClipFrames

Call = Callable[[Mapping[str, Any]], dict[str, Array]]  # Runs the model once, on array-likes by name.
OpenBatched = Callable[[], tuple[Interface, Call] | None]  # Gives the model for any number of samples.


def _labels_a_recording(interface: Interface, loaded: Mapping[str, Loaded]) -> bool:
    """Whether a sound classifier with a window of one length is given a recording."""
    if not (interface.labels and interface.sample_rate) or interface.is_flexible or interface.states:
        return False
    return any(each.is_recording for each in loaded.values())


def _with_thresholds(context: Context, interface: Interface, options: InputOptions) -> Context:
    given = {name: x for name in ("confidence", "iou") if (x := getattr(options, name)) is not None}
    if not given:
        return context
    head = predictions.yolo_head(interface)
    if not head or ("iou" in given and not head.is_raw):
        raise Mil2OnnxError(
            "`confidence` is for a YOLO export with no suppression stage, and `iou` for a raw one: "
            "such a stage takes its thresholds as inputs"
        )
    return replace(context, thresholds=replace(context.thresholds, **given))


def _counted(
    frames: Iterator[dict[str, Array]], expected: int, progress: Progress
) -> Iterator[dict[str, Array]]:
    """Passes on outputs that are to be kept, unless there would be too much of them."""
    size = 0
    for done, outputs in enumerate(frames, 1):
        size += sum(array.nbytes for array in outputs.values())
        if size * max(expected / done, 1) > limits.FRAMES_BYTES:
            raise Mil2OnnxError(
                f"the outputs of all frames take over {limits.size_text(limits.FRAMES_BYTES)}: keep fewer "
                "with `outputs`, or take a video frame by frame, as run_frames and a .jsonl or .mp4 output do"
            )
        progress("Running frames", done, max(done, expected))
        yield outputs


class PlainCalls:
    """Tells the runs that need no `Steps`, which would cost a small model or a token noticeably."""

    def __init__(self, interface: Interface, options: InputOptions) -> None:
        is_plain = not options.frames and options.confidence is None and options.iou is None
        self._names = {port.name for port in interface.inputs} if is_plain else set()
        self._options, self.context = options, loading.context_of_inputs(interface, {}, options)

    def takes(self, inputs: object, options: InputOptions) -> TypeGuard[dict[str, Array]]:
        """Whether these are arrays by name, for a single call."""
        if type(inputs) is not dict or options is not self._options:
            return False
        return inputs.keys() <= self._names and set(map(type, inputs.values())) == {np.ndarray}


class Steps:
    def __init__(self, interface: Interface, given: Given, options: InputOptions) -> None:
        self._interface = interface
        self._loaded = loading.load_all(interface, given.named, options)
        context = loading.context_of_inputs(interface, self._loaded, options)
        self._context = _with_thresholds(context, interface, options)
        self._frames = self._clip = self._rows = None
        if given.table and options.frames:
            raise Mil2OnnxError("`frames` takes a signal from `inputs`, and no table of rows")
        if given.table:
            from mil2onnx.media.row_runs import RowRuns

            self._rows = RowRuns(interface, given.table, self._loaded, options)
        elif any(each.is_clip for each in self._loaded.values()):
            from mil2onnx.media.clip_frames import ClipFrames

            self._clip = ClipFrames(interface, self._loaded, options)
        elif options.frames or _labels_a_recording(interface, self._loaded):
            from mil2onnx.media.frames import Frames

            self._frames = Frames(interface, self._loaded, options)

    @property
    def has_several(self) -> bool:
        return any(each is not None for each in (self._frames, self._clip, self._rows))

    def first(self) -> dict[str, Any]:
        """The inputs of the first call."""
        if self._rows is not None:
            return self._rows.inputs(0)
        frames = self._frames or self._clip
        return frames.first() if frames else loading.array_likes(self._interface, self._loaded)

    def each_picture(self, call: Call, progress: Progress) -> Iterator[tuple[dict[str, Array], Context]]:
        """The outputs for each picture of a video, an animation or a TIFF, or else those of the whole run."""
        if self._clip is None:
            yield self.run(call, progress)
            return
        for done, (outputs, photo) in enumerate(self._clip.run(call), 1):
            progress("Running frames", done, max(done, self._clip.expected_count))
            yield outputs, replace(self._context, photos=(photo,))

    def run(
        self, call: Call, progress: Progress, open_batched: OpenBatched = lambda: None
    ) -> tuple[dict[str, Array], Context]:
        """The outputs, which have a new first axis for frames or rows."""
        if self._frames:
            arrays = stacked(_counted(self._frames.run(call), self._frames.expected_count, progress))
            count = len(next(iter(arrays.values())))
            return arrays, replace(self._context, steps=count, windows=self._frames.windows)
        if self._clip:
            return self._run_clip(self._clip, call, progress)
        if self._rows is None:
            return call(self.first()), self._context
        count = len(self._rows)
        context = replace(self._context, steps=count, photos=self._context.photos * count)
        return self._rows.run(call, open_batched, progress), context

    def _run_clip(
        self, clip: "ClipFrames", call: Call, progress: Progress
    ) -> tuple[dict[str, Array], Context]:
        photos: list[Photo] = []

        def frames() -> Iterator[dict[str, Array]]:
            for outputs, photo in clip.run(call):
                photos.append(replace(photo, source=clip.file))  # So that its pixels are not kept.
                yield outputs

        arrays = stacked(_counted(frames(), clip.expected_count, progress))
        arrays |= predictions.padded_boxes(self._interface, arrays)
        return arrays, replace(self._context, steps=len(photos), photos=tuple(photos))
