"""Which function lowers which layer, and what holds for all layers."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from mil2onnx.errors import Mil2OnnxError, counted
from mil2onnx.graph.nodes import F32, Tensor
from mil2onnx.mil.network import LAYER_PREFIX

from ..builder import Builder
from ..registry import lowers
from .fields import check_fields

LayerFunction: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
F = TypeVar("F", bound=LayerFunction)


@dataclass(frozen=True)
class Layer:
    family: str
    limits: str


LAYERS: dict[str, Layer] = {}


def layer(*types: str, limits: str = "") -> Callable[[F], F]:
    """Register a function as the lowering of these layer types, which have Apple's names.

    It takes a `Builder`, the layer's parameters as Apple's message, and then its inputs. Inputs are fp32.
    Results become so, and a scalar becomes a vector of one, as a network has no other kind of blob.
    """

    def register(function: F) -> F:
        least, most = _input_counts(function)

        def lowering(b: Builder, inputs: Sequence[Tensor] = ()) -> list[Tensor]:
            if not least <= len(inputs) <= most:
                raise Mil2OnnxError(f"it takes {_input_count_text(least, most)}, not {len(inputs)}")
            for number, x in enumerate(inputs, 1):
                require_set(x, f"its input {number}")
            check_fields(b.operation.params)
            produced = function(b, b.operation.params, *(b.cast(x, F32) for x in inputs))
            return [as_blob(b, y) for y in ([produced] if isinstance(produced, Tensor) else produced)]

        lowers(*(LAYER_PREFIX + name for name in types))(lowering)
        describe(function, *types, limits=limits)
        return function

    return register


def describe(function: LayerFunction, *types: str, limits: str = "") -> None:
    """Enters layer types in the table of layers, under the family of the function that lowers them."""
    LAYERS.update(dict.fromkeys(types, Layer(function.__module__.rpartition(".")[2], limits)))


def layer_type(b: Builder) -> str:
    return b.operation.kind.removeprefix(LAYER_PREFIX)


def as_blob(b: Builder, x: Tensor) -> Tensor:
    return b.cast(x if x.rank else b.reshape(x, [1]), F32)


def is_unset(x: Tensor) -> bool:
    """Whether no layer has written this blob yet. A scalar stands for that, as no blob has rank 0."""
    return x.rank == 0


def require_set(x: Tensor, what: str) -> None:
    if is_unset(x):
        raise Mil2OnnxError(f"no earlier layer gives {what}")


def _input_counts(function: LayerFunction) -> tuple[int, float]:
    _builder, _params, *inputs = inspect.signature(function).parameters.values()
    named = [each for each in inputs if each.kind is not each.VAR_POSITIONAL]
    return sum(each.default is each.empty for each in named), len(named) if named == inputs else math.inf


def _input_count_text(least: int, most: float) -> str:
    if least == most:
        return counted(least, "input")
    return f"at least {counted(least, 'input')}" if most == math.inf else f"{least} to {most} inputs"
