"""Walks one function's ops in order, and hands each to its lowering with its arguments."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.folding import evaluate
from mil2onnx.graph.nodes import F32, Origin, Tensor
from mil2onnx.lowering.declared_types import check_float_source, conform
from mil2onnx.lowering.problems import Problems
from mil2onnx.lowering.rolls import with_rolls_mended
from mil2onnx.lowering.values import Binding, Value, as_python
from mil2onnx.mil import bits
from mil2onnx.mil.custom_layers import as_named_op
from mil2onnx.mil.model import Weights
from mil2onnx.mil.program import Blob, Block, Function, Literal, Operand, Operation, Variable
from mil2onnx.mil.types import DType, TensorType, Undeclared, held_type
from mil2onnx.opsets.builder import Builder, StateHandle
from mil2onnx.opsets.registry import Lowering, Parameter, find


class Interpreter:
    """Lowers one function. It is also the `ProgramView` that lowerings see as `b.program`."""

    def __init__(self, b: Builder, function: Function, weights: Weights) -> None:
        self._b, self._function, self._weights = b, function, weights
        self._scope: ChainMap[str, Binding] = ChainMap()
        self._tensors: dict[Literal | Blob, Tensor] = {}
        self._problems = Problems()

    def run(self, arguments: Sequence[Value]) -> list[Tensor]:
        self._b.program = self
        for blob in self._function.body.blobs():
            self._weights.open(blob)
        results = self._results(self._function.body, arguments)
        self._problems.raise_any()
        return results

    def argument_type(self, name: str) -> TensorType | None:
        operands = self._b.operation.arguments.get(name)
        declared = self._binding(operands[0]).type if operands else Undeclared()
        return None if isinstance(declared, Undeclared) else held_type(declared)

    def source_of(self, name: str, kind: str, argument: str) -> Tensor | None:
        operands = self._b.operation.arguments.get(name)
        producer = self._binding(operands[0]).producer if operands else None
        if producer is None or producer.kind != kind or argument not in producer.arguments:
            return None
        return self._tensor(self._binding(producer.arguments[argument][0]))

    def as_declared(self, value: Tensor, variable: Variable) -> Tensor:
        return conform(self._b, value, variable)

    def lower_block(self, block: Block, arguments: Sequence[Tensor] = ()) -> list[Tensor]:
        b = self._b
        outer = self._scope, b.operation, b.opset, b.origin
        self._scope = self._scope.new_child()
        try:
            return self._results(block, arguments)
        finally:
            self._scope, b.operation, b.opset, b.origin = outer

    def _results(self, block: Block, arguments: Sequence[Value]) -> list[Tensor]:
        if len(arguments) != len(block.inputs):
            raise Mil2OnnxError(f"a block takes {len(block.inputs)} values, and is given {len(arguments)}")
        for variable, argument in zip(block.inputs, arguments):
            self._define(variable, argument)
        for operation in with_rolls_mended(block):
            self._lower_or_note(operation)
        return [self._tensor(self._binding(name)) for name in block.outputs]

    def _lower_or_note(self, operation: Operation) -> None:
        """Lowers an op, or notes its failure and goes on, so that one run reports all of them."""
        stand_ins = self._stand_ins_read_by(operation) if self._problems else []
        results: Sequence[Value] | None = None
        # A stand-in for anything but a declared tensor has a made-up type, which no lowering should see.
        if all(isinstance(binding.type, TensorType) for binding in stand_ins):
            try:
                results = self._lower(operation)
            except Mil2OnnxError as error:
                if not stand_ins:
                    self._problems.add(operation, str(error), error)
        for index, variable in enumerate(operation.outputs):
            value = self._stand_in(variable) if results is None else results[index]
            self._define(variable, value, results is None, operation)

    def _stand_ins_read_by(self, operation: Operation) -> list[Binding]:
        names = (x for operands in operation.arguments.values() for x in operands if isinstance(x, str))
        return [self._scope[name] for name in names if name in self._scope and self._scope[name].is_stand_in]

    def _stand_in(self, variable: Variable) -> Tensor:
        """Something of the declared type, so that the ops after a failed one can still be tried."""
        declared = variable.type
        if not isinstance(declared, TensorType):
            return self._b.input(F32, ())
        shape = tuple(dims.unknown() if size is None else size for size in declared.shape)
        return self._b.input(self._b.compute_type(declared.dtype), shape)

    def _define(
        self, variable: Variable, value: Value, is_stand_in: bool = False, producer: Operation | None = None
    ) -> None:
        may_overwrite = producer is not None and not producer.is_mil  # A stage may reuse its input's name.
        if not may_overwrite and (earlier := self._scope.maps[0].get(variable.name)):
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
        b, operation = self._b, as_named_op(operation)
        b.operation, b.opset = operation, operation.opset or self._function.opset
        lowering = find(operation.kind, b.opset)
        if lowering is None:
            raise Mil2OnnxError("no lowering is registered for it")
        b.origin = Origin(operation.label, operation.kind, has_given_indices=not lowering.is_built_in)
        if operation.blocks and operation.is_mil and operation.kind not in ("cond", "while_loop"):
            raise Mil2OnnxError("it takes no blocks")
        results = lowering.apply(b, self._arguments(operation, lowering))
        if len(results) != len(operation.outputs):
            raise Mil2OnnxError(f"it has {len(results)} results, but {len(operation.outputs)} are declared")
        if lowering.is_built_in:
            check_float_source(
                operation, [self._binding(x).type for xs in operation.arguments.values() for x in xs]
            )
        return [conform(b, result, variable) for result, variable in zip(results, operation.outputs)]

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
        if len(widths) > 1 and operation.is_mil:
            for name, x in arguments.items():
                arguments[name] = self._b.cast(x, max(widths)) if isinstance(x, Tensor) and x.is_float else x
        return arguments

    def _argument(self, operands: Sequence[Operand], parameter: Parameter) -> Any:
        bindings = [self._binding(operand) for operand in operands]
        if not bindings:
            raise Mil2OnnxError("it has no value")
        if parameter.is_list and parameter.kind is Tensor:
            return [self._tensor(binding) for binding in bindings]
        if len(bindings) != 1:
            raise Mil2OnnxError(f"it takes one value, not {len(bindings)}")
        (binding,) = bindings
        if parameter.kind is StateHandle:
            if not isinstance(binding.value, StateHandle):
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
        if isinstance(value, StateHandle):
            raise Mil2OnnxError(f"'{printable(value.name)}' is a state, which only read_state can read")
        if isinstance(value, Tensor):
            return value
        if value not in self._tensors:
            self._tensors[value] = self._stored_tensor(value, binding.name)
        return self._tensors[value]

    def _stored_tensor(self, value: Literal | Blob, name: str) -> Tensor:
        b, dtype, shape = self._b, value.type.dtype, value.type.static_shape
        is_packed = dtype.bits < 8
        if isinstance(value, Literal):
            tensor = b.constant(bits.pack(value.data, dtype.bits) if is_packed else value.data)
        elif is_packed:
            tensor = b.stored(DType.uint8.numpy, (value.type.nbytes,), self._weights.open(value))
        else:
            tensor = b.stored(dtype.numpy, shape, self._weights.open(value))
        tensor.name = tensor.name or name
        origin, b.origin = b.origin, Origin(name or b.origin.name, "const")
        if is_packed:
            tensor = b.Unpack(tensor, bits=dtype.bits, signed=dtype.numpy.kind == "i", shape=shape)
        tensor = b.cast(tensor, b.compute_type(dtype))
        b.origin = origin
        return tensor


def _is_same_literal(a: Value, b: Value) -> bool:
    if not (isinstance(a, Literal) and isinstance(b, Literal)):
        return False
    return a.type == b.type and bool((a.data == b.data).all())
