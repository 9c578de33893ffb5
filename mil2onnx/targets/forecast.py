"""Works out, with no provider at hand, which nodes it will leave to the CPU."""

from dataclasses import dataclass, field

import onnx

from mil2onnx.targets import coreml_facts, cuda_facts
from mil2onnx.targets.nodes import NodeView, running_nodes

SHAPE_ARITHMETIC = "shape arithmetic, which ONNX Runtime keeps on the CPU on purpose"
_TAKE_SIZES = ("ConstantOfShape", "Range", "Reshape", "Expand", "Tile", "Slice", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class CpuNode:
    name: str
    op: str
    reason: str


@dataclass(frozen=True)
class Placement:
    provider: str
    is_forecast: bool
    nodes: int  # On the provider.
    partitions: int
    cpu_nodes: list[CpuNode] = field(default_factory=list)


def forecast(model: onnx.ModelProto, provider: str) -> Placement:
    if not model.graph.value_info:
        model = onnx.shape_inference.infer_shapes(model)
    nodes = running_nodes(model.graph)
    reasons = (
        _cuda_reasons(nodes)
        if provider == "cuda"
        else [coreml_facts.objection(node) if provider == "coreml" else None for node in nodes]
    )
    left = [CpuNode(node.name, node.op, reason) for node, reason in zip(nodes, reasons) if reason]
    return Placement(provider, True, len(nodes) - len(left), _partitions(nodes, reasons), left)


def _cuda_reasons(nodes: list[NodeView]) -> list[str | None]:
    """Sizes start out in the CPU's memory, and what is computed from them alone stays there."""
    sizes: set[str] = set()
    reasons = []
    for node in nodes:
        given = [value for value in node.inputs if value]
        is_small = all(
            v.name in sizes or (v.is_constant and v.rank <= 1 and (v.sizes or (1,))[0] in range(101))
            for v in given
        )
        # An op that asks for an operand in the CPU's memory is no reason to move more there.
        asks = node.op in _TAKE_SIZES and any(
            v.name in sizes for v in given[node.op not in _TAKE_SIZES[:2] :]
        )
        follows = is_small and node.reads and not asks and all(v.dtype != "float16" for v in given)
        reasons.append(SHAPE_ARITHMETIC if follows else cuda_facts.objection(node))
        if follows or node.op in ("Shape", "Size"):
            sizes.update(value.name for value in node.outputs)
    return reasons


def _partitions(nodes: list[NodeView], reasons: list[str | None]) -> int:
    """A partition grows until all that is left waits for a CPU node that needs one of its results."""
    made: dict[str, tuple[int, bool]] = {}  # For each value: its round, and whether the provider made it.
    rounds = set()
    for node, reason in zip(nodes, reasons):
        is_taken = reason in (None, SHAPE_ARITHMETIC)
        sources = [made[name] for name in node.reads if name in made]
        turn = max((turn + (was_taken and not is_taken) for turn, was_taken in sources), default=0)
        made |= {value.name: (turn, is_taken) for value in node.outputs}
        rounds |= {turn} if reason is None else set()
    return len(rounds)
