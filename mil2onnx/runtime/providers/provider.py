"""What a provider is made of."""

import contextlib
import copy
import functools
import importlib
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import onnxruntime as ort

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface
from mil2onnx.onnx_format.messages import GraphProto
from mil2onnx.options import DEFAULT_TARGET, ProviderOptions
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.state_buffers import HOST, Device


class ProviderError(Mil2OnnxError):
    """The provider is absent or has failed, where another might work."""


@dataclass(frozen=True)
class OldFault:
    """What a provider got wrong in earlier releases of ONNX Runtime."""

    fixed_in: tuple[int, int]
    what: str
    affects: Callable[[GraphProto], bool]
    is_silent: bool = True  # It gives wrong numbers, and not an error.


def is_older_than(*release: int) -> bool:
    """Whether the installed ONNX Runtime is older than this release."""
    return tuple(map(int, re.findall(r"\d+", ort.__version__))) < release


@functools.cache
def _register(plugin: str) -> None:
    # A plugin that does not suit this runtime is as good as absent.
    with contextlib.suppress(Exception):
        ort.register_execution_provider_library(plugin, importlib.import_module(plugin).get_library_path())


class Provider:
    """One of ONNX Runtime's execution providers. A subclass overrides what differs for its own."""

    name: str
    ort_name: str
    plugin: str | None = None  # The Python module that brings it, if ONNX Runtime does not.
    target: str = DEFAULT_TARGET  # What a source is converted for, unless the user names a target.
    precision: str | None = None  # The precision likewise. None is the target's own.
    own_settings: tuple[str, ...] = ()  # The fields of `ProviderOptions` that only some providers take.
    setup_words: tuple[str, ...] = ()  # An error with one of these is about the machine, and not the model.
    needs_fixed_shapes = False  # If so, a flexible source is converted for each set of input shapes.
    compiles_partitions = False  # Whether it is handed groups of nodes, and not single ones.
    most_partitions: int | None = None  # `auto` passes over it for a model that is forecast to have more.
    cache_option: str | None = None  # Its option for a folder in which to keep what it compiles.
    has_forecast = False  # Whether its target knows which nodes it takes.
    may_lower_precision = False  # Whether it may compute an fp32 graph in fp16.
    old_faults: tuple[OldFault, ...] = ()

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    def at_fp32(self) -> Self:
        widened = copy.copy(self)
        widened.precision = "fp32"
        return widened

    def register(self) -> None:
        if self.plugin:
            _register(self.plugin)

    def devices(self) -> list[Any]:
        """The devices that ONNX Runtime lists for it. Most built-in providers list none."""
        self.register()
        return [device for device in ort.get_ep_devices() if device.ep_name == self.ort_name]

    def plugin_devices(self) -> list[Any]:
        """Its devices if it is a plugin, as one is asked for by its device and not by its name."""
        return [device for device in self.devices() if "library_path" in device.ep_metadata]

    def is_present(self) -> bool:
        return bool(self.plugin_devices()) or self.ort_name in ort.get_available_providers()

    def is_automatic(self) -> bool:
        """Whether `auto` may take it."""
        return self.is_present()

    def fingerprint(self, settings: ProviderOptions) -> object:
        """What its results may depend on, apart from the model."""
        hardware = [(each.device.vendor_id, each.device.device_id) for each in ort.get_ep_devices()]
        versions = [
            ort.__version__,
            platform.platform(),
            *(d.ep_metadata.get("version") for d in self.devices()),
        ]
        chosen = [getattr(settings, name) for name in self.own_settings]
        return self.ort_name, sorted(set(hardware)), versions, chosen, sorted(settings.ep_options.items())

    def require_present(self) -> None:
        if not self.is_present():
            raise ProviderError(f"the {self.name} provider ({self.ort_name}) is not available: {self.cure()}")

    def cure(self) -> str:
        """What to do when it is absent or fails."""
        return "pip install --force-reinstall onnxruntime"

    def adapted(self, file: OnnxFile) -> OnnxFile:
        """The file as the provider should load it on this machine."""
        return file

    def prepare(self, file: OnnxFile, settings: ProviderOptions) -> dict[str, str]:
        """Does what must come before loading, and returns the provider's options."""
        return {}

    def updates_caches_in_place(self) -> bool:
        """Whether it runs the form that `passes/cached_attention.py` makes."""
        return False

    def device(self, settings: ProviderOptions) -> Device:
        """Where state is kept between calls."""
        return HOST

    def advice(self, interface: Interface) -> list[str]:
        """Warnings about a file that was converted beforehand."""
        if interface.target in (None, DEFAULT_TARGET, self.target):
            return []
        return [self.wrong_target(interface)]

    def check_release(self, file: OnnxFile) -> list[str]:
        """Says where this release of ONNX Runtime may fail on the file, and raises if it would be wrong."""
        messages = {
            fault: f"ONNX Runtime {ort.__version__} {fault.what} on {self.name}, and this model has that: "
            f"upgrade to {fault.fixed_in[0]}.{fault.fixed_in[1]} or later"
            for fault in self.old_faults
            if is_older_than(*fault.fixed_in) and fault.affects(file.read().graph)
        }
        if silent := [message for fault, message in messages.items() if fault.is_silent]:
            raise ProviderError("; ".join(silent))
        return list(messages.values())

    def wrong_target(self, interface: Interface) -> str:
        made_for = f"this file was made for the {interface.target} target"
        return f'{made_for}; `target="{self.target}"` suits {self.name} better'
