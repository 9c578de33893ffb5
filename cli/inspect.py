"""`mil2onnx inspect`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import mil2onnx
from mil2onnx.display import counted, listing, shape_text, size_text
from mil2onnx.options import Options

from .many import Shown, one_or_many, show_in_turn
from .options import EP_NAMES, PLACE, Command, flags_of, with_flags
from .output import Verdict, reporting, say, say_json, say_table, say_verdict, tell

if TYPE_CHECKING:
    from mil2onnx.evaluation.inspection import FunctionSummary, Inspection
    from mil2onnx.evaluation.many import Outcome
    from mil2onnx.interface import Port
    from mil2onnx.placement.forecast import Placement

_LONGEST_VALUE = 300


@click.command(cls=Command)
@click.argument("models", metavar="MODEL...", type=PLACE, nargs=-1, required=True)
@click.option("--ep", metavar=EP_NAMES, help="Also say which nodes this provider takes.")
@reporting
@flags_of(Options)
def inspect(models: tuple[str, ...], ep: str | None, as_json: bool, **options: Any) -> None:
    """Describe models, and say whether they will convert. It needs no weights.

    A MODEL is an ONNX file, or whatever convert takes.
    """

    layouts: list[str] = []

    def one(model: str) -> None:
        found = mil2onnx.inspect(model, ep, **options)
        for notice in found.notices:
            tell(notice, "notice")
        if as_json:
            say_json(found)
        else:
            _print_inspection(found)

    def show(outcome: Outcome[Inspection]) -> Shown:
        if not (found := outcome.result):
            return {"error": str(outcome.error)}, ()
        for notice in found.notices:
            tell(f"{outcome.source}: {notice}", "notice")
        if not as_json:
            say(f"== {outcome.source}")
            _print_inspection(found)
            say()
        ops = sum(sum(function.ops.values()) for function in found.functions)
        if found.role:
            layouts.append(f"{found.layout}, for 'mil2onnx {found.task}'")
        return vars(found), (_verdict(found), ops, size_text(sum(found.weights.values())))

    def many(sources: Sequence[str]) -> None:
        show_in_turn(
            mil2onnx.inspect_many(sources, ep, **options), show, ("result", "ops", "weights"), as_json
        )
        if layouts and not as_json:
            say(f"layout: {layouts[0]}")

    one_or_many(models, one, many)


def _verdict(found: Inspection) -> Verdict:
    if found.format == "onnx":
        return Verdict("is ONNX", True)
    converting = sum(function.converts for function in found.functions)
    if converting < len(found.functions):
        return Verdict("converts in part" if converting else "will not convert", False)
    return Verdict("needs weights", False) if found.weights_problem else Verdict("will convert", True)


def _print_inspection(found: Inspection) -> None:
    weights = ", ".join(f"{size_text(size)} {kind}" for kind, size in found.weights.items())
    facts = {
        "format": found.format,
        "layout": _layout(found),
        **found.about,
        "pipeline": ", ".join(found.stages),
        "weights": weights or "none stored apart from the program",
        "weights problem": with_flags(found.weights_problem or ""),
    }
    say_table([(f"{key}:", value) for key, value in facts.items() if value], indent="")
    if found.metadata:
        say("metadata:")
        say_table([(key, _shortened(value)) for key, value in found.metadata.items()])
    for function in found.functions:
        is_default = len(found.functions) > 1 and function.name == found.default_function
        say()
        facts_of_function = [function.opset, "the default" if is_default else ""]
        heading = ", ".join(filter(None, facts_of_function))
        say(f"function {function.name} ({heading})" if heading else f"function {function.name}")
        _print_function(function)
        if function.problem:
            say_verdict(Verdict("will not convert", False), f": {function.problem}", indent="  ")
        elif found.format != "onnx":
            condition = ", given its weights" if found.weights_problem else ""
            say_verdict(Verdict("will convert", True), condition, indent="  ")
    if found.placement:
        _print_placement(found.placement)


def _layout(found: Inspection) -> str:
    role = f"; this is its {found.role}" if found.role else ""
    return f"{found.layout}, for 'mil2onnx {found.task}'{role}" if found.layout else ""


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}... (--json has all of it)"


def _print_placement(placement: Placement) -> None:
    ep, count = placement.provider, placement.partitions
    say()
    say(
        f"forecast for {ep}, from its known rules and not from a run:"
        if placement.is_forecast
        else f"real placement on {ep}:"
    )
    pieces = counted(count, "partition")
    say(f"  {placement.nodes} nodes on {ep} in {pieces}, {len(placement.cpu_nodes)} left to the CPU")
    groups: dict[tuple[str, str], list[str]] = {}
    for node in placement.cpu_nodes:
        groups.setdefault((node.op, node.reason), []).append(node.name)
    say_table([(len(names), op, reason, listing(names, 3)) for (op, reason), names in groups.items()])


def _print_function(function: FunctionSummary) -> None:
    groups = {"input": function.inputs, "output": function.outputs, "state": function.states}
    say_table(
        [
            (kind, port.name, port.dtype.replace("object", "string"), shape_text(port.shape), _details(port))
            for kind, ports in groups.items()
            for port in ports
        ]
    )
    if function.labels:
        say(f"  {len(function.labels)} labels: {listing(function.labels, 5)}")
    counts = ", ".join(f"{op} {count}" for op, count in function.ops.items())
    say(f"  {sum(function.ops.values())} ops: {counts}")
    if sizes := function.footprints:
        rows = [("weights stored", "on disk", "to load (about)", "")]
        for storage, size in (("compressed", sizes.compressed), ("dense", sizes.dense)):
            chosen = "convert writes this" if storage == function.storage else ""
            rows.append((storage, size_text(size.file_bytes), size_text(size.load_bytes), chosen))
        say_table(rows)


def _details(port: Port) -> str:
    shapes = port.flexible
    ranges = [low if low == high else f"{low}..{'' if high is None else high}" for low, high in shapes.ranges]
    details = [
        port.color and f"{port.color} image",
        port.role != port.name and port.role,
        port.default is not None and f"optional, {port.default:g} if left out",
        port.step and f"steps of {shape_text(port.step)}, end to end",
        ranges and f"range {shape_text(ranges)}",
        shapes.enumerated and f"one of {listing(map(shape_text, shapes.enumerated))}",
        shapes.default and f"default {shape_text(shapes.default)}",
        port.description,
    ]
    return "; ".join(str(detail) for detail in details if detail)
