"""Finds `torch.roll` along a flexible axis, which coremltools up to 9.0 writes wrongly for a negative shift.

It gathers `concat(range(start, size), range(0, start))`, where `start = size - mod(shift, size)`. That needs
Python's remainder. Core ML's has the sign of the shift, so its indices run past the axis, and it fails or
does not roll. We give the roll that the model was trained with.
"""

from collections import defaultdict
from dataclasses import replace

from mil2onnx.mil.network import LAYER_PREFIX
from mil2onnx.mil.program import ROLL_SHIFT, Block, Operand, Operation

# The arguments of the ops of a roll, in the order of the inputs of the layers that stand for them.
_ARGUMENTS = {"mod": ("x", "y"), "sub": ("x", "y"), "range_1d": ("end", "start"), "concat": ("values",)}
_LAYERS = {"modBroadcastable": "mod", "rangeDynamic": "range_1d", "concatND": "concat"}
_ON_THE_WAY_TO_GATHER = ("cast", "greater_equal", "add", "select")  # They narrow the indices and wrap them.


def with_rolls_mended(block: Block) -> list[Operation]:
    """The block's ops, with a `ROLL_SHIFT` in place of each `mod` that only says where a roll starts."""
    remainders = [op for op in block.operations if _kind(op) == "mod" and len(_operands(op)) == 2]
    if not remainders:
        return block.operations
    uses = _Uses(block)
    mended = {op: _as_roll_shift(op) for op in remainders if uses.starts_a_roll(op)}
    return [mended.get(op, op) for op in block.operations]


def _as_roll_shift(remainder: Operation) -> Operation:
    shift, size = _operands(remainder)
    return replace(remainder, kind=ROLL_SHIFT, arguments={"shift": (shift,), "size": (size,)})


def _kind(op: Operation) -> str:
    kind = op.kind.removeprefix(LAYER_PREFIX)
    return _LAYERS.get(kind, kind)


def _operands(op: Operation) -> list[Operand]:
    names = _ARGUMENTS.get(op.kind, ()) if op.is_mil else ("inputs",)
    return [operand for name in names for operand in op.arguments.get(name, ())]


def _result(op: Operation) -> str | None:
    return op.outputs[0].name if len(op.outputs) == 1 else None


class _Uses:
    def __init__(self, block: Block) -> None:
        self._outputs = set(block.outputs)
        self._readers: dict[str, list[Operation]] = defaultdict(list)
        for op in block.operations:
            for name in op.names_read():
                self._readers[name].append(op)

    def starts_a_roll(self, remainder: Operation) -> bool:
        size, readers = _operands(remainder)[1], self._readers_of(remainder)
        starts = [self._subtraction(reader, size, remainder) for reader in readers]
        return bool(starts) and all(start and self._splits_the_axis(start, size) for start in starts)

    def _readers_of(self, op: Operation) -> list[Operation]:
        """The ops that read an op's result. None are given if the result also leaves the block."""
        name = _result(op)
        return [] if name is None or name in self._outputs else self._readers[name]

    def _subtraction(self, reader: Operation, size: Operand, remainder: Operation) -> Operation | None:
        """The op that gives `size - remainder`. A network negates, then adds."""
        if reader.kind == "sub":
            return reader if _operands(reader) == [size, _result(remainder)] else None
        if _kind(reader) == "activation" and not reader.is_mil:
            negates = (reader.params.linear.alpha, reader.params.linear.beta) == (-1, 0)
            match self._readers_of(reader):
                case [add] if negates and _kind(add) == "add" and _operands(add) == [_result(reader), size]:
                    return add
        return None

    def _splits_the_axis(self, start: Operation, size: Operand) -> bool:
        """Whether `start` only bounds the two ranges, which are joined into a gather's indices."""
        match self._readers_of(start):
            case [tail, head] if _kind(tail) == _kind(head) == "range_1d":
                joins = self._readers_of(tail)
                return (
                    _operands(tail) == [size, _result(start)]
                    and _operands(head)[:1] == [_result(start)]
                    and bool(joins)
                    and joins == self._readers_of(head)
                    and all(_kind(join) == "concat" and self._ends_in_gathers(join) for join in joins)
                )
        return False

    def _ends_in_gathers(self, join: Operation) -> bool:
        waiting, seen = [join], {join}
        while waiting:
            op = waiting.pop()
            on_the_way = {reader for reader in self._readers_of(op) if _kind(reader) != "gather"}
            if _result(op) in self._outputs or any(x.kind not in _ON_THE_WAY_TO_GATHER for x in on_the_way):
                return False
            waiting += on_the_way - seen
            seen |= on_the_way
        return True
