"""Applies rules to a graph, in one sweep from its inputs to its outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from mil2onnx.graph.graph_builder import GraphBuilder, UnreachableSizeError
from mil2onnx.graph.nodes import ElementType, Graph, Node, Tensor
from mil2onnx.graph.schemas import input_type_parameters, output_type_parameter

Replacement: TypeAlias = Tensor | Sequence[Tensor] | None
Finding = TypeVar("Finding")


@dataclass(frozen=True)
class Rule:
    """`apply` sees a node of one of `ops`, and returns tensors of equal value, or None to leave it."""

    ops: tuple[str, ...]
    apply: Callable[[Rewriter, Node], Replacement]


def rule(*ops: str) -> Callable[[Callable[[Rewriter, Node], Replacement]], Rule]:
    return lambda apply: Rule(ops, apply)


def rewrite(graph: Graph, rules: Iterable[Rule]) -> Graph:
    """The first rule to answer for a node wins, and what it adds is not looked at again."""
    by_op: dict[str, list[Rule]] = defaultdict(list)
    for each in rules:
        for op in each.ops:
            by_op[op].append(each)
    if not by_op or not any(node.op in by_op for node in graph.walk()):
        return graph
    b = Rewriter(graph, dict(by_op))
    return b.finish(graph.inputs, b.sweep(graph))


class Rewriter(GraphBuilder):
    def __init__(self, graph: Graph, rules: dict[str, list[Rule]]) -> None:
        super().__init__()
        self._graph, self._rules = graph, rules
        self._findings: dict[object, Any] = {}
        self._replaced: dict[Tensor, Tensor] = {}
        self._users: dict[Tensor, list[Node | None]] = defaultdict(list)
        self.marked: set[Tensor] = set()  # Casts that later nodes may reach past.
        for node in graph.walk():
            for tensor in dict.fromkeys(node.operands):
                self._users[tensor].append(node)
            for subgraph in node.subgraphs:
                for tensor in subgraph.outputs:
                    self._users[tensor].append(None)
        for tensor in graph.outputs:
            self._users[tensor].append(None)

    def users(self, tensor: Tensor) -> list[Node | None]:
        """The nodes that read a tensor; None stands for a graph that returns it."""
        return self._users.get(tensor, [])

    def private(self, tensor: Tensor, *ops: str) -> Node | None:
        """The node that makes `tensor`, if it is one of `ops` and would go with its one user."""
        return tensor.made_by(*ops) if len(self.users(tensor)) <= 1 else None

    def survey(self, study: Callable[[Graph], Finding]) -> Finding:
        """What `study` finds in the whole graph. It is called once for the sweep."""
        if study not in self._findings:
            self._findings[study] = study(self._graph)
        finding: Finding = self._findings[study]
        return finding

    def current(self, tensor: Tensor) -> Tensor:
        """What stands for an operand of a node that the sweep has not reached."""
        return self._replaced.get(tensor, tensor)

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

    def retyped(self, node: Node, dtype: ElementType, parameter: str = "T") -> list[Tensor]:
        """`node` computed in `dtype`. The results are left in that type too."""
        parameters = input_type_parameters(node.op, len(node.inputs))
        inputs = [
            self.cast(x, dtype) if x and name == parameter else x for name, x in zip(parameters, node.inputs)
        ]
        results = [
            (dtype if output_type_parameter(node.op, i) == parameter else y.dtype, y.shape)
            for i, y in enumerate(node.outputs)
        ]
        return self.add_node(node.op, inputs, node.attributes, results)

    def computed_in(self, node: Node, dtype: ElementType, parameter: str = "T") -> list[Tensor]:
        """`node` computed in `dtype`, with its results cast back."""
        return [self.cast(y, old.dtype) for y, old in zip(self.retyped(node, dtype, parameter), node.outputs)]

    def sweep(self, graph: Graph) -> list[Tensor]:
        for tensor in graph.inputs:
            self.note_sizes(tensor)
        for node in graph.nodes:
            for subgraph in node.subgraphs:
                with self.subgraph() as rebuilt:
                    subgraph.outputs = self.sweep(subgraph)
                subgraph.nodes = rebuilt.nodes
            self.origin = node.origin
            for old, new in zip(node.outputs, self._visit(node), strict=True):
                if new is not old:
                    self._replace(old, new)
        return [self.current(tensor) for tensor in graph.outputs]

    def _visit(self, node: Node) -> Sequence[Tensor]:
        before, node.inputs = node.inputs, [x and self._replaced.get(x, x) for x in node.inputs]
        for each in self._rules.get(node.op, ()):
            try:
                result = each.apply(self, node)
            except UnreachableSizeError:
                continue
            if result is not None:
                return [result] if isinstance(result, Tensor) else result
        if node.inputs != before and len(node.outputs) == 1 and (simpler := self.simplified(node)):
            return [simpler]
        return self.keep(node)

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
