"""Keeps nodes from Core ML's provider, by putting them in a Loop of one turn, which it does not look into.

It fails any call in which a tensor of flexible shape is empty, so the nodes that can meet one are fenced off.
So are the sizes, positions and masks that a CPU node waits for, which would be a partition of their own.
"""

from collections.abc import Collection, Sequence
from itertools import groupby

import numpy as np

from mil2onnx.graph.emitter import RANDOM, Emitter
from mil2onnx.graph.inference import BROADCASTING, UNARY
from mil2onnx.graph.nodes import BOOL, CONTROL_FLOW, I64, Graph, Node, Origin, Tensor
from mil2onnx.graph.rewrite import rewrite
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.interface import Interface
from mil2onnx.passes.guards import cast_read_by_subgraph
from mil2onnx.placement import coreml_facts
from mil2onnx.targets.coreml_half import widen_what_core_ml_leaves
from mil2onnx.targets.emptiness import possibly_empty

# The provider lacks all of these, and comparisons of results look for the rankings in the main graph.
_LEFT_OUTSIDE = (*CONTROL_FLOW, *RANDOM, "NonMaxSuppression", "TopK")
_ELEMENTWISE = UNARY | BROADCASTING | {*RESHAPES, "Expand"}
_ORIGIN = Origin("kept_on_cpu", coreml_facts.FENCE)


def fenced(graph: Graph, interface: Interface) -> Graph:
    # An input that declares no range is taken to have elements, or no node could go to the provider.
    unranged = {x for x, port in zip(graph.inputs, interface.inputs) if not port.flexible.ranges}
    empty = possibly_empty(graph, never_empty=unranged)
    constants = [node for node in graph.nodes if node.output.is_constant]
    first = _input_arithmetic(graph)
    others = _without(graph.nodes, {*constants, *first})
    wary = _near_empty(others, empty)
    later = _downstream(others, wary)  # These go last, so that no other node comes between two of them.
    runs = [(False, constants), (True, first), (False, _without(others, set(later)))]
    runs += [(is_wary, list(run)) for is_wary, run in groupby(later, wary.__contains__)]
    last_run = {x: index for index, (_, run) in enumerate(runs) for node in run for x in _reads(node)}
    last_run |= dict.fromkeys(graph.outputs, len(runs))
    nodes, stored = [], Emitter()
    for index, (is_fenced, run) in enumerate(runs):
        if is_fenced and run:
            results = [x for node in run for x in node.outputs if last_run.get(x, index) > index]
            nodes.append(_one_turn(run, results, stored))
        else:
            nodes += run
    graph = Graph(graph.inputs, nodes, graph.outputs, graph.state_count)
    return rewrite(graph, [[widen_what_core_ml_leaves] if wary else [], [cast_read_by_subgraph]])


def _without(nodes: Sequence[Node], unwanted: Collection[Node]) -> list[Node]:
    return [node for node in nodes if node not in unwanted]


def _reads(node: Node) -> list[Tensor]:
    """A node's operands, and those of its subgraphs."""
    inner = [x for graph in node.subgraphs for each in graph.nodes for x in _reads(each)]
    return [*node.operands, *inner, *(x for graph in node.subgraphs for x in graph.outputs)]


def _is_refused(node: Node) -> bool:
    data = node.optional(1 if node.op == "Where" else 0) or node.output
    given_later = [index for index, x in enumerate(node.inputs) if x and not x.is_constant]
    return coreml_facts.always_refuses(node.op, data.dtype.name, given_later)


def _input_arithmetic(graph: Graph) -> list[Node]:
    """The nodes that compute sizes, positions and masks from the inputs, for a node that the CPU runs."""
    inputs, early = set(graph.inputs), set[Tensor]()
    for node in graph.nodes:
        read = {x for x in node.operands if not x.is_constant} - early
        is_moved = node.op == "Reshape" and _is_refused(node)  # The check of the inputs' sizes adds these.
        is_light = not node.output.is_float or (node.op in _ELEMENTWISE and not read) or is_moved
        if is_light and read <= inputs and not (node.output.is_constant or node.op.startswith(_LEFT_OUTSIDE)):
            early.update(node.outputs)
    wanted: set[Tensor] = set()
    found = []
    for node in reversed(graph.nodes):
        if node.output in early and (_is_refused(node) or not wanted.isdisjoint(node.outputs)):
            found.append(node)
            wanted.update(node.operands)
        elif _is_refused(node):
            wanted.update(_reads(node))
    return [] if all(map(_is_refused, found)) else found[::-1]


def _near_empty(nodes: Sequence[Node], empty: set[Tensor]) -> set[Node]:
    """The nodes that can take or give an empty tensor, and the integer arithmetic that follows them."""
    found: set[Node] = set()
    for node in nodes:
        counts = not node.output.is_float and any(x.node in found for x in node.operands)
        is_near = counts or not empty.isdisjoint((*node.operands, *node.outputs))
        if is_near and not node.op.startswith(_LEFT_OUTSIDE):
            found.add(node)
    return found


def _downstream(nodes: Sequence[Node], sources: set[Node]) -> list[Node]:
    """`sources`, and the nodes that wait for them, in order."""
    found: dict[Node | None, None] = {}
    for node in nodes:
        if node in sources or any(x.node in found for x in _reads(node)):
            found[node] = None
    return [node for node in found if node]


def _one_turn(nodes: list[Node], results: list[Tensor], stored: Emitter) -> Node:
    """A Loop that gives `results`. It carries them, as the values of each turn would gain an axis."""
    made = {x for node in nodes for x in node.outputs}
    body = Graph([], nodes, results).copy({x: x for node in nodes for x in node.operands if x not in made})
    blanks = [
        stored.constant(np.full((1,) * x.rank, "" if x.dtype == object else 0, x.dtype)) for x in results
    ]
    goes_on = Tensor(BOOL, ())
    body.inputs = [Tensor(I64, ()), goes_on, *(Tensor(x.dtype, x.shape) for x in blanks)]
    body.outputs.insert(0, goes_on)
    loop = Node("Loop", [stored.constant(1, I64), None, *blanks], {"body": body}, _ORIGIN, results)
    for x in results:
        x.node = loop
    return loop
