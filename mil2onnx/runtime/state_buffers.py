"""A model's state between calls, held where the provider computes."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort

from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.interface import Port
from mil2onnx.mil.types import Array
from mil2onnx.runtime.feeds import fit_type, require_shape

Device = tuple[str, int]  # As ONNX Runtime names a kind of memory, and which one of that kind.
HOST: Device = "cpu", 0


class StateBuffers:
    """Holds a model's state, on the host or on a device.

    On the host each state is one array, which `InPlace` updates. On a device it is two buffers: a call reads
    one and fills the other.

    A call says how to undo each change before it makes it, and commits once it has succeeded. What a failed
    or stopped call leaves is undone when the state is next used, so no interrupt can cut that short.
    """

    def __init__(self, ports: Sequence[Port]) -> None:
        self._ports = {port.name: port for port in ports}
        self._on_host: dict[str, Array] = {}  # While it is on neither, the state is zeros.
        self._buffers: dict[str, tuple[Any, Any]] = {}
        self._device: Device | None = None
        self._undoings: list[Callable[[], None]] = []
        # A call holds this as it runs, which it may do for a while after it was stopped.
        self.lock = threading.RLock()

    def on_host(self) -> dict[str, Array]:
        """The state's own arrays on the host, for a call to update."""
        self._roll_back()
        if not self._on_host:
            self._on_host, self._buffers, self._device = self.arrays(), {}, None
        return self._on_host

    def buffers(self, device: Device) -> dict[str, tuple[Any, Any]]:
        self._roll_back()
        if device != self._device:
            self._buffers = {
                name: (
                    ort.OrtValue.ortvalue_from_numpy(array, *device),
                    ort.OrtValue.ortvalue_from_numpy(np.empty_like(array), *device),
                )
                for name, array in self.arrays().items()
            }
            self._on_host, self._device = {}, device
        return self._buffers

    def will_write(self, array: Array, places: Any) -> None:
        """Saves `array[places]` of a state on the host, so that a call's write there can be undone."""
        self._undoings.append(partial(array.__setitem__, places, array[places].copy()))

    def replace(self, arrays: Mapping[str, Array]) -> None:
        """Takes the states that a call on the host has made anew."""
        self._undoings.append(partial(self._on_host.update, dict(self._on_host)))
        self._on_host.update(arrays)

    def advance(self, names: Sequence[str]) -> None:
        """Swaps the two buffers of these states, after a call on a device has written them."""
        self._undoings.append(partial(self._buffers.update, dict(self._buffers)))
        for name in names:
            current, following = self._buffers[name]
            self._buffers[name] = following, current

    def commit(self) -> None:
        self._undoings = []

    def _roll_back(self) -> None:
        with self.lock:
            while self._undoings:
                self._undoings[-1]()
                self._undoings.pop()

    def arrays(self) -> dict[str, Array]:
        """Copies of the states, which later calls leave alone."""
        self._roll_back()
        held = {name: current.numpy() for name, (current, _) in self._buffers.items()} | self._on_host
        return {
            name: np.array(held[name]) if name in held else np.zeros(list(map(int, port.shape)), port.dtype)
            for name, port in self._ports.items()
        }

    def reset(self) -> None:
        self._roll_back()
        self._on_host, self._buffers, self._device = {}, {}, None

    def restore(self, arrays: Mapping[str, Any]) -> None:
        if arrays.keys() != self._ports.keys():
            raise Mil2OnnxError(
                f"the saved state has {listing(arrays)}, but the model's is {listing(self._ports)}"
            )
        fitted = {
            name: require_shape(port, fit_type(port, arrays[name], "state"), "state").copy()
            for name, port in self._ports.items()
        }
        self.reset()
        self._on_host = fitted
