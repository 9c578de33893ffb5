"""`Session`: a model that is ready to run, from an ONNX file or straight from Core ML."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from mil2onnx.arguments import checked, require_kind
from mil2onnx.conversion import open_runnable
from mil2onnx.disk.staging import require_outside
from mil2onnx.errors import Mil2OnnxError, listing, system_errors
from mil2onnx.interface import Interface
from mil2onnx.media import array_files, predictions, saving
from mil2onnx.mil.types import Array
from mil2onnx.options import OptionKeywords, PathLike, Progress
from mil2onnx.runtime import feeds, random_inputs
from mil2onnx.runtime.in_memory import OnnxModel
from mil2onnx.runtime.input_settings import InputSettings
from mil2onnx.runtime.providers import RunSettings
from mil2onnx.session.running import Inputs, Runner
from mil2onnx.session.supervisor import Supervisor
from mil2onnx.sources.coremltools_objects import ModelSource


class Session:
    """Runs a model and keeps its state. A Core ML source takes `convert`'s options, and is converted once.

    `ep` is "auto" or the name of a provider. A provider that is named either runs the model or raises,
    unless `allow_fallback` lets the CPU take over. Threads may share it, and take turns if it has state.
    A model's first run on a provider is compared with the CPU, unless `no_check` is set.
    With `all_functions`, it runs any function of the model, and they share their state and their weights.
    `fit` is for photos, and `sample_rate`, `frames`, `hop` and `feed_back` are for recordings.
    """

    @checked
    def __init__(
        self,
        model: "ModelSource | OnnxModel",
        ep: str = "auto",
        *,
        ep_options: Mapping[str, str] | None = None,
        threads: int | None = None,
        device: int | None = None,
        compute_units: str | None = None,
        allow_fallback: bool = False,
        all_functions: bool = False,
        no_check: bool = False,
        fit: str | None = None,
        sample_rate: int | None = None,
        frames: bool = False,
        hop: int | None = None,
        feed_back: Mapping[str, str] | None = None,
        progress: Progress | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        settings = RunSettings(
            ep=ep,
            ep_options=ep_options or {},
            threads=threads,
            device=device,
            compute_units=compute_units,
            allow_fallback=allow_fallback,
        )
        self._input_settings = InputSettings(
            fit=fit, sample_rate=sample_rate, frames=frames, hop=hop, feed_back=feed_back or {}
        )
        self._progress = progress
        skips_checks = no_check or os.environ.get("MIL2ONNX_NO_CHECK", "") not in ("", "0")
        self._model = open_runnable(model, options, progress=progress, uses_cache=True)
        self._all_functions = all_functions
        self._supervisor = Supervisor(
            self._model, settings, all_functions=all_functions, checks=not skips_checks
        )

    @property
    def interface(self) -> Interface:
        """That of the default function."""
        return next(iter(self.interfaces.values()))

    @property
    def interfaces(self) -> dict[str, Interface]:
        """By function."""
        return self._supervisor.interfaces

    @property
    def provider(self) -> str:
        return self._supervisor.provider.name

    def run(self, inputs: Inputs | PathLike, function: str | None = None) -> dict[str, Array]:
        """Outputs by name. An input is array-like, a Pillow image, or the path of a file.

        `inputs` may itself be a file. For a table of rows, or `frames`, each output gains a first axis.
        """
        interface = self._interface_of(function)
        call = functools.partial(self._supervisor.run, interface.function)
        runner = Runner(interface, self._input_settings, call, self._progress)
        with system_errors():
            if isinstance(inputs, Mapping) and not self._input_settings.frames:
                return runner.run(inputs)
            with self._supervisor.as_one_call():
                return runner.run(inputs)

    @checked
    def random_inputs(
        self, seed: int = 0, given: Mapping[str, Any] | None = None, function: str | None = None
    ) -> dict[str, Array]:
        """`given`, with made-up values for the other inputs."""
        interface = self._interface_of(function)
        with system_errors():
            arrays = feeds.fit_given(interface, given or {}, self._input_settings)
            return random_inputs.fill(interface, arrays, seed)

    @property
    def placement(self) -> dict[str, int]:
        """How many nodes each provider runs. Empty before the first run where that waits for the shapes."""
        engines = self._supervisor.engines
        return engines[-1].placement if engines else {}

    def get_state(self) -> dict[str, Array]:
        return self._supervisor.get_state()

    @checked
    def set_state(self, state: Mapping[str, Any]) -> None:
        self._supervisor.set_state(state)

    def reset_state(self) -> None:
        self._supervisor.reset_state()

    @checked
    def save_state(self, path: PathLike) -> None:
        saving.save_npz(self._outside_model(path), self.get_state())

    @checked
    def load_state(self, path: PathLike) -> None:
        self.set_state(array_files.read_arrays(Path(path)))

    @checked
    def save_outputs(self, outputs: Mapping[str, Array], path: PathLike) -> list[Path]:
        """In the format that the name ends in. Several pictures or sounds go to a file each."""
        return saving.save_outputs(self._outside_model(path), self.interface, outputs)

    @checked
    def top_labels(
        self, outputs: Mapping[str, Array], count: int = 5, sample: int | None = None
    ) -> list[predictions.Label] | None:
        """None unless the model is a classifier. `sample` chooses one of a batch, or a row or a frame."""
        return predictions.top_labels(self.interface, outputs, count, sample)

    @checked
    def detections(
        self, outputs: Mapping[str, Array], sample: int | None = None
    ) -> list[predictions.Detection] | None:
        """None unless the model ends in a suppression stage. `sample` chooses one image of a batch."""
        return predictions.detections(self.interface, outputs, sample)

    def _outside_model(self, path: PathLike) -> Path:
        require_outside(self._model.paths, Path(path))
        return Path(path)

    def _interface_of(self, function: str | None) -> Interface:
        if function is None:
            return self.interface
        require_kind("function", function, str)  # `run` is not `checked`, which would slow a small model.
        if function not in self.interfaces:
            cure = "" if self._all_functions else "; all_functions=True loads every function of a source"
            raise Mil2OnnxError(
                f"the session has {listing(self.interfaces)}, and no function {function!r}{cure}"
            )
        return self.interfaces[function]
