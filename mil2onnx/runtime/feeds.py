"""Checks inputs by name, type, shape and range, before the model sees them."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.shapes import FlexibleShape, combinations, shape_text
from mil2onnx.mil.types import Array


def fit_given(interface: Interface, given: Mapping[str, Any]) -> dict[str, Array]:
    """Each given array-like as an array that the model accepts."""
    ports = {port.name: port for port in interface.inputs}
    feeds = {name: require_shape(ports[name], fit_type(ports[name], value)) for name, value in given.items()}
    _require_sizes(interface, feeds)
    _require_combination(interface, feeds)
    return feeds


def fit_all(interface: Interface, given: Mapping[str, Any]) -> dict[str, Array]:
    """Every input as an array that the model accepts, with defaults for optional ones left out."""
    feeds = fit_given(interface, given)
    absent = [port for port in interface.inputs if port.name not in feeds]
    if missing := [port for port in absent if port.default is None]:
        described = [f"{port.name} ({port.dtype} {shape_text(port.shape)})" for port in missing]
        raise Mil2OnnxError(
            f"missing input {listing(described)}: give it in `inputs`, or have it made up by `random_inputs`"
        )
    for port, shape in zip(absent, default_shapes(interface, absent, feeds)):
        require_fillable(port, shape)
        feeds[port.name] = np.full(shape, "" if port.dtype == "object" else port.default, port.dtype)
    return feeds


def require_fillable(port: Port, shape: tuple[int, ...]) -> None:
    if min(shape, default=0) < 0 or math.prod(shape) * 4 > limits.RANDOM_INPUT_BYTES:
        raise Mil2OnnxError(
            f"cannot make up '{printable(port.name)}', {port.dtype} {shape_text(shape)}: give it in `inputs` "
            f"(the limit is {limits.size_text(limits.RANDOM_INPUT_BYTES)} of numbers)"
        )


def default_shapes(
    interface: Interface, ports: Sequence[Port], feeds: Mapping[str, Array]
) -> list[tuple[int, ...]]:
    """The model's defaults, except for dims that the weights fix or that the other inputs suggest."""
    if not ports:
        return []
    defaults = {each.name: each.flexible.default for each in interface.inputs}
    combination = max(
        _fitting_combinations(interface, feeds),
        key=lambda row: sum(shape == defaults[name] for name, shape in row.items()),
        default={},
    )
    known_sizes = dict(interface.required_sizes)
    # Inputs that allow the same shapes, such as ids and their mask, nearly always need the same one.
    known_shapes: dict[FlexibleShape, tuple[int, ...]] = {}

    def learn(port: Port, shape: tuple[int, ...]) -> None:
        known_sizes.update((size, n) for size, n in zip(port.shape, shape) if isinstance(size, str))
        if port.flexible.default:
            known_shapes[port.flexible] = shape

    for port in interface.inputs:
        if port.name in feeds:
            learn(port, feeds[port.name].shape)
    shapes = []
    for port in ports:
        shapes.append(combination.get(port.name) or _default_shape(port, known_sizes, known_shapes))
        learn(port, shapes[-1])
    return shapes


def _default_shape(
    port: Port, known_sizes: Mapping[str, int], known_shapes: Mapping[FlexibleShape, tuple[int, ...]]
) -> tuple[int, ...]:
    flexible = port.flexible
    usual = port.made_up_shape or flexible.default or next(iter(flexible.enumerated), None)
    default = known_shapes.get(flexible) or usual
    return tuple(
        size
        if isinstance(size, int)
        else known_sizes.get(size, default[axis] if default else max(flexible.bounds(axis)[0], 1))
        for axis, size in enumerate(port.shape)
    )


def fit_type(port: Port, value: Any, what: str = "input") -> Array:
    """Casts where the values survive it."""
    name, dtype = f"{what} '{printable(port.name)}'", np.dtype(port.dtype)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        raise Mil2OnnxError(f"{name} is not a regular array: its rows differ in length or kind") from None
    if dtype.kind == "O":
        return _as_strings(name, array)
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    if array.dtype.kind not in "biuf":
        found = _first_other_than_a_number(value) + (text_advice(port) if array.dtype.kind == "U" else "")
        raise Mil2OnnxError(f"{name} must be numbers ({dtype}), not {found}")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, order="C")
    lost = np.isinf(cast) & ~np.isinf(array) if dtype.kind == "f" else cast != array
    if lost.any():
        raise Mil2OnnxError(
            f"{name} is {dtype}, and the {array.dtype} value {array[lost].flat[0]} "
            "does not fit that type's range"
        )
    return cast


