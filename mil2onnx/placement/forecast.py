"""Works out, with no provider at hand, which nodes it will leave to the CPU."""

from dataclasses import dataclass, field

import onnx

from mil2onnx.placement.views import SCAFFOLD, SHAPE_ARITHMETIC, NodeView, Objections, running_nodes, typed


@dataclass(frozen=True)
class CpuNode:
    name: str
    op: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class Placement:
    provider: str
    is_forecast: bool
    nodes: int  # How many the provider runs.
    partitions: int
    cpu_nodes: list[CpuNode] = field(default_factory=list)


def forecast(model: onnx.ModelProto, provider: str, objections: Objections) -> Placement:
    nodes = running_nodes(typed(model).graph)
    reasons = objections(nodes)
    real = [(node, reason) for node, reason in zip(nodes, reasons) if not node.name.startswith(SCAFFOLD)]
    left = [CpuNode(node.name, node.op, reason) for node, reason in real if reason]
    return Placement(
        provider=provider,
        is_forecast=True,
        nodes=len(real) - len(left),
        partitions=len(partitions(nodes, reasons)),
        cpu_nodes=left,
    )


def partitions(nodes: list[NodeView], reasons: list[str | None]) -> list[list[int]]:
    """The indices of the provider's nodes, by partition.

    A partition grows until all that is left waits for a CPU node that needs one of its results.
    """
    made: dict[str, tuple[int, bool]] = {}  # For each value: its round, and whether the provider made it.
    rounds: dict[int, list[int]] = {}
    for index, (node, reason) in enumerate(zip(nodes, reasons)):
        is_taken = reason in (None, SHAPE_ARITHMETIC)
        sources = [made[name] for name in node.reads if name in made]
        earliest = [turn + 1 if was_taken and not is_taken else turn for turn, was_taken in sources]
        turn = max(earliest, default=0)
        made |= {value.name: (turn, is_taken) for value in node.outputs}
        if reason is None:
            rounds.setdefault(turn, []).append(index)
    return list(rounds.values())
