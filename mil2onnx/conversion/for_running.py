"""A conversion that also makes the files which providers run, and keeps them in the cache."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mil2onnx import limits, targets
from mil2onnx.conversion.source import Conversion
from mil2onnx.errors import system_errors
from mil2onnx.interface import Interface
from mil2onnx.mil.custom_layers import as_named_op
from mil2onnx.mil.types import Array
from mil2onnx.opsets.registry import has_custom_lowering
from mil2onnx.options import OptionKeywords, Options, PathLike, Progress
from mil2onnx.readers.sources import model_path
from mil2onnx.runtime import cache
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.runnable import Runnable

if TYPE_CHECKING:
    from mil2onnx.runtime.providers import Provider

_MODEL, _INTERFACE, _DEFAULT = "model.onnx", "interface.json", "default_function.json"


class RunnableConversion(Conversion, Runnable):
    def __init__(
        self,
        source: PathLike,
        keywords: OptionKeywords,
        *,
        progress: Progress | None = None,
        uses_cache: bool = False,
        weights_may_lack: bool = False,
    ) -> None:
        super().__init__(source, keywords, progress=progress, weights_may_lack=weights_may_lack)
        self._uses_cache = uses_cache
        self._folders: dict[str, Path] = {}
        self._files: dict[Path, OnnxFile] = {}
        self._references: dict[str, OnnxFile] = {}  # They are seldom needed twice, and so are not cached.
        self._made_files, self._reference_files = ExitStack(), ExitStack()
        for stack in (self._made_files, self._reference_files):
            weakref.finalize(self, stack.close)

    def options_for(self, provider: Provider, feeds: Mapping[str, Array] | None = None) -> Options:
        """What a provider runs is made for it, unless the user names another target."""
        options = self.options(provider.target, provider.precision)
        options = replace(options, is_for_running=True, layers_caches=provider.updates_caches_in_place())
        if feeds is not None and self.waits_for_inputs(provider):
            return replace(options, shapes={name: feeds[name].shape for name in sorted(feeds)})
        return options

    def interface(self, provider: Provider) -> Interface:
        options = self.options_for(provider)
        if not self._uses_cache:
            return replace(self.lowered(options).interface, target=options.target)
        if not provider.needs_fixed_shapes:
            return self.file_for(provider).interface

        def store(folder: Path) -> None:
            metadata = replace(self.lowered(options).interface, target=options.target).to_metadata()
            (folder / _INTERFACE).write_text(json.dumps(metadata), encoding="ascii")

        stored = self._made(_INTERFACE, options, store) / _INTERFACE
        interface = Interface.from_metadata(json.loads(stored.read_bytes()))
        assert interface is not None
        return interface

    def waits_for_inputs(self, provider: Provider) -> bool:
        return provider.needs_fixed_shapes and self.interface(provider).is_flexible

    def file_for(self, provider: Provider, feeds: Mapping[str, Array] | None = None) -> OnnxFile:
        options = self.options_for(provider, feeds)
        targets.require_plain_file(options, "running a model here")
        earlier_lowerings = dict(self._lowerings)
        file = self._file(options)
        if options.shapes != self._read_options.shapes:  # A session may meet any number of shapes.
            self._lowerings = earlier_lowerings
        return file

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
                folder = _temporary(self._reference_files)
                self._references[function] = OnnxFile.at(
                    self.write(folder / _MODEL, options, plain=True).path
                )
        return self._references[function]

    def slot_for(self, provider: Provider, question: object) -> cache.Slot:
        return cache.Slot(model_path(self.path), _request(question, self.options_for(provider)))

    def can_widen(self, provider: Provider) -> bool:
        return self._read_options.precision is None and self.options_for(provider).precision != "fp32"

    def release_reference(self) -> None:
        self._references = {}
        self._reference_files.close()

    def close(self) -> None:
        super().close()
        self.release_reference()
        self._made_files.close()

    def _file(self, options: Options) -> OnnxFile:
        def write(folder: Path) -> None:
            self.write(folder / _MODEL, options)

        path = self._made("tuned", options, write) / _MODEL
        if path not in self._files:
            self._files[path] = OnnxFile.at(path)
        return self._files[path]

    def _made(self, kind: str, options: Options, make: Callable[[Path], None]) -> Path:
        """The folder that `make` filled, at most once for each kind of thing and set of options."""
        request = _request(kind, options)
        most_kept = limits.PINNED_SHAPES if options.shapes != self._read_options.shapes else None
        if request not in self._folders or not self._folders[request].exists():
            with system_errors():
                if (folder := self._cached(request, most_kept, make)) is None:
                    folder = _temporary(self._made_files)
                    make(folder)
            self._folders[request] = folder
        return self._folders[request]

    def _cached(self, request: str, most_kept: int | None, make: Callable[[Path], None]) -> Path | None:
        """None where the cache cannot serve. A user's lowering can change unseen, so it is never cached."""
        if not self._uses_cache:
            return None
        slot = cache.Slot(model_path(self.path), request, most_kept)
        if (found := slot.find()) and not has_custom_lowering(found[1].ops):
            self._note(found[1].notices, list(map(Path, found[1].paths)))
            return found[0]
        model = self.opened.model
        ops = sorted({as_named_op(op).kind for name in model.functions for op in model.operations(name)})
        if has_custom_lowering(ops) or not slot.is_writable():
            return None

        def make_entry(folder: Path) -> cache.Record:
            make(folder)
            return cache.Record(list(map(cache.identity, self.opened.paths)), ops, self.notices)

        return slot.fill(make_entry)


def _request(kind: object, options: Options) -> str:
    return repr((kind, replace(options, weights=options.weights and os.path.realpath(options.weights))))


def _temporary(owner: ExitStack) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="mil2onnx-"))
    owner.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder
