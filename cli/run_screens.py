"""How `run` shows its results."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from mil2onnx.display import counted, listing

from .output import say, say_table, tell

Report = Mapping[str, Any]

_MOST_ROWS = 20
_BAR_WIDTH = 20


def tell_provider(report: Report) -> None:
    where = ", ".join(f"{count} on {name}" for name, count in report["placement"].items()) or "none reported"
    tell(f"ran on {report['provider']} at {report['precision'] or 'its own'} precision; nodes: {where}")


def tell_fit(report: Report) -> None:
    """Says how the photos got the model's size, unless they had it."""
    first = next(iter(report.get("samples") or report.get("steps") or ()), report)
    photo = first.get("photo")
    if photo and (photo.size != photo.input_size or any(photo.offset)):
        width, height = photo.input_size
        tell(f"fit: {photo.fit} to {width} x {height}")


def print_report(report: Report) -> None:
    """Prints the report of one run. The arrays are summarised only if they were not saved."""
    _print_photo(report)
    for number, sample in enumerate(report.get("samples", ())):
        say(f"sample {number}:")
        _print_photo(sample)
        _print_labels(sample)
    shown = _print_steps(report["steps"]) if "steps" in report else []
    for path in report["saved"]:
        say(f"saved {path}")
    for name, summary in report["outputs"].items():
        if not report["saved"] and name not in shown:
            _print_summary(name, summary)
    _print_labels(report)


def print_file(report: Report) -> None:
    """One line for one of many files, or for a frame of a video."""
    steps = report.get("steps", ())
    if report.get("resumed"):
        gist = "done by an earlier run"
    elif not (gist := _gist(report) or _gist_of_steps(steps)):
        name, summary = next(iter(report["outputs"].items()))
        is_one_value = math.prod(summary["shape"]) == 1
        gist = f"{name} {_number(summary['first_values'][0]) if is_one_value else _statistics(summary)}"
    place = f" at {report['seconds']:.3f} s" if "seconds" in report else ""
    place += f", page {report['page']}" if "page" in report else ""
    say(f"{report['file']}{place}: {gist}")


def _gist(sample: Report) -> str:
    if (detections := sample.get("detections")) is not None:
        found = [f"{each.label} {each.confidence:.2f}" for each in detections]
        return listing(found, most=4) if found else "no detections"
    return ", ".join(f"{each.label} {each.probability:.2f}" for each in (sample["labels"] or ())[:3])


def _gist_of_steps(steps: Sequence[Report]) -> str:
    """What was found in the most frames or pages."""
    found: Counter[str] = Counter()
    for step in steps:
        found.update(
            sorted({str(each.label) for each in step.get("detections") or (step["labels"] or ())[:1]})
        )
    return ", ".join(f"{label} in {count:,} of {len(steps):,}" for label, count in found.most_common(3))


def _print_photo(sample: Report) -> None:
    photo = sample["photo"]
    if (detections := sample["detections"]) is not None:
        where = f" in {photo.size[0]} x {photo.size[1]} pixels" if photo else ""
        say(counted(len(detections), "detection") + where)
        _print_detections(detections)
    elif photo and photo.fit == "letterbox":
        left, top = photo.offset
        say(f"letterbox: the photo is scaled by {max(photo.scale):.4g}, and starts at {left:g}, {top:g}")


def _print_labels(sample: Report) -> None:
    if sample["labels"]:
        say("top labels:")
        say_table([(f"{each.probability:.4f}", each.label) for each in sample["labels"]])


def _print_detections(detections: Sequence[Any]) -> None:
    if not detections:
        return
    if detections[0].box:
        header = ("left", "top", "right", "bottom")
        places = [[f"{getattr(each.box, side):.0f}" for side in header] for each in detections]
    else:
        header = ("x", "y", "width", "height")
        places = [[f"{getattr(each, field):.3f}" for field in header] for each in detections]
    rows = [(each.label, f"{each.confidence:.3f}", *place) for each, place in zip(detections, places)]
    say_table([("label", "confidence", *header), *rows])


def _print_steps(steps: Sequence[Report]) -> list[str]:
    """The first rows of a table, or all of a recording in a few spans. Returns the outputs that it shows."""
    what, names = next(iter(steps[0])), list(steps[0]["values"])
    span = 1 if what == "row" else math.ceil(len(steps) / _MOST_ROWS)
    groups = [steps[start : start + span] for start in range(0, len(steps), span)[:_MOST_ROWS]]
    title = counted(len(steps), what if what in ("row", "page") else "frame")
    if not names:
        say(title)
        return []
    if span > 1:
        title += f", averaged {span:,} at a time"
    say(title + (f"; the first {_MOST_ROWS}:" if len(groups) * span < len(steps) else ":"))
    columns = [[_typical([step["values"][name] for step in group]) for group in groups] for name in names]
    cells = [[what, *(f"{group[0][what]:.{3 if what == 'seconds' else 0}f}" for group in groups)]]
    is_probability = len(names) == 1 and all(type(value) is float and 0 <= value <= 1 for value in columns[0])
    if is_probability and what != "row":
        cells.append([names[0], *(f"{value:.3f}" for value in columns[0])])
        cells.append(["", *("#" * round(value * _BAR_WIDTH) for value in columns[0])])
    else:
        cells += [[name, *map(_precise, column)] for name, column in zip(names, columns)]
    if span == 1 and steps[0]["labels"]:
        cells.append(["probability", *(f"{step['labels'][0].probability:.4f}" for (step,) in groups)])
    say_table(list(zip(*cells)))
    return names


def _typical(values: Sequence[Any]) -> Any:
    if isinstance(values[0], float):
        return sum(values) / len(values)
    return Counter(values).most_common(1)[0][0]


def _print_summary(name: str, summary: Report) -> None:
    say(f"{name}: {summary['dtype']} {list(summary['shape'])}  {_statistics(summary)}".rstrip())
    if isinstance(entries := summary.get("entries"), dict):
        say(f"  entries: {listing(f'{key}: {_number(value)}' for key, value in entries.items())}")
    elif summary["first_values"]:
        say(f"  first values: {', '.join(map(_number, summary['first_values']))}")


def _statistics(summary: Report) -> str:
    figures = [f"{key} {_number(summary[key])}" for key in ("min", "max", "mean") if key in summary]
    counts = (("nan_count", "NaN"), ("inf_count", "infinite"))
    return ", ".join(figures + [f"{summary[key]} {kind}" for key, kind in counts if key in summary])


def _number(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _precise(value: object) -> str:
    """A value as text, with enough digits that a price does not turn into 1.2346e+05."""
    return f"{value:.8g}" if isinstance(value, float) else str(value)
