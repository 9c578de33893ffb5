"""What outputs mean: summaries, top labels and detections."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, counted
from mil2onnx.interface import Interface
from mil2onnx.media.context import context_of
from mil2onnx.media.framing import Framing
from mil2onnx.mil.types import Array

if TYPE_CHECKING:
    from mil2onnx.media.yolo import Head

_FIRST_VALUES = 8


@dataclass(frozen=True)
class Label:
    label: str | int
    probability: float


@dataclass(frozen=True)
class Box:
    """A box in the pixels of the upright photo, and within its edges."""

    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True, kw_only=True)
class Detection:
    """A box by its centre and size, in the model's own units: usually fractions of the image.

    Given a photo, they are fractions of that photo, however it was fitted.
    """

    label: str | int
    confidence: float
    x: float
    y: float
    width: float
    height: float
    box: Box | None = None  # None unless the input was a photo.


def summarize(array: Array) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "dtype": "string" if array.dtype.kind == "U" else array.dtype.name,
        "shape": array.shape,
        "first_values": array.flat[:_FIRST_VALUES].tolist(),
    }
    if array.dtype.kind in "biuf":
        # A NaN or an infinity shows in the extremes. Without those, a long output need not be copied.
        is_finite = array.size and np.isfinite([array.min(), array.max()]).all()
        finite = array if is_finite else array[np.isfinite(array)]
        nans = 0 if is_finite else int(np.isnan(array).sum())
        if finite.size:
            summary |= {
                "min": finite.min().item(),
                "max": finite.max().item(),
                "mean": finite.mean(dtype=float).item(),
            }
        counts = {"nan_count": nans, "inf_count": array.size - finite.size - nans}
        summary |= {key: count for key, count in counts.items() if count}
    return summary


def _with_role(interface: Interface, outputs: Mapping[str, Array], role: str) -> Array | None:
    return next((outputs[port.name] for port in interface.outputs if port.role == role), None)


def _label(interface: Interface, index: int) -> str | int:
    return interface.labels[index] if index < len(interface.labels) else index


def _scores(interface: Interface, outputs: Mapping[str, Array]) -> Array | None:
    """A classifier's probabilities, with a row for each sample."""
    scores = _with_role(interface, outputs, "probabilities")
    if scores is None or not scores.size:
        return None
    classes = len(interface.labels)
    return scores.reshape(-1, classes if classes and scores.size % classes == 0 else scores.shape[-1])


def sample_count(interface: Interface, outputs: Mapping[str, Array]) -> int:
    """How many images, rows or frames have labels or detections of their own."""
    if (scores := _scores(interface, outputs)) is not None:
        return len(scores)
    if head := yolo_head(interface):
        return _table_count(outputs[head.output])
    boxes = _with_role(interface, outputs, "coordinates")
    return 1 if boxes is None else _table_count(boxes)


def _table_count(array: Array) -> int:
    """How many tables of boxes a detector's output has, over all its samples and frames."""
    if array.dtype == object:  # It has an array for each row or frame, as their sizes differ.
        return len(array) * _table_count(array[0])
    return math.prod(array.shape[:-2])


def _table_of(array: Array, sample: int) -> Array:
    if array.dtype == object:
        step, sample = divmod(sample, _table_count(array[0]))
        array = array[step]
    return np.asarray(array[np.unravel_index(sample, array.shape[:-2])])


def padded_boxes(interface: Interface, frames: Mapping[str, Array]) -> dict[str, Array]:
    """A suppression stage's outputs for several frames as whole arrays, with rows of zeros for no box."""
    padded = {}
    for port in interface.outputs:
        if port.role in ("confidence", "coordinates") and (tables := frames[port.name]).dtype == object:
            shape = np.max([table.shape for table in tables], axis=0)
            padded[port.name] = np.stack([np.pad(x, [(0, n) for n in shape - x.shape]) for x in tables])
    return padded


def _chosen(sample: int | None, count: int) -> int:
    if sample is None and count == 1:
        return 0
    if sample is None or sample not in range(count):
        raise Mil2OnnxError(f"these outputs are for {counted(count, 'sample')}: give sample=0 to {count - 1}")
    return sample


