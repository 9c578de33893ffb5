"""Reads ONNX Runtime's profile, and gives each node's time to the MIL op that it came from."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from mil2onnx.onnx_format.messages import all_nodes

_STEP = re.compile(r"/[A-Z][A-Za-z0-9]*(_\d+)?$")  # What marks a node that is not the last of its op.


@dataclass(frozen=True)
class OpTime:
    name: str
    op: str  # The MIL op, or the runtime's own for a node that it added.
    ms: float
    share: float


@dataclass(frozen=True)
class KindTime:
    op: str
    count: int
    ms: float
    share: float


def kind_times(ops: Sequence[OpTime]) -> list[KindTime]:
    """The totals for each kind of op, slowest first."""
    groups: dict[str, list[OpTime]] = {}
    for each in ops:
        groups.setdefault(each.op, []).append(each)
    totals = [
        KindTime(op, len(group), sum(each.ms for each in group), sum(each.share for each in group))
        for op, group in groups.items()
    ]
    return sorted(totals, key=lambda total: -total.ms)


def op_times(events: Sequence[Mapping[str, Any]], model: onnx.ModelProto) -> list[OpTime]:
    """Each MIL op's time per run, slowest first. The first run, which warms up, is left out."""
    origins = {
        name: (_STEP.sub("", node.name), node.doc_string)
        for node in all_nodes(model.graph)
        for name in (*node.output, node.name)
        if node.doc_string
    }
    starts = sorted(event["ts"] for event in events if event.get("name") == "model_run")[1:] or [0]
    times: Counter[tuple[str, str]] = Counter()
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time") and event["ts"] >= starts[0]:
            name = event["name"].removesuffix("_kernel_time")
            # The runtime names a fused node by adding to the name of one that it replaces.
            known = (
                name[:end]
                for end in range(len(name), 0, -1)
                if name[:end] in origins and not name[end:][:1].isalnum()
            )
            times[origins.get(next(known, ""), (name, event["args"].get("op_name", "")))] += event["dur"]
    total = times.total() or 1
    return [
        OpTime(*origin, micros / 1000 / len(starts), micros / total) for origin, micros in times.most_common()
    ]
