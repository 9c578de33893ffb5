"""A Core ML source as a model to run. The compiler is imported only if the cache lacks a file."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from mil2onnx import cache
from mil2onnx.cache.records import is_recorded
from mil2onnx.disk.snapshot import Snapshot, identity
from mil2onnx.errors import system_errors, warn
from mil2onnx.interface import Interface
from mil2onnx.mil.types import Array
from mil2onnx.option_table import ANY_SIZE
from mil2onnx.options import Options, PathLike, Progress
from mil2onnx.runnable.base import Runnable
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers import Provider
from mil2onnx.sources.finding import model_path
from mil2onnx.sources.search import configuration_files

if TYPE_CHECKING:
    from mil2onnx.output.publishing import Report
    from mil2onnx.sources.opening import OpenModel

Converter: TypeAlias = Callable[["OpenModel", Options, Path, Progress], "Report"]

_MOST_HELD = 12  # A session may meet any number of shapes, and keeps only a few of them loaded.


class SourceModel(Runnable):
    """A Core ML model to run. Nothing is read until it is needed, and no file is made twice."""

    def __init__(
        self,
        source: PathLike,
        options: Options,
        convert: Converter,
        progress: Progress,
        uses_cache: bool = False,
        weights_may_lack: bool = False,
    ) -> None:
        super().__init__(model_path(Path(source)), options, uses_cache)
        self._source, self._convert, self._progress = source, convert, progress
        self._weights_may_lack = weights_may_lack
        self._opened: OpenModel | None = None
        self._open_files = ExitStack()
        weakref.finalize(self, self._open_files.close)
        self._before_parsing: dict[Path, Snapshot] = {}
        self._digests: dict[str, str] = {}
        self._entries: dict[object, cache.Entry] = {}
        self._files: dict[Path, OnnxFile] = {}
        self._batched: list[SourceModel] = []

    @property
    def opened(self) -> OpenModel:
        from mil2onnx.sources.opening import open_model

        if self._opened is None:
            with system_errors():
                watched = [self.path, *configuration_files(self.path)] if self._uses_cache else []
                self._before_parsing = {path: Snapshot.of(path) for path in watched}
                opening = open_model(self._source, self.options, self._weights_may_lack)
                self._opened = self._open_files.enter_context(opening)
        return self._opened

    def options_for(self, provider: Provider, feeds: Mapping[str, Array] | None = None) -> Options:
        """The options of the file that a provider runs. It is made for it, unless the user names a target."""
        is_pinned = feeds is not None and self.waits_for_inputs(provider)
        return replace(
            self.options.with_default_target(provider.target),
            precision=self.options.precision or provider.precision,
            is_for_running=True,
            layers_caches=provider.updates_caches_in_place(),
            call_shapes={name: feeds[name].shape for name in sorted(feeds)} if feeds and is_pinned else None,
        )

    def interface(self, provider: Provider) -> Interface:
        if self._uses_cache and not provider.needs_fixed_shapes:
            return self.file_for(provider).interface
        options = self.options_for(provider)

        def describe(_: Path) -> dict[str, Any]:
            from mil2onnx.build import lower

            lowered = lower(self.opened, options)
            metadata = replace(lowered.interface, target=options.target).to_metadata()
            return {"metadata": metadata, "notices": self.opened.model.notices + lowered.notices}

        interface = Interface.from_metadata(
            self._entry("interface", options, describe).findings.facts["metadata"]
        )
        assert interface is not None
        return interface

    def file_for(self, provider: Provider, feeds: Mapping[str, Array] | None = None) -> OnnxFile:
        options = self.options_for(provider, feeds)
        options.require_plain_file("running a model here")
        return self._file(options)

    def reference_file(self, function: str) -> OnnxFile:
        return self._file(replace(self.options.for_reference(), function=function))

    def with_batch(self, function: str) -> SourceModel:
        options = replace(self.options, batch=ANY_SIZE, function=function, all_functions=False)
        self._batched.append(
            SourceModel(self._source, options, self._convert, self._progress, self._uses_cache)
        )
        return self._batched[-1]

    def waits_for_inputs(self, provider: Provider) -> bool:
        return provider.needs_fixed_shapes and self.interface(provider).is_flexible

    def can_choose_precision(self, provider: Provider) -> bool:
        return self.options.precision is None and provider.precision != "fp32"

    def digests(self) -> dict[str, str]:
        return self._digests

    def release_source(self, and_cached_files: bool = False) -> None:
        self._opened = None
        self._open_files.close()
        for key, entry in list(self._entries.items()):
            is_reference = entry.findings.facts.get("is_reference")
            if is_reference or (and_cached_files and is_recorded(entry.folder.path)):
                del self._entries[key]

    def close(self) -> None:
        self.release_source()
        for entry in self._entries.values():
            entry.folder.release()
        self._entries = {}
        for model in self._batched:
            model.close()

    def _file(self, options: Options) -> OnnxFile:
        def write(folder: Path) -> dict[str, Any]:
            report = self._convert(self.opened, options, folder / "model.onnx", self._progress)
            if options.is_plain:
                return {"file": report.path.name, "notices": [], "is_reference": True}
            return {"file": report.path.name, "notices": report.notices}

        entry = self._entry("file", options, write)
        path = entry.folder.path / entry.findings.facts["file"]
        if path not in self._files:
            self._files[path] = OnnxFile.at(path)
        return self._files[path]

    def _entry(self, kind: str, options: Options, write: Callable[[Path], dict[str, Any]]) -> cache.Entry:
        """What `write` makes for these options, from the cache if it is there. It returns the facts."""
        key = identity(self.path), kind, options.cache_key, _ops_with_custom_lowerings()
        if key in self._entries and self._entries[key].folder.path.exists():
            return self._entries[key]

        def make(folder: Path) -> cache.Findings:
            facts = write(folder)
            self.paths = self.opened.paths
            return cache.Findings(self._digests_to_cache() if self._uses_cache else None, facts)

        with system_errors():  # A reference is seldom needed twice.
            entry = (
                cache.fetch(key, make) if self._uses_cache and not options.is_plain else cache.temporary(make)
            )
        if entry.findings.sources:
            self.paths = [Path(path) for path in entry.findings.sources if os.path.lexists(path)]
            self._note_digests(entry.findings.sources)
        self.notices = list(dict.fromkeys(self.notices + entry.findings.facts["notices"]))
        self._entries = dict([*self._entries.items(), (key, entry)][-_MOST_HELD:])
        return entry

    def _digests_to_cache(self) -> dict[str, str] | None:
        """The source's digests as it was read, or None if they would not stand for what was made."""
        weights = self.opened.weights.opened
        snapshots = self._before_parsing | {path: weights[path] for path in self.paths if path in weights}
        digests = {identity(path): snapshot.digest for path, snapshot in snapshots.items()}
        self._note_digests(digests)
        if any(Snapshot.of(path) != snapshot for path, snapshot in snapshots.items()):
            warn(
                f"{self.path} changed while it was being read, so this run may mix two versions: run it again"
            )
            return None
        # A user's lowering can change unseen.
        return None if self.opened.op_kinds.intersection(_ops_with_custom_lowerings()) else digests

    def _note_digests(self, digests: Mapping[str, str]) -> None:
        if any(self._digests.get(path, digest) != digest for path, digest in digests.items()):
            warn(f"{self.path} has changed, so this session may mix two versions of it: make a new one")
        self._digests = {**digests, **self._digests}


def _ops_with_custom_lowerings() -> tuple[str, ...]:
    registry = sys.modules.get("mil2onnx.opsets.registry")  # Whoever has registered one has imported it.
    return tuple(registry.ops_with_custom_lowerings()) if registry else ()
