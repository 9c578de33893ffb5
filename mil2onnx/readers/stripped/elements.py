"""Recovers element types from literals, weight records and what ops require, and failing those from names."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from mil2onnx.mil.program import Blob, Literal
from mil2onnx.mil.types import DType
from mil2onnx.readers.stripped.network import Call, Network, Value, refusal
from mil2onnx.readers.stripped.parser import SOME_FLOAT, SOME_INTEGER
from mil2onnx.readers.stripped.rules import COMPARISONS
from mil2onnx.readers.weights import Record

Records = Callable[[str, int], Record]

_FLOATS = frozenset({DType.fp16, DType.fp32})
_INTEGERS = frozenset({DType.int8, DType.int16, DType.int32, DType.uint8, DType.uint16})
_DATA = ("x", "y", "a", "b", "values", "query", "key", "value")
# From ios17 on, these may differ in type from the data.
_PARAMETERS = ("weight", "bias", "gamma", "beta", "alpha", "epsilon")
_LAYOUT = {"concat", "expand_dims", "reshape", "slice_by_index", "split", "squeeze", "tile", "transpose"}
_ARITHMETIC = {"add", "cumsum", "linear", "matmul", "maximum", "mul", "real_div", "reduce_sum", "sub"}
_FLOAT_OPS = {
    *("clip", "conv", "conv_transpose", "gelu", "instance_norm", "layer_norm", "leaky_relu", "log"),
    *("relu", "scaled_dot_product_attention", "softmax", "upsample_nearest_neighbor"),
}
_TYPE_IN_NAME = re.compile(r"(?:_to_(fp16|fp32|u?int16)|_cast_(fp16))$")


@dataclass(eq=False)
class _Group:
    """Values that must have the same type."""

    members: list[Value]
    allowed: frozenset[DType] = frozenset(DType)
    calls: list[Call] = field(default_factory=list)  # Those that take a member as data.

    def prefer(self, dtype: DType) -> None:
        if dtype in self.allowed:
            self.allowed = frozenset({dtype})


class ElementTypes:
    def __init__(self, network: Network, record: Records | None) -> None:
        self._network = network
        self._groups = {value: _Group([value]) for value in network.values}
        for value in network.values:
            self._read(value, record)
        for call in network.calls:
            self._require(call)
        for value in network.values:
            if found := _TYPE_IN_NAME.search(value.name):
                self._groups[value].prefer(DType[found[1] or found[2]])
        for call in network.calls:
            self._share_with_parameters(call)
        self._guessed = [value for value in network.inputs if len(self._groups[value].allowed) > 1]

    @property
    def open_weight(self) -> Value | None:
        """A weight that may be of either float type."""
        return next((v for v in self._network.weights if self._groups[v].allowed >= _FLOATS), None)

    def assign(self, weight_type: DType) -> list[Value]:
        """Give each value its type, and return the inputs whose type is a guess."""
        for value in self._network.weights:
            self._groups[value].prefer(weight_type)
        for value in self._network.values:
            group = self._groups[value]
            if len(group.allowed) > 1:
                for dtype in *self._likely(group), DType.fp32, DType.int32, *DType:
                    group.prefer(dtype)
            (value.dtype,) = group.allowed
        return self._guessed

    def _likely(self, group: _Group) -> list[DType]:
        if not group.allowed >= {DType.fp32, DType.int32}:
            return []
        for call in group.calls:
            if call.kind == "real_div":
                raise call.refusal("may divide floats or integers")
        kinds = {call.kind for call in group.calls} - {"cast", "shape"}
        casts = {_cast_type(call) for call in group.calls if call.kind == "cast"}
        # coremltools narrows only int32 to 16-bit integers, and casts a float to fp16 before any other op.
        narrowed = casts & {DType.int16, DType.uint16}
        return [DType.int32] if narrowed or (DType.fp16 in casts and kinds and kinds <= _LAYOUT) else []

    def _restrict(self, value: Value, allowed: frozenset[DType] | set[DType]) -> None:
        group = self._groups[value]
        group.allowed &= allowed
        if not group.allowed:
            raise refusal(value.place, f"no element type fits '{value.name}'")

    def _tie(self, one: Value, other: Value) -> None:
        small, large = sorted((self._groups[one], self._groups[other]), key=lambda g: len(g.members))
        if small is not large:
            large.members += small.members
            large.calls += small.calls
            self._groups.update(dict.fromkeys(small.members, large))
            self._restrict(one, small.allowed)

    def _read(self, value: Value, record: Records | None) -> None:
        if value.declared:
            self._restrict(value, {value.declared})
        constant = value.constant
        if isinstance(constant, Blob):
            known = {record(constant.path, constant.offset).dtype} if record else _FLOATS | {DType.int32}
            self._restrict(value, known)
        elif constant:
            self._restrict(value, _holders(constant))

    def _require(self, call: Call) -> None:
        data = call.given(*_DATA)
        for value in data:
            self._groups[value].calls.append(call)
            self._tie(value, data[0])
        if call.kind == "cast":
            self._restrict(call.out, {_cast_type(call)})
        elif call.kind in (*COMPARISONS, "shape"):
            self._restrict(call.out, {DType.int32 if call.kind == "shape" else DType.bool})
        elif data:
            for result in call.outputs:
                self._tie(result, data[0])
        if call.kind in _ARITHMETIC:
            self._restrict(call.out, _FLOATS | _INTEGERS)
        if call.kind in _FLOAT_OPS:
            self._restrict(call.out, _FLOATS)
        for value in call.given("indices", "shape", "reps", "begin", "end"):
            self._restrict(value, _INTEGERS)
        for value in call.given("cond"):
            self._restrict(value, {DType.bool})

    def _share_with_parameters(self, call: Call) -> None:
        for value in call.given(*_PARAMETERS):
            if self._groups[value].allowed & self._groups[call.out].allowed:
                self._tie(value, call.out)
        for mask in call.given("attn_mask"):
            allowed = self._groups[mask].allowed
            if DType.bool in allowed and allowed & _FLOATS:
                raise call.refusal(f"has the mask '{mask.name}', which may be of bools or of floats")
            if allowed & self._groups[call.out].allowed:
                self._tie(mask, call.out)


def _cast_type(call: Call) -> DType:
    name = call.literal("dtype", "O")
    if name not in DType.__members__:
        raise call.refusal(f"casts to the unknown type '{name[:40]}'")
    return DType[name]


def _holders(literal: Literal) -> set[DType]:
    """The types that could have been printed as this literal."""
    data, spelled = literal.data, literal.type.dtype
    if spelled is SOME_INTEGER:
        low, high = int(data.min(initial=0)), int(data.max(initial=0))
        integers = {dtype for dtype in _INTEGERS if dtype.bounds()[0] <= low and high <= dtype.bounds()[1]}
        return integers if data.size else integers | _FLOATS
    if spelled is SOME_FLOAT:
        with np.errstate(over="ignore"):
            exact = {d for d in _FLOATS if np.array_equal(data.astype(d.numpy), data, equal_nan=True)}
        return exact or set(_FLOATS)  # Text written by hand leaves the rounding to the reader.
    return {spelled}
