"""`mil2onnx inspect`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

import mil2onnx
from mil2onnx.errors import counted, listing
from mil2onnx.limits import size_text
from mil2onnx.mil.shapes import shape_text

from .many import Done, one_or_many, work_through
from .options import EP_NAMES, PLACE, conversion_options
from .output import Verdict, reporting, say, say_json, say_table, say_verdict, tell
from .sections import SectionedCommand

if TYPE_CHECKING:
    from mil2onnx.evaluation.inspection import FunctionSummary, Inspection
    from mil2onnx.interface import Port
    from mil2onnx.placement.forecast import Placement
    from mil2onnx.sources.collection import Member


@click.command(cls=SectionedCommand)
@click.argument("models", metavar="MODEL...", type=PLACE, nargs=-1, required=True)
@click.option("--ep", metavar=EP_NAMES, help="Also say which nodes this provider takes.")
@reporting
@conversion_options
def inspect(models: tuple[str, ...], ep: str | None, conversion: dict[str, Any], as_json: bool) -> None:
    """Describe models, and say whether they will convert. It needs no weights.

    A MODEL is an ONNX file, or whatever convert takes.
    """

    def one(model: str) -> None:
        found = mil2onnx.inspect(model, ep, **conversion)
        for notice in found.notices:
            tell(notice, "notice")
        if as_json:
            say_json(found)
        else:
            _print_inspection(found)

    def job(member: Member) -> Done:
        found = mil2onnx.inspect(member.path, ep, **conversion)
        for notice in found.notices:
            tell(f"{member.label}: {notice}", "notice")
        if not as_json:
            say(f"== {member.label}")
            _print_inspection(found)
            say()
        ops = sum(sum(function.ops.values()) for function in found.functions)
        return Done(asdict(found), (_verdict(found), ops, size_text(sum(found.weights.values()))))

    def many(members: list[Member]) -> None:
        work_through(members, job, ("result", "ops", "weights"), as_json)

    one_or_many(models, conversion, one, many)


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
        **found.about,
        "pipeline": ", ".join(found.stages),
        "weights": weights or "none stored apart from the program",
        "weights problem": found.weights_problem,
    }
    say_table([(f"{key}:", value) for key, value in facts.items() if value], indent="")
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
        ranges and f"range {shape_text(ranges)}",
        shapes.enumerated and f"one of {listing(map(shape_text, shapes.enumerated))}",
        shapes.default and f"default {shape_text(shapes.default)}",
        port.description,
    ]
    return "; ".join(str(detail) for detail in details if detail)
