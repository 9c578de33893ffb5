"""`Session`: a model that is ready to run, from an ONNX file or straight from Core ML."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from mil2onnx.conversion import open_runnable
from mil2onnx.errors import Mil2OnnxWarning, system_errors
from mil2onnx.interface import SYNTHETIC_WARNING, Interface
from mil2onnx.mil.types import Array
from mil2onnx.options import OptionKeywords, PathLike, Progress
from mil2onnx.output.staging import require_outside
from mil2onnx.runtime import feeds, files, predictions, providers, random_inputs, saving
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.providers import ProviderError, RunSettings
from mil2onnx.runtime.state_buffers import StateBuffers

_SHAPES_KEPT_LOADED = 4


def _warn(message: str) -> None:
    warnings.warn(message, Mil2OnnxWarning, stacklevel=3)


class Session:
    """Runs a model and keeps its state. A Core ML source takes `convert`'s options, and is converted once.

    `ep` is "auto" or the name of a provider. A provider that is named either runs the model or raises,
    unless `allow_fallback` lets the CPU take over. One session serves one thread at a time if it has state.
    """

    interface: Interface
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
        self._warned: set[str] = set()
        self._start()
        self._state = StateBuffers(self.interface.states)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Outputs by name. An input is array-like, a Pillow image, or the path of a file of either."""
        with system_errors():
            arrays = feeds.fit_all(self.interface, inputs)
            if self.interface.synthetic_weights:
                _warn(SYNTHETIC_WARNING)
            while True:
                try:
                    return self._engine_for(arrays).run(arrays, self._state)
                except ProviderError as error:
                    self._fall_back(error)

    def random_inputs(self, seed: int = 0, given: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """`given`, with made-up values for the other inputs."""
        with system_errors():
            return random_inputs.fill(self.interface, feeds.fit_given(self.interface, given or {}), seed)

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

    def _start(self) -> None:
        """Set up the first remaining provider that works."""
        while True:
            provider = self._candidates[0]
            self.provider = provider.name
            self._engines: dict[object, Engine] = {}  # By the inputs' shapes, or by None if one serves all.
            try:
                provider.require_present()
                self.interface = self._model.interface(provider)
                self._warn_once(self._model.notices + self._model.advice(provider))
                if not self._model.waits_for_inputs(provider):
                    self._engines[None] = self._load(None)
                return
            except ProviderError as error:
                self._give_up(error)

    def _fall_back(self, error: ProviderError) -> None:
        """Go on with the next provider, which may hold the state in another type."""
        self._give_up(error)
        try:
            state = self.get_state()
        except RuntimeError as lost:
            raise ProviderError(f"{error}; the model's state was lost with its device") from lost
        self._start()
        self._state = StateBuffers(self.interface.states)
        self.set_state(state)

    def _give_up(self, error: ProviderError) -> None:
        if len(self._candidates) == 1:
            raise ProviderError(f"{error} (--allow-fallback would run on the CPU instead)") from error
        self._candidates.pop(0)
        _warn(f"{error}; falling back to {self._candidates[0].name}")

    def _load(self, arrays: Mapping[str, Array] | None) -> Engine:
        provider = self._candidates[0]
        file = self._model.file_for(provider, arrays)
        self._warn_once(self._model.notices)
        if arrays is None and len(self._candidates) == 1:  # No other conversion can be asked for.
            self._model.release_source()
        return Engine(file, provider, self._settings)

    def _engine_for(self, arrays: Mapping[str, Array]) -> Engine:
        if None in self._engines:
            return self._engines[None]
        shapes = tuple((name, arrays[name].shape) for name in sorted(arrays))
        engine = self._engines.pop(shapes) if shapes in self._engines else self._load(arrays)
        self._engines[shapes] = engine
        if len(self._engines) > _SHAPES_KEPT_LOADED:
            del self._engines[next(iter(self._engines))]  # The one that was used least recently.
        return engine

    def _warn_once(self, messages: list[str]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                _warn(message)
