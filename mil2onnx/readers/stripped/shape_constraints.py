"""Shapes: what the rules prove, then the few conventions that settle the rest, each one reported."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import product

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.program import Blob
from mil2onnx.mil.shapes import shape_text
from mil2onnx.readers.stripped.network import Call, Network, Value, refusal
from mil2onnx.readers.stripped.rules import ELEMENTWISE, RULES, attention_scores
from mil2onnx.readers.stripped.solver import Conflict, Pending, Unknown, equate_products

ByteRanges = Mapping[tuple[str, int], tuple[int, int]]  # By path and offset.
Shape = tuple[int | None, ...]

_CORE_ML_RANK = 5


class Shapes:
    def __init__(self, network: Network, byte_ranges: ByteRanges, remedy: str) -> None:
        self._network, self._solver, self._remedy = network, network.solver, remedy
        self._flexible = network.function.flexible_shapes
        self._sizes: dict[Value, Unknown] = {}
        self._batched: list[Value] = []
        self.assumed: dict[str, None] = {}
        for weight in network.weights:
            assert isinstance(weight.constant, Blob)
            least, most = byte_ranges[weight.constant.path, weight.constant.offset]
            bits = weight.dtype.bits
            self._sizes[weight] = self._solver.unknown(max(1, -(-least * 8 // bits)), most * 8 // bits)
        self.static_inputs = [value for value in network.inputs if value.name not in self._flexible]

    def solve(self) -> dict[Value, Shape]:
        """The shape of every value."""
        network = self._network
        shapes = {value: self._declare(value) for value in network.inputs if value.name in self._flexible}
        self._solver.schedule(partial(self._weigh, weight) for weight in network.weights)
        self._solver.schedule(partial(_apply, call) for call in network.calls)
        self._solver.settle()
        self._assume()
        shapes |= {value: self._input_shape(value) for value in self.static_inputs}
        self._try_default_shapes()
        for value in network.values:
            if value.constant:
                if not value.is_fixed:
                    raise self._ambiguous(value)
                shapes[value] = value.shape or ()
        self._infer_results(shapes)
        return shapes

    def _declare(self, value: Value) -> Shape:
        flexible = self._flexible[value.name]
        rank = len(flexible.default or flexible.ranges or next(iter(flexible.enumerated), ()))
        if not flexible.has_rank(rank) or not value.rank.low <= rank <= value.rank.high:
            raise refusal(value.place, f"the flexible shapes of '{value.name}' do not agree on a rank")
        value.rank.fix(rank)
        for axis, dim in enumerate(value.dims):
            low, high = flexible.bounds(axis)
            try:
                dim.narrow(low, dim.high if high is None else high)
            except Conflict:
                raise refusal(value.place, f"no size fits axis {axis} of '{value.name}'") from None
            dim.make_flexible()
        return value.shape or ()

    def _weigh(self, weight: Value) -> None:
        size = self._sizes[weight]
        try:
            size.narrow(1, size.high)
            equate_products(weight.dims, [size])
        except Conflict:
            problem = f"no shape of '{weight.name}' fits both its use and the size of its data"
            raise refusal(weight.place, problem, self._remedy) from None

    def _assume(self) -> None:
        """Apply the safest convention that helps, until the inputs and weights are known or none does."""
        conventions: list[tuple[Callable[[Call], None], str]] = [
            (self._matrix, "weights that are looked up or multiplied by are matrices"),
            (self._equal_ranks, "operands match in shape unless shown to broadcast"),
            (self._batch_of_one, ""),
            (self._fit_weight, "weights do not enlarge what they are combined with"),
            (self._equal_dims, "operands match in shape unless shown to broadcast"),
        ]
        unsettled = [*self._network.weights, *self.static_inputs]
        calls = [call for call in self._network.calls if call.kind != "const"]

        def helps(convention: Callable[[Call], None], phrase: str) -> bool:
            before = self._solver.changes
            for call in calls:
                while unsettled and unsettled[-1].is_fixed:
                    unsettled.pop()
                if not unsettled:
                    break
                self._solver.step()
                _apply(call, convention)
                self._solver.settle()
            if phrase and self._solver.changes > before:
                self.assumed[phrase] = None
            return self._solver.changes > before

        while any(helps(*convention) for convention in conventions):
            pass

    def _matrix(self, call: Call) -> None:
        if call.kind == "gather":
            _prefer(call.one("x"), 2, if_weight=True)
        elif call.kind == "matmul":
            for own, other in ("x", "y"), ("y", "x"):
                # Beside a batch of matrices, the weight could as well be a batch.
                with suppress(Pending):
                    if all(dim.number == 1 or dim.flexible for dim in call.one(other).dims[:-2]):
                        _prefer(call.one(own), 2, if_weight=True)

    def _equal_ranks(self, call: Call) -> None:
        if call.kind in ELEMENTWISE:
            for value in call.operands:
                if value.from_input and value.rank.may_equal(call.out.rank):
                    value.rank.equate(call.out.rank)

    def _batch_of_one(self, call: Call) -> None:
        """Assumes [1, n] for a linear layer's input: nothing tells it from [n], and weights fit both."""
        if call.kind == "linear":
            x = call.one("x")
            source = x.producer.one("x") if x.producer and x.producer.kind == "cast" else x
            if source.from_input and not source.producer and _prefer(source, 2):
                self._batched.append(source)

    def _fit_weight(self, call: Call) -> None:
        """Shape an elementwise weight, if its size allows just one way to broadcast it."""
        if call.kind not in ELEMENTWISE:
            return
        weights = [value.weight for value in call.operands if value.weight and not value.is_fixed]
        others = [value for value in call.operands if value.is_fixed or not value.weight]
        if not weights or not any(value.from_input for value in others):
            return
        out = call.out.dims
        for axis, dim in enumerate(out, -len(out)):
            if dim.number is None and all(own.number == 1 for own in _at(axis, others)):
                dim.fix(1)
        if len(out) > _CORE_ML_RANK:
            return
        choices = [(1,) if dim.flexible else {1, dim.require()} for dim in out]
        for weight in weights:
            size = self._sizes[weight]
            fitting = [s for s in product(*choices) if max(2, size.low) <= math.prod(s) <= size.high]
            if len(fitting) == 1 or size.number == 1:
                shape = fitting[0] if fitting else (1,) * len(out)
                if not _prefer(weight, 1 if math.prod(shape[:-1]) == 1 else len(shape)):
                    _prefer(weight, len(shape))
                for dim, number in zip(weight.dims[::-1], shape[::-1]):
                    dim.fix(number)

    def _equal_dims(self, call: Call) -> None:
        if call.kind in ELEMENTWISE:
            operands, result = call.operands, call.out.dims
        elif call.kind == "scaled_dot_product_attention":
            operands, result = call.given("attn_mask"), attention_scores(call)
        else:
            return
        for value in operands:
            if value.from_input:
                for dim, out in zip(value.dims[::-1], result[::-1]):
                    # Embeddings that are summed have one width, but a gate may well have a width of one.
                    may_be_gate = dim.root.in_weight and call.kind != "add"
                    is_free = dim.number is None and not (dim.flexible and out.number is not None)
                    if is_free and not may_be_gate and dim.may_equal(out):
                        dim.equate(out)

    def _input_shape(self, value: Value) -> Shape:
        """An input's shape, or an error. An unknown size is harmless: the input is flexible there."""
        shape = value.shape
        if shape is None or (value in self._batched and shape[0] != 1):
            raise refusal(value.place, f"nothing in it tells the shape of the input '{value.name}'")
        return shape

    def _try_default_shapes(self) -> None:
        """Settles the kernel sizes that the weights leave open, by assuming the default input shapes."""
        kernels = {c.one("weight") for c in self._network.calls if c.kind in ("conv", "conv_transpose")}
        unsettled = [weight for weight in self._network.weights if not weight.is_fixed]
        # A model's default shapes are not always ones that can run, so trust them only for kernel sizes.
        if not unsettled or not all(w in kernels and None not in (w.shape or [None])[:2] for w in unsettled):
            return
        error = self._ambiguous(unsettled[0])
        try:
            for value in self._network.inputs:
                default = self._flexible[value.name].default if value.name in self._flexible else None
                for dim, number in zip(value.dims, default or ()):
                    if dim.flexible:
                        dim.fix(number)
            self._solver.settle()
        except (Conflict, Mil2OnnxError):
            raise error from None
        self.assumed["the default input shapes can run"] = None

    def _infer_results(self, shapes: dict[Value, Shape]) -> None:
        """Type each result from its operands alone, as the compiler does, so that no guess leaks into it."""
        for value in self._network.values:
            value.reset(shapes.get(value))
        for call in self._network.calls:
            if call.kind == "const":
                continue
            self._solver.schedule([partial(_apply, call)])
            self._solver.settle()
            for value in call.outputs:
                if (shape := value.shape) is None:
                    raise self._ambiguous(value)
                shapes[value] = shape
            for value in *call.operands, *call.outputs:
                value.reset(shapes[value])

    def _ambiguous(self, value: Value) -> Mil2OnnxError:
        known = "" if value.shape is None else f", beyond {shape_text(value.shape)}"
        return refusal(value.place, f"nothing in it tells the shape of '{value.name}'{known}", self._remedy)


def _apply(call: Call, rule: Callable[[Call], None] | None = None) -> None:
    try:
        (rule or RULES[call.kind])(call)
    except Pending:
        pass
    except Conflict:
        raise call.refusal("has operands for which no shapes were found that fit") from None


def _prefer(value: Value, rank: int, if_weight: bool = False) -> bool:
    """Set a rank that is still open, if it may be `rank`."""
    is_open = value.rank.number is None and value.rank.low <= rank <= value.rank.high
    if applies := is_open and (value.weight is not None or not if_weight):
        value.rank.fix(rank)
    return applies


def _at(axis: int, values: list[Value]) -> Iterator[Unknown]:
    return (value.dims[axis] for value in values if len(value.dims) >= -axis)
