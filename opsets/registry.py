"""Which function lowers which MIL op, and what each of its parameters takes."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from mil2onnx.arguments import ArgumentError, require_kind
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.graph.nodes import Tensor
from mil2onnx.mil.program import OPSETS

from . import onnx_scripts
from .builder import Builder

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Parameter:
    kind: type  # Tensor, StateHandle, np.ndarray, int, float, bool or str.
    is_list: bool
    is_required: bool


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    since: int
    limits: str

    @cached_property
    def is_built_in(self) -> bool:
        return str(self.function.__module__).startswith(f"{__package__}.")

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        if onnx_scripts.is_script(self.function):
            written = self.function.function
            tensors = dict.fromkeys(onnx_scripts.input_names(self.function), Tensor)
            hints = typing.get_type_hints(written) | tensors
            named = list(inspect.signature(written).parameters.values())
        else:
            hints = typing.get_type_hints(self.function)
            _builder, *named = inspect.signature(self.function).parameters.values()
        return {p.name: _parameter(hints.get(p.name, Tensor), p.default is p.empty) for p in named}

    def apply(self, b: Builder, arguments: Mapping[str, Any]) -> list[Tensor]:
        """Adds the op to the graph, and gives its results."""
        if onnx_scripts.is_script(self.function):
            attributes = dict(arguments)
            inputs = [attributes.pop(name, None) for name in onnx_scripts.input_names(self.function)]
            return onnx_scripts.inline(b, self.function, *inputs, **attributes)
        produced = self.function(b, **arguments)
        return [produced] if isinstance(produced, Tensor) else list(produced or ())


def _parameter(hint: Any, is_required: bool) -> Parameter:
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        hint = next(option for option in typing.get_args(hint) if option is not types.NoneType)
    if typing.get_origin(hint) in (list, Sequence):
        return Parameter(typing.get_args(hint)[0], True, is_required)
    is_array = hint is np.ndarray or typing.get_origin(hint) is not None
    return Parameter(np.ndarray if is_array else hint, False, is_required)


LOWERINGS: dict[str, dict[int, Lowering]] = {}


def lowers(*ops: str, since: str = "ios15", limits: str = "") -> Callable[[F], F]:
    """Register a function as the lowering of MIL ops, from opset `since` until a later one takes over.

    The function takes a `Builder`, then the op's arguments by name, and returns its result or
    results. A parameter's annotation says how it arrives: `Tensor` (the default) and `list[Tensor]`
    may be run-time values; `int`, `float`, `bool`, `str`, `Sequence`s of those and `np.ndarray`
    must be constant. `limits` is shown in the op table.

    It may also be an onnxscript `@script()` function, which takes no builder. Its inputs may be
    run-time values, and its attributes must be constant.
    """
    if not ops or not all(isinstance(op, str) for op in ops):
        raise ArgumentError('lowers must be given the names of ops, as in @lowers("mish")')
    require_kind("since", since, str)
    if since not in OPSETS:
        raise Mil2OnnxError(f"unknown opset '{since}' (known: {listing(OPSETS)})")

    def register(function: F) -> F:
        require_kind("a lowering", function, Callable)
        for op in ops:
            versions = LOWERINGS.setdefault(op, {})
            if OPSETS[since] in versions:
                raise Mil2OnnxError(f"'{op}' already has a lowering for {since}")
            versions[OPSETS[since]] = Lowering(function, OPSETS[since], limits)
        return function

    return register


def find(op: str, opset: int) -> Lowering | None:
    versions = LOWERINGS.get(op)
    if not versions:
        return None
    # An op used before the opset that brought it can only mean what it first meant.
    return versions[max((since for since in versions if since <= opset), default=min(versions))]


def ops_with_custom_lowerings() -> list[str]:
    return sorted(
        op for op, versions in LOWERINGS.items() if not all(x.is_built_in for x in versions.values())
    )
