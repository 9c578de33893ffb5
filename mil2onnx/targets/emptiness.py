"""Finds the tensors that can be empty in a call that succeeds.

The bounds of a size are too loose for that. `table[seen - new : seen]` is empty if `new` is over `seen`, but
such a call fails in any case. So sizes are tried out, and those that break some node's needs do not count.
"""

import itertools
import math
from collections.abc import Iterator

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Atom, Dim, Symbolic
from mil2onnx.graph.inference import BROADCASTING, axis_index
from mil2onnx.graph.nodes import Graph, Node, Tensor

# Only these give an empty result from operands that are not empty.
_EMPTYING = frozenset(
    "ConstantOfShape Expand If Loop NonMaxSuppression NonZero Pad Range Slice Split Tile TopK".split()  # noqa: SIM905
)
_MOST_TRIALS = 1024  # For one size. If it has too many unknowns for that, it is taken to reach 0.
_STEPS = (0, 1, 2, 3, *(2**power for power in range(2, 17)))  # From an unknown's least value.
_LARGE = 2**20


def possibly_empty(graph: Graph, never_empty: set[Tensor]) -> set[Tensor]:
    """The main graph's flexible tensors that can be empty, if the inputs in `never_empty` are not."""
    trials, found = _Trials(graph), set[Tensor]()

    def look_at(x: Tensor, is_suspect: bool) -> None:
        flexible = [size for size in x.shape if isinstance(size, Symbolic)]
        if is_suspect and any(map(trials.reaches_zero, flexible)):
            found.add(x)
        else:
            trials.positive.update(flexible)

    for x in sorted(graph.inputs, key=lambda x: x not in never_empty):
        look_at(x, x not in never_empty)
    for node in graph.nodes:
        is_suspect = node.op in _EMPTYING or any(x in found or 0 in x.shape for x in node.operands)
        for x in node.outputs:
            look_at(x, is_suspect)
    return found


def _equal_sizes(node: Node) -> Iterator[tuple[Dim, Dim]]:
    """Pairs of sizes that are equal if the node runs."""
    result = node.output.shape
    if node.op in ("Reshape", "Squeeze"):
        yield node[0].size, node.output.size
    elif node.op == "MatMul":
        yield node[0].shape[-1], node[1].shape[-2:][0]
    elif node.op == "ScatterND":
        yield from zip(node[1].shape[:-1], node[2].shape)
    elif node.op == "Concat":
        axis = axis_index(node.attributes["axis"], len(result))
        yield from ((x.shape[i], size) for x in node.operands for i, size in enumerate(result) if i != axis)


class _Trials:
    def __init__(self, graph: Graph) -> None:
        self.positive: set[Symbolic] = set()  # Sizes that are known to be at least 1.
        self._answers: dict[Symbolic, bool] = {}
        self._equal = {pair for node in graph.nodes for pair in _equal_sizes(node) if pair[0] != pair[1]}
        self._broadcast = {
            (size, result)
            for node in graph.nodes
            for x in (node.operands if node.op in BROADCASTING else ())
            for size, result in zip(reversed(x.shape), reversed(node.output.shape))
            if size not in (1, result)
        }

    def reaches_zero(self, size: Symbolic) -> bool:
        if size.low >= 1 or size in self.positive:
            return False
        if size not in self._answers:
            self._answers[size] = self._tried(size)
        return self._answers[size]

    def _tried(self, size: Symbolic) -> bool:
        unknowns = _unknowns(size)
        count = int(_MOST_TRIALS ** (1 / len(unknowns)))
        if count < 2:
            return True
        for numbers in itertools.product(*(self._candidates(atom, count) for atom in unknowns)):
            values: dict[Atom, int | None] = dict(zip(unknowns, numbers))
            if _value(size, values) == 0 and self._allows(values):
                return True
        return False

    def _candidates(self, atom: Atom, count: int) -> list[int]:
        least = int(min(max(atom.low, 1 if dims.of_atom(atom) in self.positive else 0), atom.high))
        most = int(min(atom.high, least + _LARGE))
        return sorted({most, *(min(least + step, most) for step in _STEPS[: count - 1])})

    def _allows(self, values: dict[Atom, int | None]) -> bool:
        """Whether a call can succeed with these values, as far as they alone decide it."""
        if any((number := _value(size, values)) is not None and number < 1 for size in self.positive):
            return False
        for pairs, stretchable in ((self._equal, None), (self._broadcast, 1)):
            numbers = ((_value(a, values), _value(b, values)) for a, b in pairs)
            if any(None not in (a, b) and a not in (b, stretchable) for a, b in numbers):
                return False
        return True


def _atoms_within(size: Dim, known: dict[Atom, int | None]) -> list[Atom]:
    """The atoms that a size is computed from and that are not known yet, each after its own operands."""
    found: set[Atom] = set()
    waiting = list(dims.atoms(size))
    while waiting:
        if (atom := waiting.pop()) not in found and atom not in known:
            found.add(atom)
            waiting += [inner for operand in atom.operands for inner in dims.atoms(operand)]
    return sorted(found, key=lambda atom: atom.serial)


def _unknowns(size: Dim) -> list[Atom]:
    return [atom for atom in _atoms_within(size, {}) if not atom.operands]


def _value(size: Dim, values: dict[Atom, int | None]) -> int | None:
    """A size's value, or None if an unknown in it has none. `values` keeps what is worked out."""
    if not isinstance(size, Symbolic):
        return size
    for atom in _atoms_within(size, values):
        operands = [_value(operand, values) for operand in atom.operands]
        numbers = [number for number in operands if number is not None]
        values[atom] = _computed(atom.kind, numbers) if operands and numbers == operands else None
    if any(values[atom] is None for atom in dims.atoms(size)):
        return None
    return sum(factor * math.prod(values[atom] or 0 for atom in monomial) for monomial, factor in size.terms)


def _computed(kind: str, operands: list[int]) -> int | None:
    match kind:
        case "max":
            return max(operands)
        case "min":
            return min(operands)
        case "floordiv":
            return operands[0] // operands[1] if operands[1] else None
        case "broadcast":
            return next((size for size in operands if size != 1), 1)
        case "position":
            index, size, first, last = operands
            return min(max(index + size if index < 0 else index, first), last)
    return operands[0]
