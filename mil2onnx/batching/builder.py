"""Builds the graph for a batch, and knows what stands in it for each value of the graph for one sample.

A value is either shared by all samples, or holds them one after another in memory. The second kind has two
layouts. For a sample of shape [n, ...], it is *stacked* as [batch, n, ...] or *folded* as [batch * n, ...].
Only a reshape lies between them. With n = 1, the folded one is what an export with a batch would have had.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mil2onnx.graph.dims import Dim, Shape
from mil2onnx.graph.graph_builder import GraphBuilder, UnreachableSizeError
from mil2onnx.graph.inference import axis_index
from mil2onnx.graph.nodes import Node, Tensor
from mil2onnx.graph.simplify import RESHAPES


class Value(NamedTuple):
    tensor: Tensor
    varies: bool  # Whether it differs from sample to sample.


def starts_with_one(x: Tensor) -> bool:
    return x.shape[:1] == (1,)


class BatchBuilder(GraphBuilder):
    """Builds the graph for a batch.

    An argument named `x` or `node` is of the graph for one sample. Results are of the new graph.
    """

    def __init__(self, size: Dim) -> None:
        super().__init__()
        self.size = size
        self.values: dict[Tensor, Value] = {}

    def define(self, x: Tensor, tensor: Tensor, varies: bool) -> None:
        self.values[x] = Value(tensor, varies)
        if tensor.node is not None:
            tensor.name = tensor.name or x.name
        if not varies:
            self.note_sizes(tensor, like=x)

    def standing_for(self, x: Tensor, tensor: Tensor) -> Tensor:
        """Gives a new `tensor` the formulas for the elements of `x`, as later sizes are stated in them."""
        tensor.items = x.items
        self.note_sizes(tensor)
        return tensor

    def varies(self, x: Tensor | None) -> bool:
        return x in self.values and self.values[x].varies

    def shared(self, x: Tensor) -> Tensor:
        assert not self.varies(x)
        return x if x.load else self.values[x].tensor

    def is_common(self, sizes: Sequence[Dim]) -> bool:
        """Whether all samples have these sizes. Only such sizes can be read from the new graph's tensors."""
        try:
            self.ints(sizes)
        except UnreachableSizeError:
            return False
        return True

    def batch_shape(self, shape: Shape, stacked: bool) -> Shape:
        return (self.size, *shape) if stacked else (self.size * shape[0], *shape[1:])

    def must_stack(self, x: Tensor, axes: Sequence[int] = ()) -> bool:
        """Whether an op along `axes` of `x` needs the stacked layout. If either will do, `x` keeps its."""
        if not x.rank or any(axis_index(axis, x.rank) == 0 for axis in axes):
            return True
        is_folded = self.varies(x) and self.values[x].tensor.rank == x.rank
        return not (starts_with_one(x) or is_folded)

    def view(self, x: Tensor, stacked: bool, rank: int = 0) -> Tensor:
        """`x` for the whole batch, repeated if it is shared. Leading sizes of 1 bring it to `rank`."""
        shape = (*[1] * (rank - x.rank), *x.shape)
        if self.varies(x):
            tensor = self.values[x].tensor
        else:
            ones = len(shape) if stacked or shape[0] != 1 else len(shape) - 1
            tensor = self.Expand(self.shared(x), [self.size, *[1] * ones])
        return self.regroup(tensor, self.batch_shape(shape, stacked))

    def regroup(self, tensor: Tensor, shape: Shape) -> Tensor:
        """Reshapes a tensor, undoing earlier reshapes. It needs no sizes if it only adds or drops axes."""
        while tensor.shape != shape and (earlier := tensor.made_by(*RESHAPES)):
            tensor = earlier[0]
        if axes := _extra_ones(shape, tensor.shape):
            return self.Unsqueeze(tensor, axes)
        if axes := _extra_ones(tensor.shape, shape):
            return self.Squeeze(tensor, axes)
        return self.reshape(tensor, shape)

    def operands(self, node: Node, changed: Mapping[int, Any]) -> list[Any]:
        """The node's operands as shared values, with those in `changed` replaced by index."""
        operands: list[Any] = [None] * max(len(node.inputs), max(changed, default=0) + 1)
        for index, x in enumerate(node.inputs):
            if x is not None and index not in changed:
                operands[index] = self.shared(x)
        return [changed.get(index, operand) for index, operand in enumerate(operands)]

    def redo(self, node: Node, stacked: bool, changed: Mapping[int, Any], **attributes: Any) -> list[Tensor]:
        """Adds `node` again with some operands and attributes changed, and its results in this layout."""
        if not stacked and not all(self.is_common(y.shape[:1]) for y in node.outputs):
            raise UnreachableSizeError("its first size is not known apart from the batch")
        results = [(y.dtype, self.batch_shape(y.shape, stacked)) for y in node.outputs]
        return self.emit(node.op, self.operands(node, changed), node.attributes | attributes, results)


def _extra_ones(longer: Shape, shorter: Shape) -> list[int]:
    """The axes of size 1 that `longer` has beyond `shorter`, if the two differ in nothing else."""
    extra: list[int] = []
    for axis, size in enumerate(longer):
        matched = axis - len(extra)
        if shorter[matched : matched + 1] != (size,):
            if size != 1:
                return []
            extra.append(axis)
    return extra if len(longer) - len(extra) == len(shorter) else []
