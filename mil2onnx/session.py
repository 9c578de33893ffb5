"""`Session`: a model that is ready to run, from an ONNX file or straight from Core ML."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from mil2onnx import saving
from mil2onnx.errors import Mil2OnnxWarning, listing, system_errors
from mil2onnx.interface import SYNTHETIC_WARNING, Interface
from mil2onnx.mil.types import Array
from mil2onnx.options import Options, PathLike, Progress
from mil2onnx.output.staging import require_outside
from mil2onnx.readers.sources import local_path
from mil2onnx.runtime import feeds, files, providers, random_inputs, results
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.onnx_file import interface_of, is_onnx, narrowed, read_onnx, require_no_options
from mil2onnx.runtime.providers import ProviderError, RunSettings
from mil2onnx.runtime.state import State

_SHAPES_KEPT_LOADED = 4


def _warn(message: str) -> None:
    warnings.warn(message, Mil2OnnxWarning, stacklevel=3)


class Session:
    """Runs a model and keeps its state. A Core ML source takes `convert`'s options, and is converted once.

    `ep` is "auto", "cpu", "cuda" or "coreml". A provider that is named either runs the model or raises,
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
        **options: Any,
    ) -> None:
        self._settings = RunSettings(ep, ep_options or {}, threads, device, compute_units, allow_fallback)
        self._path, self._progress = local_path(model), progress
        self._options = {name: value for name, value in options.items() if value is not None}
        if unknown := options.keys() - {option.name for option in fields(Options)}:
            raise TypeError(f"Session() has no option {listing(sorted(unknown))}")
        if is_onnx(self._path):
            require_no_options(self._path, self._options)
        with system_errors():
            self._scratch = Path(tempfile.mkdtemp(prefix="mil2onnx-"))
        weakref.finalize(self, shutil.rmtree, self._scratch, ignore_errors=True)
        self._candidates = self._settings.candidates()
        self._notices: set[str] = set()
        self._model_paths = [self._path, Path(f"{self._path}.data")]
        self._start()
        self._state = State(self.interface.states)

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
                    self._give_up(error)
                    self._start()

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

    def top_labels(self, outputs: Mapping[str, Array], count: int = 5) -> list[results.Label] | None:
        """None unless the model is a classifier."""
        return results.top_labels(self.interface, outputs, count)

    def detections(self, outputs: Mapping[str, Array]) -> list[results.Detection] | None:
        """None unless the model ends in a suppression stage."""
        return results.detections(self.interface, outputs)

    def _outside_model(self, path: PathLike) -> Path:
        require_outside(self._model_paths, Path(path))
        return Path(path)

    def _start(self) -> None:
        """Set up the first remaining provider that works."""
        while True:
            self.provider = self._candidates[0]
            self._engines: dict[object, Engine] = {}
            try:
                providers.require_present(self.provider)
                return self._load()
            except ProviderError as error:
                self._give_up(error)

    def _give_up(self, error: ProviderError) -> None:
        if len(self._candidates) == 1:
            raise ProviderError(f"{error} (--allow-fallback would run on the CPU instead)") from error
        self._candidates.pop(0)
        _warn(f"{error}; falling back to {self._candidates[0]}")

    def _load(self) -> None:
        if is_onnx(self._path):
            path, interface = self._path, interface_of(read_onnx(self._path))
            self._advise(interface)
            self.interface = narrowed(interface, self._options.get("shapes", {}))
        else:
            if self.provider == "coreml":
                from mil2onnx.conversion import source_interface

                # Core ML keeps a graph whole only with static shapes, so those wait for the inputs.
                self.interface = source_interface(self._path, self._conversion_options())
                if self.interface.is_flexible:
                    return
            path = self._convert(self._conversion_options())
            self.interface = interface = interface_of(read_onnx(path))
        self._engines[None] = Engine(path, interface, self.provider, self._settings)

    def _conversion_options(self) -> Options:
        return Options.for_provider(self.provider, self._options)

    def _convert(self, options: Options) -> Path:
        from mil2onnx.cache import cached_conversion

        path, opened = cached_conversion(self._path, options, self._scratch, self._progress)
        self._model_paths = opened.paths
        for notice in opened.model.notices:
            if notice not in self._notices:
                self._notices.add(notice)
                _warn(notice)
        return path

    def _engine_for(self, arrays: Mapping[str, Array]) -> Engine:
        if None in self._engines:
            return self._engines[None]
        shapes = {name: array.shape for name, array in sorted(arrays.items())}
        key = tuple(shapes.items())
        engine = self._engines.pop(key, None)
        if engine is None:
            path = self._convert(replace(self._conversion_options(), shapes=shapes))
            engine = Engine(path, interface_of(read_onnx(path)), self.provider, self._settings)
        self._engines = dict([*self._engines.items(), (key, engine)][-_SHAPES_KEPT_LOADED:])
        return engine

    def _advise(self, interface: Interface) -> None:
        if self.provider == "cpu" or interface.target is None:
            return
        if interface.target != self.provider and (
            self.provider == "coreml" or interface.target != "portable"
        ):
            _warn(
                f"this file was made for the {interface.target} target; "
                f"--target {self.provider} suits {self.provider} better"
            )
        if self.provider == "coreml" and interface.is_flexible:
            _warn(
                "flexible shapes split the graph on coreml: convert with --shape, or run the Core ML source"
            )
