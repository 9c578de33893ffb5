"""Computes in a wider type where ONNX, or ONNX Runtime back to 1.15, has no kernel for the narrow one."""

from collections.abc import Sequence

from mil2onnx.graph.nodes import BOOL, F16, F32, F64, I8, I32, I64, U8, ElementType, Node, Tensor
from mil2onnx.graph.rewrite import Rewriter, Rule, rule
from mil2onnx.graph.schemas import input_type_parameters

_WIDE = (I32, I64)
_TAKE_WIDE = """Add Sub Mul Div Neg Pow Max Min Equal Less LessOrEqual Greater GreaterOrEqual Where CumSum
    MatMul Range TopK ReduceMax ReduceMin ReduceSum ReduceProd ReduceL1 ReduceSumSquare NonZero Einsum"""
# The integer types that each op can compute in. Any other op takes all types, or is never given integers.
_INTEGER_KERNELS: dict[str, tuple[ElementType, ...]] = {
    **dict.fromkeys(_TAKE_WIDE.split(), _WIDE),
    **dict.fromkeys(("ArgMax", "ArgMin", "Relu"), (I32,)),
    "Clip": (I8, U8, I32, I64),
    "Pad": (I8, U8, I32, I64),
    "Trilu": (I64,),
    "DepthToSpace": (),
    "SpaceToDepth": (),
    "Gemm": (),
}


def operand_type(node: Node) -> ElementType:
    """The type that the op's `T` stands for."""
    parameters = input_type_parameters(node.op, len(node.inputs))
    return node[parameters.index("T")].dtype


def holding(dtype: ElementType, available: Sequence[ElementType]) -> ElementType:
    """The first of the types that has every value of `dtype`; failing that, a float that has."""
    wider = (each for each in available if each.kind == "i" and each.itemsize > dtype.itemsize)
    return next(wider, F32 if dtype.itemsize < 4 else F64)


def _lacks_kernel(node: Node) -> bool:
    dtype = operand_type(node)
    return not (
        dtype.kind == "f" or dtype in _INTEGER_KERNELS[node.op] or (dtype == BOOL and node.op == "Equal")
    )


@rule(*_INTEGER_KERNELS, concerns=_lacks_kernel)
def widen_integers(b: Rewriter, node: Node) -> Sequence[Tensor] | None:
    """Computes in a wider type where a runtime has no kernel for an op's integers or booleans."""
    return b.computed_in(node, holding(operand_type(node), _INTEGER_KERNELS[node.op]))


@rule("Range", "IsInf", "NonZero", "CumSum", "Sign", "Softplus", "Trilu")
def widen_fp16(b: Rewriter, node: Node) -> Sequence[Tensor] | None:
    """Computes in fp32 the ops that have no fp16 kernel."""
    return b.computed_in(node, F32) if node[0].dtype == F16 else None


RULES: tuple[Rule, ...] = (widen_integers, widen_fp16)
