"""Finds the shift by which a Conformer turns its scores for each distance into scores for each key.

Models pad the scores and reshape them, so that each row slides by one place. That ties them to the window's
size. As a look-up, the shift works for any number of frames.
"""

import numpy as np

from mil2onnx.graph import dims, folding
from mil2onnx.graph.inference import items
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES
from mil2onnx.mil.types import Array

_MOVES = ("Concat", "Pad", "Slice", *RESHAPES)
_MOST_MOVES = 8
_MOST_SCORES = 1 << 26  # Each one's place is followed through the moves.
_FILLED = -1


def _moves_before(x: Tensor) -> tuple[Tensor, list[Node]]:
    """The tensor of which `x` is made by moves and constants alone, and those moves."""
    moves: list[Node] = []
    while (move := x.made_by(*_MOVES)) and len(moves) < _MOST_MOVES:
        varying = [each for each in move.operands if not each.is_constant]
        if len(varying) != 1 or not move.output.has_at_most(_MOST_SCORES):
            break
        x, moves = varying[0], [move, *moves]
    return x, moves


def _moved(move: Node, places: Array) -> Array | None:
    if move.op == "Concat":
        filled = (np.full(dims.static(x.shape) or (), _FILLED, places.dtype) for x in move.operands)
        parts = [fill if x.is_constant else places for x, fill in zip(move.operands, filled)]
        return np.concatenate(parts, move.attributes["axis"])
    if move.op != "Pad":
        moved: Array | None = folding.MOVES[move.op](move, places, None)
        return moved
    amounts = dims.static(items(move[1]))
    if amounts is None or min(amounts) < 0 or move.optional(3):
        return None
    return np.pad(places, np.reshape(amounts, (2, -1)).T, constant_values=_FILLED)


def _first_distance(source: Tensor, moves: list[Node]) -> int | None:
    """The number c for which the moves give `source[..., i, c + j - i]` at each `[..., i, j]`, if any."""
    shape = dims.static(source.shape) or ()
    places = start = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    for move in moves:
        if (moved := _moved(move, places)) is None:
            return None
        places = moved
    first, (rows, columns) = int(places.flat[0]), places.shape[-2:]
    if not rows - 1 <= first <= shape[-1] - columns:
        return None
    wanted = start[..., :1] + (first + np.arange(columns) - np.arange(rows)[:, None])
    return first if np.array_equal(places, wanted) else None


@rule("Slice", "Reshape")
def relative_shift_as_lookup(b: Rewriter, node: Node) -> Tensor | None:
    """Looks a Conformer's scores up by distance, in place of sliding them by a pad and two reshapes."""
    result = node.output
    source, moves = _moves_before(result)
    if len(moves) < 3 or result.rank < 2 or result.is_constant or not source.has_at_most(_MOST_SCORES):
        return None
    if source.shape[:-1] != result.shape[:-1] or source.size == 0 or result.size == 0:
        return None
    if (first := _first_distance(source, moves)) is None:
        return None
    rows, columns = result.shape[-2:]
    distances = b.Sub(b.Add(b.arange(columns), first), b.Unsqueeze(b.arange(rows), [1]))
    return b.GatherElements(source, b.Expand(distances, list(result.shape)), axis=-1)
