"""Keeps a model running on the best provider that works, and carries its state from one to the next."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable, warn
from mil2onnx.evaluation.first_run import DisagreementError, FirstRunCheck
from mil2onnx.evaluation.loading_plans import as_loaded
from mil2onnx.interface import SYNTHETIC_WARNING, Interface, Port
from mil2onnx.mil.types import Array
from mil2onnx.options import SessionOptions
from mil2onnx.runnable import Runnable
from mil2onnx.runnable.base import NEW_SHAPES
from mil2onnx.runtime import feeds, providers
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.in_place import overflow
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers import Provider, ProviderError, builds
from mil2onnx.runtime.state_buffers import StateBuffers

_SHAPES_KEPT_LOADED = 4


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
    _engines: dict[
        object, Engine
    ]  # By function, or by the inputs' shapes where the provider waits for those.
    _due_checks: dict[str, FirstRunCheck]

    def __init__(self, model: Runnable, ep: str, options: SessionOptions) -> None:
        # Set first, so that they are dropped before the model deletes the files that they have mapped.
        self._engines = {}
        self._model, self._options, self._is_auto = model, options, providers.is_auto(ep)
        self._checks = not options.no_check and os.environ.get("MIL2ONNX_NO_CHECK", "") in ("", "0")
        self._candidates = providers.candidates(ep, options)
        if options.allow_fallback and not self._candidates[-1].is_cpu:
            self._candidates.append(providers.find("cpu"))
        self._warned: set[str] = set()
        self._turn = threading.RLock()  # For the state, and for any change of engine or provider.
        if self._is_auto and (clash := builds.clash(builds.GPU)):
            warn(clash)
        self._start()
        self._has_state = any(interface.states for interface in self.interfaces.values())

    @property
    def provider(self) -> Provider:
        return self._candidates[0]

    @property
    def _is_free_to_choose(self) -> bool:
        return self._is_auto and len(self._candidates) > 1

    @property
    def placement(self) -> dict[str, int]:
        """The placement of the engine that was loaded last."""
        return list(self._engines.values())[-1].placement if self._engines else {}

    def run(self, function: str, given: Mapping[str, Any]) -> dict[str, Array]:
        """Checks the inputs and calls the model. Threads take turns only if it has state."""
        interface = self.interfaces[function]
        try:
            arrays = feeds.fit_all(interface, given)
        except Mil2OnnxError as error:  # A mask that is too long is best explained by the cache's size.
            if past_the_end := overflow(interface, given):
                raise Mil2OnnxError(f"{error}\n{past_the_end}") from error
            raise
        if interface.synthetic_weights:
            warn(SYNTHETIC_WARNING)
        if self._has_state:
            with self._turn:
                return self._run_with_fallback(function, arrays)
        return self._run_with_fallback(function, arrays)

    @contextmanager
    def as_one_call(self, has_several: bool = True, keeps_changes: bool = True) -> Iterator[None]:
        """Makes the calls in this block take one turn, and change the state only if all of them succeed."""
        if not (self._has_state and has_several):
            yield
            return
        with self._turn:
            before, is_kept = self.state.arrays(), False
            try:
                yield
                is_kept = keeps_changes
            finally:
                if not is_kept:
                    self.state.restore(before)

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
            engine = self._engine_for(function, arrays)
            if function in self._due_checks:
                outputs = self._due_checks[function].run(engine, arrays, self.state)
                del self._due_checks[function]
                self._release_source()
                return outputs
        return engine.run(arrays, self.state)

    def _start(self, carried_state: Mapping[str, Array] | None = None) -> None:
        """Sets up the first remaining provider that works."""
        while True:
            self._engines = {}
            self._shapes_met: set[object] = set()
            try:
                self.provider.require_present()
                self._set_up_provider()
                break
            except ProviderError as error:
                self._give_up(error)
        state = StateBuffers(_shared_states(self.interfaces.values()))
        if carried_state:
            state.restore(carried_state)
        self.state = state

    def _set_up_provider(self) -> None:
        model, provider = self._model, self.provider
        files = model.function_files(provider) if model.options.all_functions else []
        interfaces = [file.interface for file in files] or [model.interface(provider)]
        self.interfaces = {interface.function: interface for interface in interfaces}
        checked = self.interfaces if self._checks and not provider.is_cpu else ()
        checks = {name: FirstRunCheck(model, name, provider, self._options) for name in checked}
        self._due_checks = {name: check for name, check in checks.items() if check.is_due}
        self._warn_once(model.notices + model.advice(provider))
        if files or not model.waits_for_inputs(provider):
            self._load_for_all_shapes(files or [model.file_for(provider)])
        elif interfaces[0].outgrows_pinning:
            self._stop_pinning(NEW_SHAPES)

    def _load_for_all_shapes(self, files: list[OnnxFile]) -> None:
        self._release_source()
        self._engines = {file.interface.function: self._load(file, len(files) > 1) for file in files}
        if self.provider.is_cpu:  # Another provider may need its file again, to compare with the CPU.
            self._model.release_source(and_cached_files=True)

    def _stop_pinning(self, reason: str) -> None:
        """Loads one flexible file for a provider that was asked for, and makes `auto` move on."""
        problem = (
            f"the {self.provider.name} provider compiles a model again for every input shape, and {reason}"
        )
        if self._is_free_to_choose:
            raise ProviderError(problem)
        warn(f"{problem}; using one flexible file, which leaves more nodes to the CPU")
        self._load_for_all_shapes([self._model.file_for(self.provider)])

    def _load(self, file: OnnxFile, shares_weights: bool = False) -> Engine:
        provider = self.provider
        self._warn_once(provider.check_release(file))
        file = as_loaded(self._model, file, provider, must_be_whole=self._is_free_to_choose)
        engine = Engine(file, provider, replace(self._options, shares_weights=shares_weights))
        if not (engine.knows_placement or provider.is_cpu):
            self._warn_once([f"this ONNX Runtime cannot say which nodes run on {provider.name}; 1.24 can"])
        return engine

    def _release_source(self) -> None:
        self._warn_once(self._model.notices)
        if not self._due_checks:  # No other conversion is expected. A fallback would read it again.
            self._model.release_source()

    def _fall_back(self, error: ProviderError) -> None:
        """Goes on with the next provider, which may hold the state in another type."""
        try:
            state = self.state.arrays()
        except RuntimeError as lost:
            raise ProviderError(f"{error}; the model's state was lost with its device") from lost
        before = list(self._candidates), self._options, self._engines, self._due_checks, self.interfaces
        try:
            self._give_up(error)
            self._start(state)
        except BaseException:  # After Ctrl-C, the next call must not find half of each provider.
            self._candidates, self._options, self._engines, self._due_checks, self.interfaces = before
            raise

    def _give_up(self, error: ProviderError) -> None:
        can_widen = (
            isinstance(error, DisagreementError)
            and self._model.can_choose_precision(self.provider)
            and any(interface.precision != "fp32" for interface in self.interfaces.values())
        )
        if can_widen and self._is_auto:
            self._candidates[0] = self.provider.at_fp32()
            warn(f"{error}; trying it at fp32")
        elif len(self._candidates) > 1:
            self._candidates.pop(0)
            self._options = replace(self._options, ep_options={})  # Another provider would reject them.
            warn(f"{error}; falling back to {self.provider.name}")
        else:
            cure = '`precision="fp32"` may agree, and ' if can_widen else ""
            raise ProviderError(f"{error} ({cure}`allow_fallback` would run on the CPU instead)") from error

    def _engine_for(self, function: str, arrays: Mapping[str, Array]) -> Engine:
        if function in self._engines:
            return self._engines[function]
        shapes = tuple((name, arrays[name].shape) for name in sorted(arrays))
        self._shapes_met.add(shapes)
        if len(self._shapes_met) > limits.PINNED_SHAPES and self.interfaces[function].has_ranges:
            self._stop_pinning(f"this one has met more than {limits.PINNED_SHAPES}")
            return self._engines[function]
        engine = self._engines.pop(shapes, None) or self._load(self._model.file_for(self.provider, arrays))
        self._engines[shapes] = engine
        if len(self._engines) > _SHAPES_KEPT_LOADED:
            del self._engines[next(iter(self._engines))]  # The one that was used least recently.
        return engine

    def _warn_once(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self._warned and message != SYNTHETIC_WARNING:  # Each run warns of that.
                self._warned.add(message)
                warn(message)
