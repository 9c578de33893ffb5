"""The builder that lowerings get: a graph builder that also knows the MIL op at hand."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.builder import GraphBuilder
from mil2onnx.graph.folding import evaluate
from mil2onnx.graph.nodes import F16, F32, ElementType, Origin, Tensor
from mil2onnx.mil import bits
from mil2onnx.mil.model import Weights
from mil2onnx.mil.program import Blob, Block, Function, Literal, Operand, Operation, Variable
from mil2onnx.mil.types import Array, DType, TensorType, Type

from .custom import as_named_op
from .problems import Problems
from .registry import Lowering, Parameter, find
from .results import check_float_source, conform, held_type
from .values import Binding, State, Value, as_python


class Builder(GraphBuilder):
    operation: Operation

    def __init__(self, keeps_fp16: bool) -> None:
        super().__init__()
        self.keeps_fp16 = keeps_fp16
        self.states: dict[str, Tensor] = {}
        self.labels: list[str] | list[int] = []
        self.notices: list[str] = []
        self.roles: dict[str, str] = {}  # What an output means: "label", "probabilities", ...
        self._scope: ChainMap[str, Binding] = ChainMap()
        self._tensors: dict[Literal | Blob, Tensor] = {}
        self._problems = Problems()

    @property
    def opset(self) -> int:
        """The iOS version whose meaning the op has: 15, 16, 17, 18 or 26."""
        return self.operation.opset or self._function.opset

    def compute_type(self, dtype: DType) -> ElementType:
        """The element type that values declared as `dtype` have in the graph."""
        return F32 if dtype.numpy == F16 and not self.keeps_fp16 else dtype.numpy

    def result_type(self, index: int = 0) -> TensorType:
        """The type that the program declares for a result."""
        return held_type(self.operation.outputs[index].type)

    def result_dtype(self, index: int = 0) -> ElementType:
        return self.compute_type(self.result_type(index).dtype)

    def argument_type(self, name: str) -> TensorType:
        """The type that the program declares for an argument, which tells int4 from int8."""
        return held_type(self._binding(self.operation.arguments[name][0]).type)

    def source_of(self, name: str, kind: str, argument: str) -> Tensor | None:
        """If an op of this kind computed the argument `name`, that op's own `argument`."""
        producer = self._binding(self.operation.arguments[name][0]).producer
        if producer is None or producer.kind != kind or argument not in producer.arguments:
            return None
        return self._tensor(self._binding(producer.arguments[argument][0]))

    def value(self, tensor: Tensor) -> Array | None:
        """The contents of a tensor, if they are known at conversion."""
        return evaluate(tensor)

    def placeholder(self, declared: Type) -> Tensor:
        """A new graph or subgraph input, with sizes of its own where `declared` has none."""
        held = held_type(declared)
        shape = tuple(dims.unknown() if size is None else size for size in held.shape)
        return self.input(self.compute_type(held.dtype), shape)

    def lower_function(
        self, function: Function, weights: Weights, arguments: Sequence[Value]
    ) -> list[Tensor]:
        self._function, self._weights, self._tensors = function, weights, {}
        for blob in function.body.blobs():
            weights.open(blob)
        results = self.lower_block(function.body, arguments)
        self._problems.raise_any()
        return results

    def lower_block(self, block: Block, arguments: Sequence[Value] = ()) -> list[Tensor]:
        if len(arguments) != len(block.inputs):
            raise Mil2OnnxError(f"a block takes {len(block.inputs)} values, and is given {len(arguments)}")
        outer = self._scope, getattr(self, "operation", None), self.origin
        self._scope = self._scope.new_child()
        try:
            for variable, argument in zip(block.inputs, arguments):
                self._define(variable, argument)
            for operation in block.operations:
                self._lower_or_note(operation)
            return [self._tensor(self._binding(name)) for name in block.outputs]
        finally:
            self._scope, self.origin = outer[0], outer[2]
            if outer[1] is not None:
                self.operation = outer[1]

    def states_written(self) -> list[str]:
        """The states that the blocks of the op at hand write to."""
        writes = (op for block in self.operation.blocks for op in block.walk() if op.kind == "write_state")
        names = {operand for op in writes for operand in op.arguments.get("input", ())}
        return [name for name in self.states if name in names]

    def _lower_or_note(self, operation: Operation) -> None:
        """Goes on after a failure, so that one run reports all of them."""
        try:
            results: Sequence[Value] = self._lower(operation)
            failed = False
        except (Mil2OnnxError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            # The other kinds come from operands that break the op's rules in a way that nothing checks for.
            reason = str(error) if isinstance(error, Mil2OnnxError) else f"its operands are invalid ({error})"
            names = (x for operands in operation.arguments.values() for x in operands if isinstance(x, str))
            if not any(name in self._scope and self._scope[name].is_stand_in for name in names):
                self._problems.add(operation, reason, error)
            results, failed = [self._stand_in(variable) for variable in operation.outputs], True
        for variable, result in zip(operation.outputs, results):
            self._define(variable, result, failed, operation)

    def _stand_in(self, variable: Variable) -> Tensor:
        is_plain = isinstance(variable.type, TensorType)
        return self.placeholder(variable.type if is_plain else TensorType(DType.fp32))

    def _define(
        self, variable: Variable, value: Value, is_stand_in: bool = False, producer: Operation | None = None
    ) -> None:
        if earlier := self._scope.maps[0].get(variable.name):
            if _is_same_literal(earlier.value, value):  # Hand-written programs repeat their constants.
                return
            place = producer.place if producer else "an input"
            raise Mil2OnnxError(f"{place}: '{printable(variable.name)}' is defined twice")
        if isinstance(value, Tensor) and value.node is not None and not value.name:
            value.name = variable.name
        self._scope[variable.name] = Binding(variable.name, variable.type, value, is_stand_in, producer)

    def _lower(self, operation: Operation) -> Sequence[Value]:
        if operation.kind == "const":
            return [self._const(operation)]
        operation = self.operation = as_named_op(operation)
        self.origin = Origin(operation.label, operation.kind)
        lowering = find(operation.kind, self.opset)
        if lowering is None:
            raise Mil2OnnxError("no lowering is registered for it")
        if operation.blocks and operation.kind not in ("cond", "while_loop"):
            raise Mil2OnnxError("it takes no blocks")
        produced = lowering.function(self, **self._arguments(operation, lowering))
        results = [produced] if isinstance(produced, Tensor) else list(produced or ())
        if len(results) != len(operation.outputs):
            raise Mil2OnnxError(f"it has {len(results)} results, but {len(operation.outputs)} are declared")
        if lowering.is_built_in:
            check_float_source(
                operation, [self._binding(x).type for xs in operation.arguments.values() for x in xs]
            )
        return [
            conform(self, result, variable, self.compute_type(held_type(variable.type).dtype))
            for result, variable in zip(results, operation.outputs)
        ]

    def _const(self, operation: Operation) -> Value:
        match operation.arguments, operation.outputs:
            case {"val": (Literal() | Blob() as value,), **rest}, [variable] if not rest:
                if isinstance(variable.type, TensorType) and value.type != variable.type:
                    declared, shape = variable.type, value.type.shape
                    fits = len(declared.shape) == len(shape) and all(
                        size in (None, given) for size, given in zip(declared.shape, shape)
                    )
                    if declared.dtype != value.type.dtype or not fits:
                        raise Mil2OnnxError(f"it is declared as {declared}, but its value is {value.type}")
                return value
        raise Mil2OnnxError(f"it takes one value, 'val', and is given: {listing(operation.arguments)}")

    def _arguments(self, operation: Operation, lowering: Lowering) -> dict[str, Any]:
        parameters = lowering.parameters
        if unknown := operation.arguments.keys() - parameters.keys():
            raise Mil2OnnxError(
                f"unknown argument {listing(sorted(unknown))} (it takes {listing(parameters, 30)})"
            )
        arguments = {}
        for name, parameter in parameters.items():
            if name in operation.arguments:
                try:
                    arguments[name] = self._argument(operation.arguments[name], parameter)
                except Mil2OnnxError as error:
                    raise Mil2OnnxError(f"argument '{name}': {error}") from None
            elif parameter.is_required:
                raise Mil2OnnxError(f"argument '{name}' is missing")
        # From ios17 on, an op may mix fp16 and fp32 operands.
        widths = {x.dtype for x in arguments.values() if isinstance(x, Tensor) and x.is_float}
        if len(widths) > 1:
            for name, x in arguments.items():
                arguments[name] = self.cast(x, max(widths)) if isinstance(x, Tensor) and x.is_float else x
        return arguments

    def _argument(self, operands: Sequence[Operand], parameter: Parameter) -> Any:
        bindings = [self._binding(operand) for operand in operands]
        if parameter.is_list and parameter.kind is Tensor:
            return [self._tensor(binding) for binding in bindings]
        if len(bindings) != 1:
            raise Mil2OnnxError(f"it takes one value, not {len(bindings)}")
        (binding,) = bindings
        if parameter.kind is State:
            if not isinstance(binding.value, State):
                raise Mil2OnnxError(f"it takes a state, not {binding.type}")
            return binding.value
        if parameter.kind is Tensor:
            return self._tensor(binding)
        array = binding.value.data if isinstance(binding.value, Literal) else evaluate(self._tensor(binding))
        if array is None:
            raise Mil2OnnxError("it must be a constant")
        return as_python(array, parameter)

    def _binding(self, operand: Operand) -> Binding:
        if not isinstance(operand, str):
            return Binding("", operand.type, operand)
        try:
            return self._scope[operand]
        except KeyError:
            raise Mil2OnnxError(f"'{printable(operand)}' is undefined") from None

    def _tensor(self, binding: Binding) -> Tensor:
        value = binding.value
        if isinstance(value, State):
            raise Mil2OnnxError(f"'{printable(value.name)}' is a state, which only read_state can read")
        if isinstance(value, Tensor):
            return value
        if value not in self._tensors:
            self._tensors[value] = self._stored_tensor(value, binding.name)
        return self._tensors[value]

    def _stored_tensor(self, value: Literal | Blob, name: str) -> Tensor:
        dtype, shape = value.type.dtype, value.type.static_shape
        is_packed = dtype.bits < 8
        if isinstance(value, Literal):
            tensor = self.constant(bits.pack(value.data, dtype.bits) if is_packed else value.data)
        elif is_packed:
            tensor = self.stored(DType.uint8.numpy, (value.type.nbytes,), self._weights.open(value))
        else:
            tensor = self.stored(dtype.numpy, shape, self._weights.open(value))
        tensor.name = tensor.name or name
        origin, self.origin = self.origin, Origin(name or self.origin.name, "const")
        if is_packed:
            tensor = self.Unpack(tensor, bits=dtype.bits, signed=dtype.numpy.kind == "i", shape=shape)
        tensor = self.cast(tensor, self.compute_type(dtype))
        self.origin = origin
        return tensor


def _is_same_literal(a: Value, b: Value) -> bool:
    if not (isinstance(a, Literal) and isinstance(b, Literal)):
        return False
    return a.type == b.type and bool((a.data == b.data).all())
