"""Boxes from Ultralytics' exports that have no suppression stage, by what their metadata says they are."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.media.context import Thresholds
from mil2onnx.mil import metadata
from mil2onnx.mil.types import Array

_BOX_COLUMNS = 4
_ROW_COLUMNS = 6  # An end-to-end row starts with a box, its score and its class.
_MOST_BOXES = 300  # As in Ultralytics' own predictions.


@dataclass(frozen=True, kw_only=True)
class Head:
    """The output that has the boxes. A raw one has a column for each anchor, and else a row for each box."""

    output: str
    names: list[str]
    is_raw: bool
    is_relative: bool  # Rows have a centre and a size as fractions, and not corners in pixels.

    def decode(self, table: Array, thresholds: Thresholds) -> tuple[Array, Array, Array]:
        """The classes, scores, and centres with sizes, of one sample's boxes. The best is first."""
        rows = table.T if self.is_raw else table
        each_class = rows[:, _BOX_COLUMNS : _BOX_COLUMNS + (len(self.names) if self.is_raw else 1)]
        scores = each_class.max(axis=1)
        found = np.flatnonzero(
            (scores > thresholds.confidence) & np.isfinite(rows[:, :_BOX_COLUMNS]).all(axis=1)
        )
        found = found[np.argsort(-scores[found], kind="stable")]
        boxes, scores = rows[found, :_BOX_COLUMNS].astype(float), scores[found]
        if self.is_raw:
            classes = each_class[found].argmax(axis=1)
            kept = _suppressed(boxes, classes, thresholds.iou)
            return classes[kept], scores[kept], boxes[kept]
        classes = rows[found, _ROW_COLUMNS - 1]
        if not np.isin(classes, range(len(self.names))).all():
            raise Mil2OnnxError(
                f"output '{printable(self.output)}' does not have the classes that the model's metadata lists"
            )
        if not self.is_relative:
            boxes = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
        return classes.astype(int), scores, boxes


def head_of(interface: Interface) -> Head | None:
    """A YOLO model's head, or None unless its metadata and its outputs' shapes agree on one."""
    return _head(interface.outputs, tuple(interface.user_metadata.items()))


@functools.lru_cache(maxsize=8)  # Parsing the names takes longer than a small model's frame.
def _head(ports: tuple[Port, ...], items: tuple[tuple[str, str], ...]) -> Head | None:
    stated, outputs = dict(items), sorted(ports, key=lambda port: len(port.shape))
    names, extra = metadata.class_names(stated), _extra_columns(stated, outputs)
    if not names or extra is None:
        return None
    _, down, across = outputs[0].shape
    is_relative = stated.get("head") == metadata.DETR_HEAD
    is_end_to_end = metadata.literal(stated, "end2end", bool)
    has_rows = is_end_to_end or is_relative or (metadata.literal(stated, "args", dict) or {}).get("nms")
    fits_rows, fits_raw = across == _ROW_COLUMNS + extra, down == _BOX_COLUMNS + len(names) + extra
    if fits_raw and not has_rows:
        return Head(output=outputs[0].name, names=names, is_raw=True, is_relative=False)
    # Early YOLOv10 exports say nothing. Nor do early RT-DETRs, whose rows have a score for each class.
    is_early = is_end_to_end is None and across != _BOX_COLUMNS + len(names)
    if fits_rows and (has_rows or is_early):
        return Head(output=outputs[0].name, names=names, is_raw=False, is_relative=is_relative)
    return None


def _extra_columns(stated: Mapping[str, str], outputs: list[Port]) -> int | None:
    """How many numbers a box has for its mask or its keypoints. None if the outputs are not the task's."""
    match stated.get("task"), [port.shape for port in outputs], metadata.literal(stated, "kpt_shape", list):
        case "detect", [(_, _, _)], _:
            return 0
        case "segment", [(_, _, _), (_, int(prototypes), _, _)], _:
            return prototypes
        case "pose", [(_, _, _)], [int(points), int(numbers)]:
            return points * numbers
    return None


def _suppressed(boxes: Array, classes: Array, most_iou: float) -> list[int]:
    """Non-maximum suppression within each class, of boxes that are in the order of their scores."""
    starts, ends = boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2
    areas, left, kept = boxes[:, 2:].prod(axis=1), np.arange(len(boxes)), list[int]()
    while len(left) and len(kept) < _MOST_BOXES:
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(ends[left], ends[best]) - np.maximum(starts[left], starts[best])
        shared = sides.clip(0).prod(axis=1)
        overlaps = shared > most_iou * (areas[left] + areas[best] - shared)
        left = left[~overlaps | (classes[left] != classes[best])]
    return kept
