"""Finds sizes on which a graph can run, where its inputs' default sizes are too short for it.

coremltools takes a range's lower bound for its default, and one sample of sound fills no window.
"""

import math
from collections.abc import Iterator, Mapping

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Atom, Dim
from mil2onnx.graph.nodes import Graph

_WINDOWED = frozenset(("AveragePool", "Conv", "LpPool", "MaxPool", "STFT"))
_HEADROOM = 16  # The least size gives one window, whose mean and spread say nothing.
_MOST_SIZE = 1 << 20
_MOST_DEPTH = 100  # Of a formula, which is followed by recursion.


def workable_sizes(graph: Graph, defaults: Mapping[Atom, int]) -> dict[Atom, int]:
    """Larger sizes for those of the inputs' `defaults` that leave a window or a reflection no room."""
    rooms = list(dict.fromkeys(_rooms(graph))) if defaults else []
    sizes = dict(defaults)
    while short := {atom for room in _lacking(rooms, sizes) for atom in _inputs_of(room, set())}:
        if not (growing := [atom for atom in short if sizes[atom] < min(atom.high, _MOST_SIZE)]):
            return {}
        sizes.update({atom: int(min(max(2 * sizes[atom], 1), atom.high)) for atom in growing})
    grown = [atom for atom in sizes if sizes[atom] != defaults[atom]]
    return {atom: int(min(sizes[atom] * _HEADROOM ** (1 / len(grown)), atom.high)) for atom in grown}


def _rooms(graph: Graph) -> Iterator[Dim]:
    """Sizes that must be 1 or more."""
    for node in graph.nodes:
        if node.op in _WINDOWED:
            yield from node.outputs[0].shape[1:]
        elif node.op == "Pad" and node.attributes["mode"] == "reflect" and not node.optional(3):
            yield from (size - amount for size, amount in zip(node[0].shape * 2, node[1].items or ()))


def _lacking(rooms: list[Dim], sizes: Mapping[Atom, int]) -> list[Dim]:
    known: dict[Atom, float] = dict(sizes)
    return [room for room in rooms if _value(room, known) < 1]


def _value(dim: Dim, known: dict[Atom, float]) -> float:
    """NaN if it depends on more than the inputs' sizes."""
    if isinstance(dim, int):
        return dim
    for atom in dims.atoms(dim):
        if atom not in known:
            operands = [_value(operand, known) for operand in atom.operands if atom.depth <= _MOST_DEPTH]
            known[atom] = _computed(atom.kind, operands)
    return sum(factor * math.prod(known[atom] for atom in monomial) for monomial, factor in dim.terms)


def _computed(kind: str, operands: list[float]) -> float:
    if not operands or any(map(math.isnan, operands)):
        return math.nan
    if kind == "floordiv":
        return operands[0] // operands[1] if operands[1] else math.nan
    return min(operands) if kind == "min" else max(operands)  # A "formula" has one operand.


def _inputs_of(dim: Dim, seen: set[Atom]) -> Iterator[Atom]:
    for atom in dims.atoms(dim):
        if atom not in seen:
            seen.add(atom)
            if atom.kind == "input":
                yield atom
            for operand in atom.operands:
                yield from _inputs_of(operand, seen)