def text_advice(port: Port) -> str:
    """The end of a message about words that were given for an input, if it may take token ids."""
    if port.table_rows is None and not port.name.lower().endswith("ids"):
        return ""
    return "; it takes token ids, so give a sentence as `text`, or in Python to a TextEncoder"


def _as_strings(name: str, array: Array) -> Array:
    """An array as strings. Whole numbers pass too, so a category such as 2020 needs no quotes."""
    items = array.ravel().tolist()
    if others := [item for item in items if type(item) is not int and not isinstance(item, str)]:
        raise Mil2OnnxError(f"{name} must be strings, not {reprlib.repr(others[0])}: put it in quotes")
    return np.array(list(map(str, items)), object).reshape(array.shape)


def _first_other_than_a_number(value: Any) -> str:
    array = np.asarray(value, object)
    for index, item in enumerate(array.flat):
        if not isinstance(item, int | float) or (isinstance(item, int) and item.bit_length() > 63):
            place = f" at {shape_text(np.unravel_index(index, array.shape))}" if array.ndim else ""
            return ("null" if item is None else reprlib.repr(item)) + place
    return "Python objects"


def require_shape(port: Port, array: Array, what: str = "input") -> Array:
    """The array, if the port takes its shape. A scalar passes for one element, and `[1]` for a scalar."""
    if array.ndim == 0 or (array.shape == (1,) and not port.shape):
        array = array.reshape([1] * len(port.shape))
    if port.step and array.ndim != len(port.step):
        array = _with_steps_joined(port, array, what)
    if objection := port.objection(array.shape):
        raise Mil2OnnxError(
            f"{what} '{printable(port.name)}' has the shape {shape_text(array.shape)}, but {objection}"
        )
    return array


def _with_steps_joined(port: Port, array: Array, what: str) -> Array:
    """A sequence as Core ML takes it, with axes for its steps and a batch of 1, as the file takes it."""
    if array.shape[1:] not in ((1, *port.step), (1, *port.step, 1, 1)):
        raise Mil2OnnxError(
            f"{what} '{printable(port.name)}' has the shape {shape_text(array.shape)}, but the model takes "
            f"a sequence as {shape_text(('steps', 1, *port.step))}: for a batch, convert with `shapes`"
        )
    return array.reshape(-1, *port.step[1:])


def _require_sizes(interface: Interface, feeds: Mapping[str, Array]) -> None:
    sizes = {symbol: (size, "the model's weights need") for symbol, size in interface.required_sizes.items()}
    for port in interface.inputs:
        for axis, (symbol, size) in enumerate(
            zip(port.shape, feeds[port.name].shape if port.name in feeds else ())
        ):
            if isinstance(symbol, str):
                wanted, reason = sizes.setdefault(
                    symbol, (size, f"to match '{printable(port.name)}' it must be")
                )
                if size != wanted:
                    raise Mil2OnnxError(
                        f"input '{printable(port.name)}' has the shape {shape_text(feeds[port.name].shape)}, "
                        f"but on axis {axis} {reason} {wanted}"
                    )


def _combinations(interface: Interface) -> list[dict[str, tuple[int, ...]]]:
    return combinations({port.name: port.flexible for port in interface.inputs})


def _fitting_combinations(
    interface: Interface, feeds: Mapping[str, Array]
) -> list[dict[str, tuple[int, ...]]]:
    """The enumerated shapes that agree with the given inputs, pinned shapes and sizes that weights fix."""

    def fits(port: Port, shape: tuple[int, ...]) -> bool:
        if port.name in feeds:
            return shape == feeds[port.name].shape
        wanted = (
            interface.required_sizes.get(size) if isinstance(size, str) else size for size in port.shape
        )
        return all(size in (None, n) for size, n in zip(wanted, shape))

    ports = {port.name: port for port in interface.inputs}
    return [row for row in _combinations(interface) if all(fits(ports[name], row[name]) for name in row)]


def _require_combination(interface: Interface, feeds: Mapping[str, Array]) -> None:
    if not any(port.flexible.enumerated for port in interface.inputs):
        return
    rows = _combinations(interface)
    given = [name for name in feeds if rows and name in rows[0]]
    allowed = [[row[name] for name in given] for row in rows]
    shapes = [feeds[name].shape for name in given]
    if given and shapes not in allowed:
        choices = dict.fromkeys(" with ".join(map(shape_text, each)) for each in allowed)
        raise Mil2OnnxError(
            f"inputs {listing(given)} have the shapes {' and '.join(map(shape_text, shapes))}, "
            f"but the model takes only {listing(choices)}"
        )
