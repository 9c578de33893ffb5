"""What a graph does with an integer input, which says what values can be made up for it."""

from mil2onnx.graph.nodes import Graph, Tensor

_LARGEST = 9
# These pass their operands' values on unchanged.
_CARRY = {"Cast", "Concat", "Expand", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze", "Where"}
_MOVE_FIRST_OPERAND = _CARRY - {"Concat", "Where"}  # Their other operands are sizes or axes.
_HARMLESS = (_CARRY - {"Where"}) | {"Abs", "Add", "Linear", "MatMul", "Max", "Min", "Mul", "ReduceSum", "Sub"}


def safe_integer(graph: Graph, tensor: Tensor) -> int:
    """Values from 1 to this are fit for the input. It is 1 for a mask, a length or anything unclear."""
    same = {tensor}  # The tensors that hold the input's own values.
    affected = {tensor}  # Those that depend on it in any way.
    rows = []  # The length of each table that it is an index into.
    is_harmless = True  # Whether it is only ever computed with, and never sets a size or a choice.
    for node in graph.walk():
        if affected.isdisjoint(node.operands):
            continue
        affected.update(node.outputs)
        data = node.operands[:1] if node.op in _MOVE_FIRST_OPERAND else node.operands
        is_harmless &= node.op in _HARMLESS and affected.isdisjoint(node.operands[len(data) :])
        if node.op in _CARRY and not same.isdisjoint(data):
            same.update(node.outputs)
        if node.op == "Gather" and node[1] in same:
            rows.append(node[0].shape[node.attributes["axis"]])
    if rows and all(isinstance(count, int) for count in rows):
        return max(0, min([_LARGEST, *(count - 1 for count in rows if isinstance(count, int))]))
    return _LARGEST if is_harmless else 1
