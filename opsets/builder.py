"""The builder that lowerings get: a graph builder that also knows the MIL op at hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from mil2onnx.graph.folding import evaluate
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import F16, F32, ElementType, Tensor
from mil2onnx.mil.program import Block, Operation, Variable
from mil2onnx.mil.types import Array, DType, TensorType, Undeclared, held_type


@dataclass(frozen=True)
class StateHandle:
    """A state input. `Builder.states` has what it holds at present."""

    name: str


class ProgramView(Protocol):
    """What a lowering can ask about the program around its op."""

    def argument_type(self, name: str) -> TensorType | None:
        """The type that the program declares for an argument, which tells int4 from int8."""

    def source_of(self, name: str, kind: str, argument: str) -> Tensor | None:
        """If an op of this kind computed the argument `name`, that op's own `argument`."""

    def lower_block(self, block: Block, arguments: Sequence[Tensor] = ()) -> list[Tensor]:
        """The results of one of the op's blocks."""

    def as_declared(self, value: Tensor, variable: Variable) -> Tensor:
        """`value` in the type of `variable`, or an error if it cannot be of that type."""


class Builder(GraphBuilder):
    operation: Operation
    opset: int  # The iOS version whose meaning the op has: 15, 16, 17, 18 or 26.
    program: ProgramView

    def __init__(self, keeps_fp16: bool) -> None:
        super().__init__()
        self.keeps_fp16 = keeps_fp16
        self.states: dict[str, Tensor] = {}
        self.labels: list[str] | list[int] = []
        self.notices: list[str] = []
        self.roles: dict[str, str] = {}  # What an output means: "label", "probabilities", ...

    def compute_type(self, dtype: DType) -> ElementType:
        """The element type that values declared as `dtype` have in the graph."""
        return F32 if dtype.numpy == F16 and not self.keeps_fp16 else dtype.numpy

    def result_type(self) -> TensorType | None:
        """The type that the program declares for the first result, if it declares one."""
        declared = self.operation.outputs[0].type if self.operation.outputs else Undeclared()
        return None if isinstance(declared, Undeclared) else held_type(declared)

    def result_dtype(self, undeclared: DType = DType.fp32) -> ElementType:
        declared = self.result_type()
        return self.compute_type(declared.dtype if declared else undeclared)

    def result_shape(self) -> tuple[int | None, ...] | None:
        """The shape that the program declares for the first result, if it declares its rank."""
        declared = self.result_type()
        return declared.shape if declared and not declared.variadic else None

    def value(self, tensor: Tensor) -> Array | None:
        """The contents of a tensor, if they are known at conversion."""
        return evaluate(tensor)
