"""What `run` says about a result: the keys of its JSON."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mil2onnx.interface import Interface
from mil2onnx.media import dictionaries, predictions
from mil2onnx.media.context import context_of
from mil2onnx.mil.types import Array
from mil2onnx.session import Result, Session

_TOP_LABELS = 5


def describe(session: Session, outputs: Result, saved: Sequence[Path]) -> dict[str, Any]:
    """Reports on a run. Labels and detections are under `steps` or `samples` if there are several."""
    interface, context = outputs.interface, outputs.context
    count = predictions.sample_count(interface, outputs)
    if context.is_of_clip and count == 1:  # Each frame has its own fit, even with no labels or boxes.
        count = len(context.photos)
    samples = [
        {
            "labels": predictions.top_labels(interface, outputs, _TOP_LABELS, sample),
            "detections": predictions.detections(interface, outputs, sample),
            "photo": photo.framing if (photo := context.photo(sample)) else None,
        }
        for sample in range(count)
    ]
    is_single = len(samples) == 1 and not context.steps
    report: dict[str, Any] = {
        "provider": session.provider,
        "precision": interface.precision,
        "placement": session.placement,
        "synthetic_weights": interface.synthetic_weights,
        "outputs": {name: predictions.summarize(array) for name, array in outputs.items()},
        **(samples[0] if is_single else {"labels": None, "detections": None, "photo": None}),
        "sample_rate": context.sample_rate,
        "saved": list(saved),
    }
    for port in interface.outputs:
        if port.keys and not context.steps:
            report["outputs"][port.name]["entries"] = dictionaries.from_vectors(port, outputs[port.name])
    if context.steps:
        report["steps"] = _steps(interface, outputs, samples)
    elif not is_single:
        report["samples"] = samples
    return report


def _steps(
    interface: Interface, outputs: Mapping[str, Array], samples: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Each frame or row, with the outputs that are a single value."""
    context = context_of(outputs)
    what, starts = context.step_starts()
    columns = {
        port.name: outputs[port.name].ravel().tolist()
        for port in context.result_ports(interface)
        if outputs[port.name].size == len(starts) and outputs[port.name].dtype != object
    }
    has_samples = len(samples) == len(starts)
    return [
        {
            what: start,
            "values": {name: column[step] for name, column in columns.items()},
            "labels": samples[step]["labels"] if has_samples else None,
            **(samples[step] if has_samples and context.is_of_clip else {}),
        }
        for step, start in enumerate(starts)
    ]
