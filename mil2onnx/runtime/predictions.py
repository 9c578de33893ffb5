"""What outputs mean: summaries, top labels and detections."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mil2onnx.interface import Interface
from mil2onnx.mil.types import Array

_FIRST_VALUES = 8


@dataclass(frozen=True)
class Label:
    label: str | int
    probability: float


@dataclass(frozen=True, kw_only=True)
class Detection:
    """A box by its centre and size, in the model's own units: usually fractions of the image."""

    label: str | int
    confidence: float
    x: float
    y: float
    width: float
    height: float


def summarize(array: Array) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "dtype": "string" if array.dtype.kind == "U" else array.dtype.name,
        "shape": array.shape,
        "first_values": array.flat[:_FIRST_VALUES].tolist(),
    }
    if array.dtype.kind in "biuf":
        finite = array[np.isfinite(array)]
        nans = int(np.isnan(array).sum())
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


def top_labels(interface: Interface, outputs: Mapping[str, Array], count: int) -> list[Label] | None:
    scores = _with_role(interface, outputs, "probabilities")
    if scores is None:
        return None
    best = np.argsort(-scores.ravel(), kind="stable")[:count].tolist()
    return [Label(_label(interface, index), float(scores.flat[index])) for index in best]


def detections(interface: Interface, outputs: Mapping[str, Array]) -> list[Detection] | None:
    confidence, coordinates = (_with_role(interface, outputs, role) for role in ("confidence", "coordinates"))
    if confidence is None or coordinates is None:
        return None
    return [
        Detection(
            label=_label(interface, int(scores.argmax())),
            confidence=float(scores.max()),
            x=x,
            y=y,
            width=width,
            height=height,
        )
        for scores, (x, y, width, height) in zip(confidence, coordinates.tolist())
        if scores.any()  # Rows of zeros only pad the output.
    ]
