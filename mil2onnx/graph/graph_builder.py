"""What lowerings and rewrites write with: any ONNX op as a method, and sizes as plain values."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims, inference
from mil2onnx.graph.completion import complete
from mil2onnx.graph.dims import Atom, Dim, Shape, Symbolic
from mil2onnx.graph.emitter import Emitter
from mil2onnx.graph.inference import TensorInfo, axis_indices
from mil2onnx.graph.nodes import F32, I64, ElementType, Node, Tensor
from mil2onnx.graph.schemas import input_type_parameters
from mil2onnx.graph.simplify import simplify

END = 2**63 - 1  # A slice's bound that lies past the end of any axis. -END lies before its start.

# A size that is a short formula of the input sizes is computed from them. Reading it from a later
# tensor's shape would make its users wait for that tensor.
_MOST_FORMULA_DEPTH = 2


class UnreachableSizeError(Mil2OnnxError):
    """No tensor at hand has the size that was asked for."""


def _is_short_formula(size: Dim) -> bool:
    return all(atom.depth <= _MOST_FORMULA_DEPTH for atom in dims.atoms(size))


class GraphBuilder(Emitter):
    """Builds a graph: `b.Add(x, 1)` adds an ONNX node and returns its result."""

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        if not op[:1].isupper():
            raise AttributeError(op)
        return lambda *inputs, **attributes: self.emit(op, inputs, attributes)[0]

    def emit(
        self,
        op: str,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any] | None = None,
        results: int | Sequence[TensorInfo] = 1,
    ) -> list[Tensor]:
        """The long form, for several results or for results whose types the caller states."""
        parameters = input_type_parameters(op, len(inputs))
        types = {name: x.dtype for name, x in zip(parameters, inputs) if isinstance(x, Tensor)}
        if op == "Pow":
            types.setdefault("T1", types.get("T", F32))
        tensors = [
            None if x is None else self.tensor(x, types.get(name)) for name, x in zip(parameters, inputs)
        ]
        return self.add_node(op, tensors, attributes or {}, results)

    def completed(self, node: Node) -> Tensor | None:
        return complete(self, node)

    def simplified(self, node: Node) -> Tensor | None:
        return simplify(self, node)

    def tensor(self, value: Any, dtype: ElementType | None = None) -> Tensor:
        """Any operand as a tensor. Without a type, integers are int64 and floats fp32."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, Symbolic):
            return self.cast(self.Squeeze(self._size_tensor(value), [0]), dtype or I64)
        if isinstance(value, list | tuple) and any(isinstance(item, Symbolic) for item in value):
            return self.cast(self.ints(value), dtype or I64)
        if dtype is None and not isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            if array.dtype.kind == "i" or not array.size:
                dtype = I64
            elif array.dtype.kind == "f":
                dtype = F32
        return self.constant(value, dtype)

    def ints(self, sizes: Sequence[Dim]) -> Tensor:
        """An int64 vector of sizes."""
        if (known := dims.static(sizes)) is not None:
            return self.constant(known, I64)
        return self.Concat(*map(self._size_tensor, sizes), axis=0)

    def ints_by_formula(self, sizes: Sequence[Dim]) -> Tensor:
        """An int64 vector of sizes, each computed by its formula and not read from a tensor that has it."""
        sources = self._sources
        plain = (s for s in sources if isinstance(s, Symbolic) and s.atom and not s.atom.operands)
        self._sources = ChainMap({size: sources[size] for size in plain})
        try:
            return self.ints(sizes)
        finally:
            self._sources = sources

    def items(self, tensor: Tensor) -> list[Dim]:
        """The elements of a short integer tensor, such as a shape, as sizes to compute with."""
        return list(inference.items(tensor))

    def _size_tensor(self, size: Dim, parts: dict[Dim, Tensor] | None = None) -> Tensor:
        """A size as a tensor of one element. `parts` keeps what is computed, as an atom may recur."""
        if not isinstance(size, Symbolic):
            return self.constant([size], I64)
        parts = {} if parts is None else parts
        if size in parts:
            return parts[size]
        is_input = size.atom is not None and size.atom.kind == "input"
        if size in self._sources and (is_input or not _is_short_formula(size)):
            tensor, index, in_shape = self._sources[size]
            if in_shape:
                result = self.Shape(tensor, start=index, end=index + 1)
            else:
                result = self.cast(self.Gather(self.reshape(tensor, [-1]), [index]), I64)
        elif size.atom is not None:
            result = self._atom_tensor(size.atom, parts)
        else:
            terms = []
            for monomial, factor in size.terms:
                factors = [self._size_tensor(dims.of_atom(atom), parts) for atom in monomial]
                if factor != 1 or not factors:
                    factors.append(self._size_tensor(factor))
                terms.append(reduce(self.Mul, factors))
            result = reduce(self.Add, terms)
        if not result.load:
            result.items = (size,)
        parts[size] = result
        return result

    def _atom_tensor(self, atom: Atom, parts: dict[Dim, Tensor]) -> Tensor:
        if not atom.operands:
            raise UnreachableSizeError("a size is needed where no tensor has it")
        operands = [self._size_tensor(operand, parts) for operand in atom.operands]
        if atom.kind == "formula":
            return operands[0]
        if atom.kind == "broadcast":
            if atom.low >= 1:
                return self.Max(*operands)
            return reduce(lambda size, other: self.Where(self.Equal(size, 1), other, size), operands)
        if atom.kind == "position":
            index, size, first, last = operands
            return self.Min(
                self.Max(self.Where(self.Less(index, 0), self.Add(index, size), index), first), last
            )
        a, b = operands
        if atom.kind != "floordiv":
            return self.Max(a, b) if atom.kind == "max" else self.Min(a, b)
        if all(dims.low(operand) >= 0 for operand in atom.operands):
            return self.Div(a, b)
        # ONNX's Div rounds towards zero. With the remainder taken off first, it has nothing to round.
        return self.Div(self.Sub(a, self.Mod(a, b)), b)

    def cast(self, x: Tensor, dtype: ElementType) -> Tensor:
        return x if x.dtype == dtype else self.Cast(x, to=np.dtype(dtype))

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        """Reshapes `x`. One size may be -1. A 0 is an empty axis, not the input's size as in ONNX."""
        target = inference.resolve_reshape(x.shape, shape)
        if target == x.shape:
            return x
        # A -1 stays where its size would be read from a later tensor, which no rule could then fuse away.
        keeps_rest = all(
            not _is_short_formula(size) if given == -1 else dims.low(size) >= 1
            for given, size in zip(shape, target)
        )
        try:
            sizes = self.ints(shape if keeps_rest else target)
        except UnreachableSizeError:
            sizes = self.ints(shape)
        may_be_empty = any(dims.low(size) < 1 for size in target)
        attributes = {"allowzero": 1} if may_be_empty else {}
        return self.emit("Reshape", [x, sizes], attributes, [(x.dtype, target)])[0]

    def with_shape(self, x: Tensor, shape: Shape) -> Tensor:
        """`x`, which is known from here on to have this shape."""
        if self.is_outer(x):
            return self.reshape(x, shape)  # What holds in a branch or a loop need not hold outside it.
        if x.node is not None:
            x.shape = shape
        return x

    def transpose(self, x: Tensor, perm: Sequence[int]) -> Tensor:
        return self.Transpose(x, perm=axis_indices(perm, x.rank))

    def move_axis(self, x: Tensor, source: int, destination: int) -> Tensor:
        perm = list(range(x.rank))
        moved = perm.pop(inference.axis_index(source, x.rank))
        perm.insert(inference.axis_index(destination, x.rank), moved)
        return self.transpose(x, perm)

    def slice(self, x: Tensor, axis: int, start: Dim, end: Dim = END, step: int = 1) -> Tensor:
        return self.Slice(x, [start], [end], [axis], [step])

    def split(self, x: Tensor, sizes: Sequence[Dim], axis: int) -> list[Tensor]:
        return self.emit("Split", [x, list(sizes)], {"axis": axis}, len(sizes))

    def full(self, shape: Sequence[Dim], value: Any, dtype: ElementType) -> Tensor:
        return self.Expand(self.tensor(value, dtype), list(shape))

    def arange(self, count: Dim) -> Tensor:
        return self.Range(0, self.tensor(count, I64), 1)
