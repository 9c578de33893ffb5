"""A conversion that also makes the files which providers run."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mil2onnx import targets
from mil2onnx.conversion.caching import CachingConversion
from mil2onnx.errors import system_errors
from mil2onnx.interface import Interface
from mil2onnx.mil.types import Array
from mil2onnx.options import OptionKeywords, Options, Progress
from mil2onnx.runtime import cache, entries
from mil2onnx.runtime.leases import Lease
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.runnable import Runnable
from mil2onnx.sources.coremltools_objects import ModelSource

if TYPE_CHECKING:
    from mil2onnx.runtime.providers import Provider

_MODEL, _INTERFACE, _DEFAULT = "model.onnx", "interface.json", "default_function.json"


class RunnableConversion(CachingConversion, Runnable):
    def __init__(
        self,
        source: ModelSource,
        keywords: OptionKeywords,
        *,
        progress: Progress | None = None,
        uses_cache: bool = False,
        weights_may_lack: bool = False,
    ) -> None:
        super().__init__(
            source, keywords, progress=progress, uses_cache=uses_cache, weights_may_lack=weights_may_lack
        )
        self._files: dict[Path, OnnxFile] = {}
        self._references: dict[str, tuple[OnnxFile, Lease]] = {}  # Seldom needed twice, and so not cached.

    def options_for(self, provider: Provider, feeds: Mapping[str, Array] | None = None) -> Options:
        """What a provider runs is made for it, unless the user names another target."""
        options = self.options(provider.target, provider.precision)
        options = replace(options, is_for_running=True, layers_caches=provider.updates_caches_in_place())
        if feeds is not None and self.waits_for_inputs(provider):
            return replace(options, shapes={name: feeds[name].shape for name in sorted(feeds)})
        return options

    def interface(self, provider: Provider) -> Interface:
        options = self.options_for(provider)

        def lowered_interface() -> Interface:
            return replace(self.lowered(options).interface, target=options.target)

        if not self._uses_cache:
            return lowered_interface()
        if not provider.needs_fixed_shapes:
            return self.file_for(provider).interface

        def store(folder: Path) -> None:
            (folder / _INTERFACE).write_text(json.dumps(lowered_interface().to_metadata()), encoding="ascii")

        stored = self._made(_INTERFACE, options, store) / _INTERFACE
        interface = Interface.from_metadata(json.loads(stored.read_bytes()))
        assert interface is not None
        return interface

    def waits_for_inputs(self, provider: Provider) -> bool:
        return provider.needs_fixed_shapes and self.interface(provider).is_flexible

    def file_for(self, provider: Provider, feeds: Mapping[str, Array] | None = None) -> OnnxFile:
        options = self.options_for(provider, feeds)
        targets.require_plain_file(options, "running a model here")

        def write(folder: Path) -> None:
            self.write(folder / _MODEL, options)

        path = self._made("tuned", options, write) / _MODEL
        if path not in self._files:
            self._files[path] = OnnxFile.at(path)
        return self._files[path]

    def files_of_functions(self, provider: Provider) -> dict[str, OnnxFile]:
        options = self.options_for(provider)

        def write(folder: Path) -> None:
            self.write(folder / _MODEL, options, all_functions=True)
            (folder / _DEFAULT).write_text(json.dumps(self.opened.model.default_function), encoding="ascii")

        folder = self._made("functions", options, write)
        default = json.loads((folder / _DEFAULT).read_bytes())
        files = {file.interface.function: file for file in map(OnnxFile.at, sorted(folder.glob("*.onnx")))}
        return dict(sorted(files.items(), key=lambda item: item[0] != default))

    def reference_file(self, function: str) -> OnnxFile:
        """Only the options that say what to read apply, so that it shares no choice with what it checks."""
        if function not in self._references:
            options = replace(self._read_options.for_reference(), function=function)
            with system_errors():
                lease = entries.temporary()
                path = self.write(lease.folder / _MODEL, options, plain=True).path
                self._references[function] = OnnxFile.at(path), lease
        return self._references[function][0]

    def slot_for(self, provider: Provider, question: object) -> cache.Slot | None:
        return self._slot(question, self.options_for(provider)) if self._uses_cache else None

    def can_widen(self, provider: Provider) -> bool:
        return self._read_options.precision is None and self.options_for(provider).precision != "fp32"

    def release_reference(self) -> None:
        self._references = {}

    def close(self) -> None:
        super().close()
        self.release_reference()