def top_labels(
    interface: Interface, outputs: Mapping[str, Array], count: int, sample: int | None = None
) -> list[Label] | None:
    rows = _scores(interface, outputs)
    if rows is None:
        return None
    scores = rows[_chosen(sample, len(rows))]
    best = np.argsort(-scores, kind="stable")[:count].tolist()
    return [Label(_label(interface, index), float(scores[index])) for index in best]


def _has_suppression_stage(interface: Interface) -> bool:
    return {"confidence", "coordinates"} <= {port.role for port in interface.outputs}


def yolo_head(interface: Interface) -> "Head | None":
    """The output with the boxes, for an Ultralytics export that has no suppression stage."""
    if "task" not in interface.user_metadata or _has_suppression_stage(interface):
        return None
    from mil2onnx.media.yolo import head_of

    return head_of(interface)


def is_detector(interface: Interface) -> bool:
    return _has_suppression_stage(interface) or bool(yolo_head(interface))


def detections(
    interface: Interface, outputs: Mapping[str, Array], sample: int | None = None
) -> list[Detection] | None:
    if not is_detector(interface):
        return None
    context = context_of(outputs)
    if context.is_lost and any(port.color for port in interface.inputs):
        raise Mil2OnnxError(
            "a plain dict does not say how its photo was fitted, so its boxes cannot be placed: give the "
            "Result or its copy(), or Result(outputs, session.interface) for boxes in the model's own frame"
        )
    sample = _chosen(sample, sample_count(interface, outputs))
    photo, head = context.photo(sample), yolo_head(interface)
    if head:
        classes, scores, coordinates = head.decode(
            _table_of(outputs[head.output], sample), context.thresholds
        )
        labels: list[str | int] = [head.names[index] for index in classes]
        if photo and not head.is_relative:
            coordinates = coordinates / np.tile(photo.framing.input_size, 2)
    else:
        labels, scores, coordinates = _kept_by_stage(interface, outputs, sample)
    boxes: list[Box | None] = [None] * len(coordinates)
    if photo and len(coordinates):
        coordinates, corners = _in_photo(coordinates, photo.framing)
        boxes = [Box(*each) for each in corners.round(1).tolist()]
    return [
        Detection(label=label, confidence=score, x=x, y=y, width=width, height=height, box=box)
        for label, score, (x, y, width, height), box in zip(
            labels, scores.tolist(), coordinates.tolist(), boxes
        )
    ]


def _kept_by_stage(
    interface: Interface, outputs: Mapping[str, Array], sample: int
) -> tuple[list[str | int], Array, Array]:
    """The labels, scores and coordinates that a suppression stage gave for one sample."""
    names = {port.role: port.name for port in interface.outputs}
    scores, boxes = (_table_of(outputs[names[role]], sample) for role in ("confidence", "coordinates"))
    is_found = scores.any(axis=1)  # Rows of zeros only pad the output.
    scores = scores[is_found]
    labels = [_label(interface, int(row.argmax())) for row in scores]
    return labels, scores.max(axis=1, initial=-np.inf), boxes[is_found].astype(float)


def _in_photo(coordinates: Array, framing: Framing) -> tuple[Array, Array]:
    """The boxes as a stretched photo would have given them, and their corners in the photo's pixels."""
    # Core ML asks for fractions, but some models count pixels. No fraction puts a centre this far out.
    counts_pixels = np.median(coordinates[:, :2].max(axis=1)) > 2
    whole = np.array(framing.input_size if counts_pixels else (1, 1))
    centres, sizes = np.split(coordinates * np.tile(framing.input_size / whole, 2), 2, axis=1)
    corners = framing.in_photo(np.hstack([centres - sizes / 2, centres + sizes / 2]))
    if framing.fit != "stretch" or any(framing.offset):
        starts, ends = np.split(corners * np.tile(whole / framing.size, 2), 2, axis=1)
        coordinates = np.hstack([(starts + ends) / 2, ends - starts])
    return coordinates, np.nan_to_num(corners).clip(0, framing.size * 2)
