"""Applies rules to a graph, in sweeps from its inputs to its outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from mil2onnx.graph.graph_builder import GraphBuilder, UnreachableSizeError
from mil2onnx.graph.nodes import CONTROL_FLOW, ElementType, Graph, Node, Tensor
from mil2onnx.graph.schemas import input_type_parameters, output_type_parameter

# What stands for a node's result, or for each of its results; None leaves the node as it is.
# A mapping replaces any values of the node's own graph at once, for the readers that come after the node.
Replacement: TypeAlias = Tensor | Sequence[Tensor] | Mapping[Tensor, Tensor] | None
Finding = TypeVar("Finding")

_DATA_PARAMETERS = ("T", "T1")  # What ONNX's schemas call the type of an op's data, as against its indices.


@dataclass(frozen=True)
class Rule:
    """A rewrite. `apply` takes a node of one of `ops`, and gives tensors of equal value, or None."""

    ops: tuple[str, ...]
    apply: Callable[[Rewriter, Node], Replacement]
    # A test of the node alone. A sweep is skipped if no node passes that of any of its rules.
    concerns: Callable[[Node], bool] | None = None

    @property
    def name(self) -> str:
        return self.apply.__name__

    @property
    def summary(self) -> str:
        return (self.apply.__doc__ or "").partition("\n")[0]


def rule(
    *ops: str, concerns: Callable[[Node], bool] | None = None
) -> Callable[[Callable[[Rewriter, Node], Replacement]], Rule]:
    """Makes a `Rule` of a function. Users see its name, and the first line of its docstring."""
    return lambda apply: Rule(ops, apply, concerns)


def rewrite(graph: Graph, sweeps: Iterable[Iterable[Rule]]) -> Graph:
    """A new graph; `graph` stays as it was.

    Within a sweep, the first rule to answer for a node wins, and what it adds is not looked at again.
    """
    graph = graph.copy()
    nodes = _nodes_by_op(graph)
    for rules in sweeps:
        by_op: dict[str, list[Rule]] = defaultdict(list)
        for each in rules:
            for op in each.ops:
                by_op[op].append(each)
        tests = ((each.concerns, nodes[op]) for op in by_op if op in nodes for each in by_op[op])
        if any(concerns is None or any(map(concerns, candidates)) for concerns, candidates in tests):
            b = Rewriter(graph, dict(by_op))
            outputs = b.sweep(graph)
            if b.has_changed_graph:
                graph = b.finish(graph.inputs, outputs, graph.state_count)
                nodes = _nodes_by_op(graph)
    return graph


def _nodes_by_op(graph: Graph) -> dict[str, list[Node]]:
    nodes = defaultdict(list)
    for node in graph.walk():
        nodes[node.op].append(node)
    return nodes


def users_in(graph: Graph) -> dict[Tensor, list[Node | None]]:
    """The nodes that read each tensor; None stands for a graph that returns it."""
    users: dict[Tensor, list[Node | None]] = defaultdict(list)
    for node in graph.walk():
        for tensor in dict.fromkeys(node.operands):
            users[tensor].append(node)
        for subgraph in node.subgraphs:
            for tensor in subgraph.outputs:
                users[tensor].append(None)
    for tensor in graph.outputs:
        users[tensor].append(None)
    return users


class Rewriter(GraphBuilder):
    """The builder that rules get during one sweep. It takes the graph apart as it builds the next one."""

    def __init__(self, graph: Graph, rules: dict[str, list[Rule]]) -> None:
        super().__init__()
        self._graph, self._rules = graph, rules
        self.memo: dict[object, Any] = {}  # What rules keep for the rest of the sweep, under their own keys.
        self._replaced: dict[Tensor, Tensor] = {}
        self._users = users_in(graph)
        self.marked: set[Tensor] = set()  # Results of this sweep's rules, which later nodes may reach past.

    @property
    def has_changed_graph(self) -> bool:
        """Whether the sweep altered the graph that it was given. Rebuilding any subgraph moves its nodes."""
        return bool(self._replaced) or any(node.op in CONTROL_FLOW for node in self._graph.nodes)

    @cached_property
    def states(self) -> dict[Tensor, Tensor]:
        return self._graph.states

    def users(self, tensor: Tensor) -> list[Node | None]:
        """The nodes that read a tensor; None stands for a graph that returns it."""
        return self._users.get(tensor, [])

    def private(self, tensor: Tensor, *ops: str) -> Node | None:
        """The node that makes `tensor`, if it is one of `ops` and the tensor has no second user."""
        return tensor.made_by(*ops) if len(self.users(tensor)) <= 1 else None

    def analysis(self, analyze: Callable[[Graph], Finding]) -> Finding:
        """What `analyze` finds in the whole graph. It is called once for the sweep."""
        if analyze not in self.memo:
            self.memo[analyze] = analyze(self._graph)
        finding: Finding = self.memo[analyze]
        return finding

    def current(self, tensor: Tensor) -> Tensor:
        """The tensor that has replaced an operand of a node that the sweep has not reached yet."""
        while tensor in self._replaced:
            tensor = self._replaced[tensor]
        return tensor

    def narrowed(self, x: Tensor, dtype: ElementType) -> Tensor:
        """A cast to a narrower type, marked so that `unnarrowed` can undo it."""
        result = self.cast(x, dtype)
        if (cast := result.made_by("Cast")) and cast[0] is x:
            self.marked.add(result)
        return result

    def unnarrowed(self, x: Tensor, dtype: ElementType) -> Tensor:
        cast = x.made_by("Cast") if x in self.marked else None
        return self.cast(cast[0] if cast else x, dtype)

    def unsimplified(self, op: str, inputs: list[Tensor | None], like: Tensor) -> Tensor:
        """A node that stays as it is written, with a result of the type and shape of `like`."""
        result = Tensor(like.dtype, like.shape)
        result.node = Node(op, inputs, {}, self.origin, [result])
        return self.keep(result.node)[0]

    def retyped(self, node: Node, dtype: ElementType) -> list[Tensor]:
        """`node` with its data cast to `dtype`, and not its indices. The results are left in that type."""
        parameters = input_type_parameters(node.op, len(node.inputs))
        data = [index for index, name in enumerate(parameters) if name in _DATA_PARAMETERS]
        old_type, parameter = node[data[0]].dtype, parameters[data[0]]
        inputs = [
            self.unnarrowed(x, dtype) if x is not None and index in data and x.dtype == old_type else x
            for index, x in enumerate(node.inputs)
        ]
        results = [
            (dtype if output_type_parameter(node.op, index) == parameter else y.dtype, y.shape)
            for index, y in enumerate(node.outputs)
        ]
        return self.add_node(node.op, inputs, node.attributes, results)

    def computed_in(self, node: Node, dtype: ElementType) -> list[Tensor]:
        """`node` computed in `dtype`, with its results cast back."""
        return [self.cast(y, old.dtype) for y, old in zip(self.retyped(node, dtype), node.outputs)]

    def sweep(self, graph: Graph) -> list[Tensor]:
        for tensor in graph.inputs:
            self.note_sizes(tensor)
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                with self.subgraph() as rebuilt:
                    subgraph.outputs = self.sweep(subgraph)
                subgraph.nodes = rebuilt.nodes
            self.origin = node.origin
            for old, new in self._visit(node).items():
                if new is not old:
                    self._replace(old, new)
        return [self.current(tensor) for tensor in graph.outputs]

    def _visit(self, node: Node) -> Mapping[Tensor, Tensor]:
        if node.output in self._replaced and len(node.outputs) == 1:  # An earlier node's rule dealt with it.
            return {}
        before = node.inputs
        if not self._replaced.keys().isdisjoint(before):
            node.inputs = [None if x is None else self.current(x) for x in before]
        result = self._first_answer(node) if node.op in self._rules else None
        if result is None and node.inputs != before and len(node.outputs) == 1:
            result = self.simplified(node)
        if result is None:
            return dict(zip(node.outputs, self.keep(node)))
        if isinstance(result, Tensor):
            return {node.output: result}
        if isinstance(result, Sequence):
            return dict(zip(node.outputs, result, strict=True))
        if all(output in result for output in node.outputs):
            return result
        return {**dict(zip(node.outputs, self.keep(node))), **result}

    def _first_answer(self, node: Node) -> Replacement:
        for each in self._rules[node.op]:
            try:
                if each.concerns and not each.concerns(node):
                    continue
                if (result := each.apply(self, node)) is not None:
                    return result
            except UnreachableSizeError:
                continue
        return None

    def _replace(self, old: Tensor, new: Tensor) -> None:
        assert (new.dtype, new.rank) == (old.dtype, old.rank), f"{old} was replaced by {new}"
        self._replaced[old] = new
        is_new = not self._users[new] and new.node is not None and (new.is_constant or not self.is_outer(new))
        self._users[new] += self._users[old]
        # Later nodes know the result by its old name, and its sizes by their old formulas.
        new.name = new.name or old.name
        if is_new:
            new.shape = tuple(n if isinstance(n, int) else o for n, o in zip(new.shape, old.shape))
        self.note_sizes(new, like=old)
