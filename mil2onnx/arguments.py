"""Checks the kinds of a public function's arguments against its annotations."""

import functools
import inspect
import io
import numbers
import os
import reprlib
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing

P = ParamSpec("P")
T = TypeVar("T")

# For each kind of annotation: the classes that pass for it, and what a message calls it.
_KINDS: dict[Any, tuple[Any, str]] = {
    bool: ((numbers.Integral, np.bool_), "True or False"),
    int: (numbers.Integral, "an integer"),
    float: (numbers.Real, "a number"),
    str: (str, "a string"),
    os.PathLike: (os.PathLike, "a path"),
    io.IOBase: (io.IOBase, "a binary stream"),
    Mapping: (Mapping, "a dict"),
    Sequence: (Iterable, "a list"),
    Callable: (Callable, "a function"),
}


class ArgumentError(Mil2OnnxError, TypeError):
    """An argument is of the wrong kind."""


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Makes a function check its arguments, where their annotations are plain kinds. None is the default."""
    signature = inspect.signature(function)
    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    option_annotations = _option_annotations(signature)

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError:
            return function(*arguments, **keywords)  # Python's own message names the function.
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind == parameter.VAR_KEYWORD:
                if unknown := value.keys() - option_annotations.keys():
                    known = listing(option_annotations, most=50)
                    raise TypeError(f"there is no option {listing(sorted(unknown))}; the options are {known}")
                for option in (option for option in value if value[option] is not None):
                    require_kind(option, value[option], option_annotations.get(option))
            elif value is None and parameter.default is not parameter.empty:
                bound.arguments[name] = parameter.default
            else:
                require_kind(name, value, annotations[name])
        return function(*bound.args, **bound.kwargs)

    return wrapper


def require_kind(name: str, value: object, annotation: Any) -> None:
    kinds = _alternatives(annotation)
    if all(_base(kind) in _KINDS for kind in kinds) and not any(_is_a(value, kind) for kind in kinds):
        wanted = " or ".join(map(_described, kinds))
        raise ArgumentError(f"{name} must be {wanted}, not {reprlib.repr(value)} ({type(value).__name__})")


def _option_annotations(signature: inspect.Signature) -> Mapping[str, Any]:
    """The annotations within `**options: Unpack[SomeTypedDict]`."""
    for parameter in signature.parameters.values():
        if parameter.kind == parameter.VAR_KEYWORD:
            return typing.get_type_hints(typing.get_args(parameter.annotation)[0])
    return {}


def _alternatives(annotation: Any) -> list[Any]:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    kinds = typing.get_args(annotation) if is_union else [annotation]
    return [kind for kind in kinds if kind is not types.NoneType]


def _base(kind: Any) -> Any:
    return typing.get_origin(kind) or kind


def _is_a(value: object, kind: Any) -> bool:
    if not isinstance(value, _KINDS[_base(kind)][0]):
        return False
    if kind == Sequence[str] and isinstance(value, Collection):  # Looking into a generator would use it up.
        return all(isinstance(item, str) for item in value)
    return True


def _described(kind: Any) -> str:
    return "a list of strings" if kind == Sequence[str] else _KINDS[_base(kind)][1]
