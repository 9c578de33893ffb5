"""Made-up inputs, the same for the same seed and name."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError, RunError, system_errors
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.types import Array
from mil2onnx.runtime.feeds import default_shapes, fit_all, fit_given, require_fillable


@contextmanager
def advising(some_are_made_up: bool) -> Iterator[None]:
    """Adds advice to the error of a run that fails on made-up inputs."""
    try:
        yield
    except RunError as error:
        if not some_are_made_up:
            raise
        advice = "made-up inputs do not suit every model: give real `inputs`, or other sizes as `shapes`"
        raise Mil2OnnxError(f"{error}\n{advice}") from error


def fill(interface: Interface, feeds: Mapping[str, Array], seed: int) -> dict[str, Array]:
    """`feeds`, with the inputs that they lack. Optional inputs keep their defaults."""
    if seed < 0:
        raise Mil2OnnxError("the seed cannot be negative")
    lacking = [port for port in interface.inputs if port.name not in feeds and port.default is None]
    shapes = default_shapes(interface, lacking, feeds)
    filled = dict(feeds) | {port.name: _draw(port, shape, seed) for port, shape in zip(lacking, shapes)}
    return filled | _whole_length(interface, filled, lacking)


def _whole_length(interface: Interface, filled: Mapping[str, Array], lacking: list[Port]) -> dict[str, Array]:
    """A model that takes only a signal and its length gets the whole signal, as one sample has no spread."""
    signals = [port for port in interface.inputs if port.dtype.startswith("float") and port.name in filled]
    lengths = [port for port in lacking if port.dtype in ("int32", "int64") and port.name.endswith("length")]
    if len(interface.inputs) != 2 or interface.states or not (signals and lengths):
        return {}
    (signal,), (length,) = signals, lengths
    sizes = filled[signal.name].shape
    flexible = [size for size, declared in zip(sizes, signal.shape) if isinstance(declared, str)]
    if length.table_rows or filled[length.name].size != 1 or not sizes:
        return {}
    return {length.name: np.full_like(filled[length.name], max(flexible or sizes))}


def completed(interface: Interface, given: Mapping[str, Any] | None, seed: int) -> dict[str, Array]:
    """Every input of the model: as it is given, or else its default, or else made up."""
    with system_errors():
        return fit_all(interface, fill(interface, fit_given(interface, given or {}), seed))


def _draw(port: Port, shape: tuple[int, ...], seed: int) -> Array:
    dtype = np.dtype(port.dtype)
    require_fillable(port, shape)
    rng = np.random.default_rng([seed, zlib.crc32(port.name.encode())])
    if port.categories:
        values = rng.choice(np.array(port.categories), shape)
    elif dtype.kind == "O":
        values = np.full(shape, "")
    elif port.color:
        values = rng.integers(0, 256, shape, np.uint8)
    elif dtype.kind == "f":
        # Rounding to fp16 could reach 1.
        values = np.minimum(
            rng.random(shape, np.float32).astype(dtype), np.nextafter(dtype.type(1), dtype.type(0))
        )
    else:
        values = rng.integers(min(1, port.safe_integer), port.safe_integer + 1, shape, np.uint8)
    return np.asarray(values, dtype)
