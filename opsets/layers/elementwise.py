"""Arithmetic, comparisons and logic, element by element."""

from functools import reduce

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import BOOL, Tensor
from mil2onnx.mil.enums import enum_name

from .. import elementwise
from ..builder import Builder
from .activations import affine
from .fields import Params
from .images import require_rank, within_images
from .registry import layer, layer_type
from .weights import weight

_FUNCTIONS = "acos acosh asin asinh atan atanh ceil cos cosh erf floor sign sin sinh tan tanh"
_ARITHMETIC = {
    "addBroadcastable": "Add",
    "subtractBroadcastable": "Sub",
    "multiplyBroadcastable": "Mul",
    "divideBroadcastable": "Div",
    "powBroadcastable": "Pow",
    "maxBroadcastable": "Max",
    "minBroadcastable": "Min",
}
_COMPARISONS = {
    "equal": "Equal",
    "lessThan": "Less",
    "lessEqual": "LessOrEqual",
    "greaterThan": "Greater",
    "greaterEqual": "GreaterOrEqual",
}
_LOGIC = {"logicalAnd": "And", "logicalOr": "Or", "logicalXor": "Xor"}


@layer(*_FUNCTIONS.split())
@within_images
def function(b: Builder, params: Params, x: Tensor) -> Tensor:
    return b.emit(layer_type(b).capitalize(), [x])[0]


@layer("round", limits="Halves go to the even neighbour.")
@within_images
def round_(b: Builder, params: Params, x: Tensor) -> Tensor:
    return elementwise.round_(b, x)


@layer("exp2")
@within_images
def exp2(b: Builder, params: Params, x: Tensor) -> Tensor:
    return elementwise.exp2(b, x)


@layer("clip")
@within_images
def clip(b: Builder, params: Params, x: Tensor) -> Tensor:
    return b.Clip(x, params.minVal, params.maxVal)


@layer("unary", limits="`LOG` adds `epsilon` if it is set, as Apple's tests expect.")
@within_images
def unary(b: Builder, params: Params, x: Tensor) -> Tensor:
    x, kind = affine(b, x, params.scale or 1, params.shift), enum_name(params, "type")
    match kind:
        case "RSQRT":
            return elementwise.rsqrt(b, x, params.epsilon or 1e-6)
        case "INVERSE":
            return elementwise.inverse(b, x, params.epsilon or 1e-6)
        case "LOG":
            return elementwise.log(b, x, params.epsilon)
        case "POWER":
            return b.Pow(x, params.alpha)
        case "THRESHOLD":
            return b.Max(x, params.alpha)
    return b.emit(kind.capitalize(), [x])[0]  # Sqrt, Exp or Abs.


@layer("add")
@within_images
def add(b: Builder, params: Params, x: Tensor, *others: Tensor) -> Tensor:
    return reduce(b.Add, others, x) if others else affine(b, x, 1, params.alpha)


@layer("multiply")
@within_images
def multiply(b: Builder, params: Params, x: Tensor, *others: Tensor) -> Tensor:
    return reduce(b.Mul, others, x) if others else affine(b, x, params.alpha, 0)


@layer("average")
@within_images
def average(b: Builder, params: Params, x: Tensor, *others: Tensor) -> Tensor:
    return b.Div(reduce(b.Add, others, x), 1 + len(others))


@layer("max", "min")
@within_images
def extreme(b: Builder, params: Params, x: Tensor, *others: Tensor) -> Tensor:
    return reduce(b.Max if layer_type(b) == "max" else b.Min, others, x)


@layer(*_ARITHMETIC)
@within_images
def arithmetic(b: Builder, params: Params, x: Tensor, y: Tensor) -> Tensor:
    return b.emit(_ARITHMETIC[layer_type(b)], [x, y])[0]


@layer("floorDivBroadcastable")
@within_images
def floor_div(b: Builder, params: Params, x: Tensor, y: Tensor) -> Tensor:
    return elementwise.floor_div(b, x, y)


@layer("modBroadcastable", limits="As MIL's `mod`.")
@within_images
def mod(b: Builder, params: Params, x: Tensor, y: Tensor) -> Tensor:
    return elementwise.mod(b, x, y)


@layer(*_COMPARISONS)
def comparison(b: Builder, params: Params, x: Tensor, y: Tensor | None = None) -> Tensor:
    return b.emit(_COMPARISONS[layer_type(b)], [x, y or params.alpha])[0]


@layer("notEqual")
def not_equal(b: Builder, params: Params, x: Tensor, y: Tensor | None = None) -> Tensor:
    return elementwise.not_equal(b, x, y or b.tensor(params.alpha))


@layer(*_LOGIC)
def logic(b: Builder, params: Params, x: Tensor, y: Tensor) -> Tensor:
    return b.emit(_LOGIC[layer_type(b)], [b.cast(x, BOOL), b.cast(y, BOOL)])[0]


@layer("logicalNot")
def logical_not(b: Builder, params: Params, x: Tensor) -> Tensor:
    return b.Not(b.cast(x, BOOL))


@layer("whereBroadcastable")
def where(b: Builder, params: Params, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return elementwise.select(b, condition, x, y)


def _image_parameter(b: Builder, params: Params, field: str, shape_field: str, x: Tensor) -> Tensor:
    """A parameter of [1], [C], [1, H, W] or [C, H, W], shaped to broadcast against x."""
    require_rank(x, 3)
    shape = list(getattr(params, shape_field))
    if len(shape) not in (1, 3):
        raise Mil2OnnxError(f"{shape_field} must be 1 or 3 numbers, not {len(shape)}")
    return weight(b, params, field, shape if len(shape) == 3 else [*shape, 1, 1])


@layer("scale")
@within_images
def scale(b: Builder, params: Params, x: Tensor) -> Tensor:
    scaled = b.Mul(x, _image_parameter(b, params, "scale", "shapeScale", x))
    return b.Add(scaled, _image_parameter(b, params, "bias", "shapeBias", x)) if params.hasBias else scaled


@layer("bias")
@within_images
def bias(b: Builder, params: Params, x: Tensor) -> Tensor:
    return b.Add(x, _image_parameter(b, params, "bias", "shape", x))
