"""`Session`: a model that is ready to run, from an ONNX file or straight from Core ML."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from mil2onnx import limits
from mil2onnx.conversion import open_runnable
from mil2onnx.errors import Mil2OnnxError, Mil2OnnxWarning, listing, printable, system_errors
from mil2onnx.evaluation.first_run import DisagreementError, FirstRunCheck
from mil2onnx.interface import SYNTHETIC_WARNING, Interface, Port
from mil2onnx.mil.types import Array
from mil2onnx.options import OptionKeywords, PathLike, Progress
from mil2onnx.output.staging import require_outside
from mil2onnx.runtime import feeds, files, predictions, providers, random_inputs, saving
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.in_place import overflow
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers import Provider, ProviderError, RunSettings
from mil2onnx.runtime.state_buffers import StateBuffers

_SHAPES_KEPT_LOADED = 4


def _warn(message: str) -> None:
    warnings.warn(message, Mil2OnnxWarning, stacklevel=3)


def _shared_states(interfaces: Iterable[Interface]) -> list[Port]:
    ports: dict[str, Port] = {}
    for port in (port for interface in interfaces for port in interface.states):
        first = ports.setdefault(port.name, port)
        if (first.dtype, first.shape) != (port.dtype, port.shape):
            raise Mil2OnnxError(f"the functions cannot share '{printable(port.name)}', as its type differs")
    return list(ports.values())


class Session:
    """Runs a model and keeps its state. A Core ML source takes `convert`'s options, and is converted once.

    `ep` is "auto" or the name of a provider. A provider that is named either runs the model or raises,
    unless `allow_fallback` lets the CPU take over. One session serves one thread at a time if it has state.
    A model's first run on a provider is compared with the CPU, unless `no_check` is set.
    With `all_functions`, it runs any function of the model, and they share their state and their weights.
    """

    interface: Interface  # Of the default function.
    interfaces: dict[str, Interface]  # By function.
    provider: str

    def __init__(
        self,
        model: PathLike,
        ep: str = "auto",
        *,
        ep_options: Mapping[str, str] | None = None,
        threads: int | None = None,
        device: int | None = None,
        compute_units: str | None = None,
        allow_fallback: bool = False,
        all_functions: bool = False,
        no_check: bool = False,
        progress: Progress | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        self._settings = RunSettings(
            ep=ep,
            ep_options=ep_options or {},
            threads=threads,
            device=device,
            compute_units=compute_units,
            allow_fallback=allow_fallback,
        )
        self._candidates = providers.candidates(self._settings)
        self._model = open_runnable(model, options, progress=progress, uses_cache=True)
        self._all_functions = all_functions
        self._skips_checks = no_check or os.environ.get("MIL2ONNX_NO_CHECK", "") not in ("", "0")
        self._warned: set[str] = set()
        self._start()

    def run(self, inputs: Mapping[str, Any], function: str | None = None) -> dict[str, Array]:
        """Outputs by name. An input is array-like, a Pillow image, or the path of a file of either."""
        interface = self._interface_of(function)
        with system_errors():
            try:
                arrays = feeds.fit_all(interface, inputs)
            except Mil2OnnxError as error:  # A mask that is too long is best explained by the cache's size.
                if past_the_end := overflow(interface, inputs):
                    raise Mil2OnnxError(f"{error}\n{past_the_end}") from error
                raise
            if interface.synthetic_weights:
                _warn(SYNTHETIC_WARNING)
            while True:
                try:
                    return self._run(interface.function, arrays)
                except ProviderError as error:
                    self._fall_back(error)

    def random_inputs(
        self, seed: int = 0, given: Mapping[str, Any] | None = None, function: str | None = None
    ) -> dict[str, Array]:
        """`given`, with made-up values for the other inputs."""
        interface = self._interface_of(function)
        with system_errors():
            return random_inputs.fill(interface, feeds.fit_given(interface, given or {}), seed)

    @property
    def placement(self) -> dict[str, int]:
        """How many nodes each provider runs. Empty before the first run where that waits for the shapes."""
        return next(reversed(self._engines.values())).placement if self._engines else {}

    def get_state(self) -> dict[str, Array]:
        return self._state.arrays()

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._state.restore(state)

    def reset_state(self) -> None:
        self._state.reset()

    def save_state(self, path: PathLike) -> None:
        saving.save_npz(self._outside_model(path), self.get_state())

    def load_state(self, path: PathLike) -> None:
        self.set_state(files.read_arrays(Path(path)))

    def save_outputs(self, outputs: Mapping[str, Array], path: PathLike) -> list[Path]:
        """As .npz, .npy, .json or .png, by the name. Several images go to a file each."""
        return saving.save_outputs(self._outside_model(path), self.interface.outputs, outputs)

    def top_labels(self, outputs: Mapping[str, Array], count: int = 5) -> list[predictions.Label] | None:
        """None unless the model is a classifier."""
        return predictions.top_labels(self.interface, outputs, count)

    def detections(self, outputs: Mapping[str, Array]) -> list[predictions.Detection] | None:
        """None unless the model ends in a suppression stage."""
        return predictions.detections(self.interface, outputs)

    def _outside_model(self, path: PathLike) -> Path:
        require_outside(self._model.paths, Path(path))
        return Path(path)

    def _interface_of(self, function: str | None) -> Interface:
        if function is None:
            return self.interface
        if function not in self.interfaces:
            cure = "" if self._all_functions else "; all_functions=True loads every function of a source"
            raise Mil2OnnxError(
                f"the session has {listing(self.interfaces)}, and no function {function!r}{cure}"
            )
        return self.interfaces[function]

    def _run(self, function: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
        engine = self._engine_for(function, arrays)
        if function not in self._due_checks:
            return engine.run(arrays, self._state)
        outputs = self._due_checks[function].run(engine, arrays, self._state)
        del self._due_checks[function]
        self._release_source()
        return outputs

    def _start(self) -> None:
        """Set up the first remaining provider that works, with a fresh state."""
        while True:
            provider = self._candidates[0]
            self.provider = provider.name
            # By function, or by the inputs' shapes where the provider waits for those.
            self._engines: dict[object, Engine] = {}
            self._shapes_met: set[object] = set()
            try:
                provider.require_present()
                if self._all_functions:
                    self._load_all_functions(provider)
                else:
                    self._load_one_function(provider)
                break
            except ProviderError as error:
                self._give_up(error)
        self.interface = next(iter(self.interfaces.values()))
        self._state = StateBuffers(_shared_states(self.interfaces.values()))

    def _load_one_function(self, provider: Provider) -> None:
        interface = self._model.interface(provider)
        self.interfaces = {interface.function: interface}
        self._plan_checks(provider)
        self._warn_once(self._model.notices + self._model.advice(provider))
        if not self._model.waits_for_inputs(provider):
            self._load_for_all_shapes(interface.function)
        elif interface.states and interface.has_ranges:
            self._stop_pinning(interface.function, "a model with state meets a new one at every step")

    def _load_for_all_shapes(self, function: str) -> None:
        file = self._model.file_for(self._candidates[0])
        self._release_source()
        self._engines = {function: self._load(file, self._settings)}

    def _stop_pinning(self, function: str, reason: str) -> None:
        """`auto` moves on. A provider that was asked for gets one flexible file."""
        problem = f"the {self.provider} provider compiles a model again for every input shape, and {reason}"
        if self._settings.ep == "auto" and len(self._candidates) > 1:
            raise ProviderError(problem)
        _warn(f"{problem}; using one flexible file, which leaves more nodes to the CPU")
        self._load_for_all_shapes(function)

    def _load(self, file: OnnxFile, settings: RunSettings) -> Engine:
        self._warn_once(self._candidates[0].fault_warnings(file))
        engine = Engine(file, self._candidates[0], settings)
        if not (engine.knows_placement or engine.provider.is_fallback):
            self._warn_once([f"this ONNX Runtime cannot say which nodes run on {self.provider}; 1.24 can"])
        return engine

    def _load_all_functions(self, provider: Provider) -> None:
        by_function = self._model.files_of_functions(provider)
        self.interfaces = {name: file.interface for name, file in by_function.items()}
        self._plan_checks(provider)
        self._release_source()
        settings = replace(self._settings, shares_weights=len(by_function) > 1)
        self._engines |= {name: self._load(file, settings) for name, file in by_function.items()}

    def _plan_checks(self, provider: Provider) -> None:
        functions = () if self._skips_checks or provider.is_fallback else self.interfaces
        checks = {name: FirstRunCheck(self._model, name, provider, self._settings) for name in functions}
        self._due_checks = {name: check for name, check in checks.items() if check.is_due}

    def _release_source(self) -> None:
        self._warn_once(self._model.notices)
        if len(self._candidates) == 1 and not self._due_checks:  # No other conversion is expected.
            self._model.release_source()

    def _fall_back(self, error: ProviderError) -> None:
        """Go on with the next provider, which may hold the state in another type."""
        self._give_up(error)
        try:
            state = self.get_state()
        except RuntimeError as lost:
            raise ProviderError(f"{error}; the model's state was lost with its device") from lost
        self._start()
        self.set_state(state)

    def _give_up(self, error: ProviderError) -> None:
        provider = self._candidates[0]
        can_widen = isinstance(error, DisagreementError) and self._model.can_widen(provider)
        if can_widen and self._settings.ep == "auto":
            self._candidates[0] = provider.at_fp32()
            _warn(f"{error}; trying it at fp32")
        elif len(self._candidates) > 1:
            self._candidates.pop(0)
            _warn(f"{error}; falling back to {self._candidates[0].name}")
        else:
            cure = "--precision fp32 may agree, and " if can_widen else ""
            raise ProviderError(f"{error} ({cure}--allow-fallback would run on the CPU instead)") from error

    def _engine_for(self, function: str, arrays: Mapping[str, Array]) -> Engine:
        if function in self._engines:
            return self._engines[function]
        shapes, provider = tuple((name, arrays[name].shape) for name in sorted(arrays)), self._candidates[0]
        self._shapes_met.add(shapes)
        if len(self._shapes_met) > limits.PINNED_SHAPES and self.interface.has_ranges:
            self._stop_pinning(function, f"this one has met more than {limits.PINNED_SHAPES}")
            return self._engines[function]
        if shapes in self._engines:
            engine = self._engines.pop(shapes)
        else:
            engine = self._load(self._model.file_for(provider, arrays), self._settings)
        self._engines[shapes] = engine
        if len(self._engines) > _SHAPES_KEPT_LOADED:
            del self._engines[next(iter(self._engines))]  # The one that was used least recently.
        return engine

    def _warn_once(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                _warn(message)
