"""Keeps a model running on the best provider that works, and carries its state from one to the next."""

import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, Mil2OnnxWarning, printable
from mil2onnx.evaluation import placement
from mil2onnx.evaluation.first_run import DisagreementError, FirstRunCheck
from mil2onnx.interface import SYNTHETIC_WARNING, Interface, Port
from mil2onnx.mil.types import Array
from mil2onnx.runtime import providers
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers import Provider, ProviderError, RunSettings, builds
from mil2onnx.runtime.runnable import Runnable
from mil2onnx.runtime.state_buffers import StateBuffers
from mil2onnx.session.decoder import Decoder

_SHAPES_KEPT_LOADED = 4


def _warn(message: str) -> None:
    warnings.warn(message, Mil2OnnxWarning, stacklevel=4)


def _shared_states(interfaces: Iterable[Interface]) -> list[Port]:
    ports: dict[str, Port] = {}
    for port in (port for interface in interfaces for port in interface.states):
        first = ports.setdefault(port.name, port)
        if (first.dtype, first.shape) != (port.dtype, port.shape):
            raise Mil2OnnxError(f"the functions cannot share '{printable(port.name)}', as its type differs")
    return list(ports.values())


class Supervisor:
    interfaces: dict[str, Interface]  # By function, the default first.
    state: StateBuffers
    # By function, or by the inputs' shapes where the provider waits for those.
    _engines: dict[object, Engine | Decoder]
    _due_checks: dict[str, FirstRunCheck]

    def __init__(self, model: Runnable, settings: RunSettings, *, all_functions: bool, checks: bool) -> None:
        # Set first, so that they are dropped before the model deletes the files that they have mapped.
        self._engines = {}
        self._model, self._settings = model, settings
        self._all_functions, self._checks = all_functions, checks
        self._candidates = providers.candidates(settings)
        self._warned: set[str] = set()
        self._turn = threading.RLock()  # For the state, and for any change of engine or provider.
        if settings.ep == "auto" and (clash := builds.clash(builds.GPU)):
            _warn(clash)
        self._start()
        self._has_state = any(interface.states for interface in self.interfaces.values())

    @property
    def provider(self) -> Provider:
        return self._candidates[0]

    @property
    def _is_free_to_choose(self) -> bool:
        return self._settings.ep == "auto" and len(self._candidates) > 1

    @property
    def engines(self) -> list[Engine]:
        """Those that are loaded, the latest last."""
        groups = (each.engines if isinstance(each, Decoder) else [each] for each in self._engines.values())
        return [engine for group in groups for engine in group]

    def run(self, function: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Threads take turns if the model has state, and otherwise run at the same time."""
        if self.interfaces[function].synthetic_weights:
            _warn(SYNTHETIC_WARNING)
        if self._has_state:
            with self._turn:
                return self._run_with_fallback(function, arrays)
        return self._run_with_fallback(function, arrays)

    @contextmanager
    def as_one_call(self) -> Iterator[None]:
        """The calls in this block take one turn, and change the state only if all of them succeed."""
        if not self._has_state:
            yield
            return
        with self._turn:
            before = self.state.arrays()
            try:
                yield
            except BaseException:
                self.state.restore(before)
                raise

    def get_state(self) -> dict[str, Array]:
        with self._turn:
            return self.state.arrays()

    def set_state(self, arrays: Mapping[str, Any]) -> None:
        with self._turn:
            self.state.restore(arrays)

    def reset_state(self) -> None:
        with self._turn:
            self.state.reset()

    def _run_with_fallback(self, function: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
        while True:
            with self._turn:
                provider = self.provider
            try:
                return self._run(function, arrays)
            except ProviderError as error:
                with self._turn:
                    if self.provider is provider:  # Otherwise another thread has moved on already.
                        self._fall_back(error)

    def _run(self, function: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
        with self._turn:
            loaded = self._loaded_for(function, arrays)
            engine = loaded.engine_for(arrays) if isinstance(loaded, Decoder) else loaded
            if function in self._due_checks:
                outputs = self._due_checks[function].run(engine, arrays, self.state)
                del self._due_checks[function]
                self._release_source()
                return outputs
        return engine.run(arrays, self.state)

    def _start(self, carried_state: Mapping[str, Array] | None = None) -> None:
        """Set up the first remaining provider that works."""
        while True:
            provider = self.provider
            self._engines = {}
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
        state = StateBuffers(_shared_states(self.interfaces.values()))
        if carried_state:
            state.restore(carried_state)
        self.state = state

    def _load_one_function(self, provider: Provider) -> None:
        interface = self._model.interface(provider)
        self.interfaces = {interface.function: interface}
        self._plan_checks(provider)
        self._warn_once(self._model.notices + self._model.advice(provider))
        if not self._model.waits_for_inputs(provider):
            self._load_for_all_shapes(interface.function)
        elif placement.outgrows_pinning(interface):
            self._stop_pinning(interface.function, placement.NEW_SHAPES)

    def _load_for_all_shapes(self, function: str) -> None:
        file = self._model.file_for(self.provider)
        self._release_source()
        self._engines = {function: self._load(file, self._settings)}
        self._release_loaded_files()

    def _stop_pinning(self, function: str, reason: str) -> None:
        """`auto` moves on. A provider that was asked for gets one flexible file."""
        problem = (
            f"the {self.provider.name} provider compiles a model again for every input shape, and {reason}"
        )
        if self._is_free_to_choose:
            raise ProviderError(problem)
        _warn(f"{problem}; using one flexible file, which leaves more nodes to the CPU")
        self._load_for_all_shapes(function)

    def _load(self, file: OnnxFile, settings: RunSettings) -> Engine | Decoder:
        self._warn_once(self.provider.check_release(file))
        if file.interface.cache_layers and self.provider.is_fallback:
            return Decoder(file, self.provider, settings)
        file = placement.as_loaded(file, self.provider)
        if self._is_free_to_choose and self.provider.most_partitions is not None:
            expected = placement.forecast_for(file.read(), self.provider)
            if problem := placement.too_divided(expected, self.provider):
                raise ProviderError(f"{problem} (see 'mil2onnx inspect --ep {self.provider.name}')")
        engine = Engine(file, self.provider, settings)
        if not (engine.knows_placement or engine.provider.is_fallback):
            self._warn_once(
                [f"this ONNX Runtime cannot say which nodes run on {self.provider.name}; 1.24 can"]
            )
        return engine

    def _load_all_functions(self, provider: Provider) -> None:
        by_function = self._model.files_of_functions(provider)
        self.interfaces = {name: file.interface for name, file in by_function.items()}
        self._plan_checks(provider)
        self._warn_once(self._model.advice(provider))
        self._release_source()
        settings = replace(self._settings, shares_weights=len(by_function) > 1)
        self._engines |= {name: self._load(file, settings) for name, file in by_function.items()}
        self._release_loaded_files()

    def _release_loaded_files(self) -> None:
        """A decoder loads its file again for a new form, and other providers to compare with the CPU."""
        has_decoder = any(isinstance(each, Decoder) for each in self._engines.values())
        if self.provider.is_fallback and not has_decoder:
            self._model.release_cached()

    def _plan_checks(self, provider: Provider) -> None:
        functions = self.interfaces if self._checks and not provider.is_fallback else ()
        checks = {name: FirstRunCheck(self._model, name, provider, self._settings) for name in functions}
        self._due_checks = {name: check for name, check in checks.items() if check.is_due}

    def _release_source(self) -> None:
        self._warn_once(self._model.notices)
        if not self._due_checks:  # No other conversion is expected. A fallback would read it again.
            self._model.release_source()

    def _fall_back(self, error: ProviderError) -> None:
        """Go on with the next provider, which may hold the state in another type."""
        try:
            state = self.state.arrays()
        except RuntimeError as lost:
            raise ProviderError(f"{error}; the model's state was lost with its device") from lost
        before = list(self._candidates), self._engines, self._due_checks, self.interfaces
        try:
            self._give_up(error)
            self._start(state)
        except BaseException:  # After Ctrl-C, the next call must not find half of each provider.
            self._candidates, self._engines, self._due_checks, self.interfaces = before
            raise

    def _give_up(self, error: ProviderError) -> None:
        provider = self.provider
        can_widen = isinstance(error, DisagreementError) and self._model.can_widen(provider)
        if can_widen and self._settings.ep == "auto":
            self._candidates[0] = provider.at_fp32()
            _warn(f"{error}; trying it at fp32")
        elif len(self._candidates) > 1:
            self._candidates.pop(0)
            _warn(f"{error}; falling back to {self.provider.name}")
        else:
            cure = "--precision fp32 may agree, and " if can_widen else ""
            raise ProviderError(f"{error} ({cure}--allow-fallback would run on the CPU instead)") from error

    def _loaded_for(self, function: str, arrays: Mapping[str, Array]) -> Engine | Decoder:
        if function in self._engines:
            return self._engines[function]
        shapes, provider = tuple((name, arrays[name].shape) for name in sorted(arrays)), self.provider
        self._shapes_met.add(shapes)
        if len(self._shapes_met) > limits.PINNED_SHAPES and self.interfaces[function].has_ranges:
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
