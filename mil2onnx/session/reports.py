"""What `run` says about a result: the keys of its JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mil2onnx.media import dictionaries, predictions
from mil2onnx.session import Result, Session

_TOP_LABELS = 5


def describe(session: Session, outputs: Result, saved: Sequence[Path]) -> dict[str, Any]:
    """Reports on a run. Labels and detections are under `steps` or `samples` if there are several."""
    interface, context = outputs.interface, outputs.context
    count = predictions.sample_count(interface, outputs)
    if context.is_of_clip and count == 1:  # Each frame has its own fit, even with no labels or boxes.
        count = len(context.photos)
    is_single = count == 1 and not context.steps
    report: dict[str, Any] = {
        "provider": session.provider,
        "precision": interface.precision,
        "placement": session.placement,
        "synthetic_weights": interface.synthetic_weights,
        "outputs": {name: predictions.summarize(array) for name, array in outputs.items()},
        **(_sample(outputs, 0) if is_single else {"labels": None, "detections": None, "photo": None}),
        "sample_rate": context.sample_rate,
        "saved": list(saved),
    }
    for port in interface.outputs:
        if port.keys and not context.steps:
            report["outputs"][port.name]["entries"] = dictionaries.from_vectors(port, outputs[port.name])
    if context.steps:
        report["steps"] = _Steps(outputs, has_samples=count == context.steps)
    elif not is_single:
        report["samples"] = [_sample(outputs, sample) for sample in range(count)]
    return report


def _sample(outputs: Result, sample: int) -> dict[str, Any]:
    return {
        "labels": predictions.top_labels(outputs.interface, outputs, _TOP_LABELS, sample),
        "detections": predictions.detections(outputs.interface, outputs, sample),
        "photo": photo.framing if (photo := outputs.context.photo(sample)) else None,
    }


class _Steps(Sequence[dict[str, Any]]):
    """Each frame or row, with its outputs that are a single value. An entry is made only when it is read."""

    def __init__(self, outputs: Result, has_samples: bool) -> None:
        # A report may outlive its run, so it keeps only the arrays that it shows.
        roles = {port.name: outputs[port.name] for port in outputs.interface.outputs if port.role}
        self._outputs = outputs.with_arrays(roles, outputs.context)
        self._what, self._starts = outputs.context.step_starts()
        self._columns = {
            port.name: outputs[port.name].ravel()
            for port in outputs.context.result_ports(outputs.interface)
            if outputs[port.name].size == len(self) and outputs[port.name].dtype != object
        }
        self._has_samples = has_samples
        is_of_pictures = has_samples and outputs.context.is_of_clip
        self._pictures = [_sample(outputs, step) for step in range(len(self))] if is_of_pictures else []

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[step] for step in range(len(self))[index]]
        step, outputs = range(len(self))[index], self._outputs
        values = {name: column[step].item() for name, column in self._columns.items()}
        entry = {self._what: self._starts[step], "values": values, "labels": None}
        if self._pictures:
            return entry | self._pictures[step]
        if self._has_samples:
            return entry | {"labels": predictions.top_labels(outputs.interface, outputs, _TOP_LABELS, step)}
        return entry
