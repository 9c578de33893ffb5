"""What a provider is made of, and the settings that it runs with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime as ort

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface
from mil2onnx.options import COMPUTE_UNITS, DEFAULT_TARGET, PROVIDERS, require_choice
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.state_buffers import HOST, Device


class ProviderError(Mil2OnnxError):
    """The provider is absent or has failed, where another might work."""


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    ep: str = "auto"
    ep_options: Mapping[str, str] = field(default_factory=dict)
    threads: int | None = None
    device: int | None = None
    compute_units: str | None = None
    allow_fallback: bool = False
    profile_prefix: Path | None = None
    optimizes: bool = True
    shares_weights: bool = False  # Other files that are loaded map the same weights.

    def __post_init__(self) -> None:
        require_choice("provider", self.ep, ("auto", *PROVIDERS))
        require_choice("compute units", self.compute_units or "ALL", COMPUTE_UNITS)
        if (self.threads or 0) < 0 or (self.device or 0) < 0:
            raise Mil2OnnxError("threads and device cannot be negative")


class Provider:
    """One of ONNX Runtime's execution providers. A subclass overrides what differs for its own."""

    name: str
    ort_name: str
    target: str = DEFAULT_TARGET  # What a source is converted for, unless the user names a target.
    own_settings: tuple[str, ...] = ()  # The fields of `RunSettings` that only some providers take.
    fault_words: tuple[str, ...] = ()  # A run's error that has one of these is the provider's own.
    needs_fixed_shapes = False  # If so, a flexible source is converted for each set of input shapes.
    compiles_partitions = False  # Whether it is handed groups of nodes, and not single ones.

    @property
    def is_fallback(self) -> bool:
        return self.name == PROVIDERS[-1]

    def is_present(self) -> bool:
        return self.ort_name in ort.get_available_providers()

    def require_present(self) -> None:
        if not self.is_present():
            raise ProviderError(f"the {self.name} provider ({self.ort_name}) is not available: {self.cure()}")

    def cure(self) -> str:
        """What to do when it is absent or fails."""
        return "pip install --force-reinstall onnxruntime"

    def prepare(self, file: OnnxFile, settings: RunSettings) -> dict[str, str]:
        """Does what must come before loading, and returns the provider's options."""
        return {}

    def updates_caches_in_place(self) -> bool:
        """Whether it runs the form that `passes/cached_attention.py` makes."""
        return False

    def device(self, settings: RunSettings) -> Device:
        """Where state is kept between calls."""
        return HOST

    def advice(self, interface: Interface) -> list[str]:
        """Warnings about a file that was converted beforehand."""
        if interface.target in (None, DEFAULT_TARGET, self.target):
            return []
        return [self.wrong_target(interface)]

    def wrong_target(self, interface: Interface) -> str:
        made_for = f"this file was made for the {interface.target} target"
        return f"{made_for}; --target {self.target} suits {self.name} better"
