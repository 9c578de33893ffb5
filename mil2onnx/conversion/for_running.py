"""A conversion that also makes the files which providers run, and keeps them in the cache."""

from __future__ import annotations

import errno
import json
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mil2onnx import targets
from mil2onnx.conversion.source import Conversion
from mil2onnx.errors import Mil2OnnxError, Mil2OnnxWarning, system_errors
from mil2onnx.interface import Interface
from mil2onnx.mil.custom_layers import as_named_op
from mil2onnx.mil.types import Array
from mil2onnx.opsets.registry import has_custom_lowering
from mil2onnx.options import OptionKeywords, Options, Progress
from mil2onnx.readers.coremltools_objects import ModelSource
from mil2onnx.readers.opening import OpenModel
from mil2onnx.readers.snapshot import Snapshot
from mil2onnx.readers.sources import model_path
from mil2onnx.runtime import cache, entries, eviction
from mil2onnx.runtime.entries import Findings
from mil2onnx.runtime.leases import Lease
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.runnable import Runnable

if TYPE_CHECKING:
    from mil2onnx.runtime.providers import Provider

_MODEL, _INTERFACE, _DEFAULT = "model.onnx", "interface.json", "default_function.json"
# ENOENT is what `tempfile` reports if it can write in none of the usual folders.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENOENT)


class RunnableConversion(Conversion, Runnable):
    def __init__(
        self,
        source: ModelSource,
        keywords: OptionKeywords,
        *,
        progress: Progress | None = None,
        uses_cache: bool = False,
        weights_may_lack: bool = False,
    ) -> None:
        super().__init__(source, keywords, progress=progress, weights_may_lack=weights_may_lack)
        self._uses_cache = uses_cache
        self.digests = {}
        self._before_parsing: dict[Path, Snapshot] = {}
        # The folders that were made or found, by request.
        self._cached: dict[str, Lease] = {}
        self._temporary: dict[str, Lease] = {}
        self._latest_pinned: str | None = None
        self._files: dict[Path, OnnxFile] = {}
        self._references: dict[str, tuple[OnnxFile, Lease]] = {}  # Seldom needed twice, and so not cached.

    @property
    def opened(self) -> OpenModel:
        if self._opened is None and self._uses_cache:
            path = model_path(self.path)
            with system_errors():
                self._before_parsing = {path: Snapshot.of(path)}
        return super().opened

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
        if not self._uses_cache:
            return None
        return cache.Slot(model_path(self.path), _request(question, self.options_for(provider)))

    def can_widen(self, provider: Provider) -> bool:
        return self._read_options.precision is None and self.options_for(provider).precision != "fp32"

    def release_cached(self) -> None:
        self._cached, self._files = {}, {}

    def release_reference(self) -> None:
        self._references = {}

    def close(self) -> None:
        super().close()
        self.release_cached()
        self.release_reference()
        self._temporary = {}

    def _made(self, kind: str, options: Options, make: Callable[[Path], None]) -> Path:
        """The folder that `make` filled, at most once for each kind of thing and set of options."""
        request = _request(kind, options)
        lease = self._cached.get(request) or self._temporary.get(request)
        if lease and lease.folder.exists():
            return lease.folder
        with system_errors():
            if not self._uses_cache:
                return self._made_outside_cache(request, make)
            is_pinned = options.shapes != self._read_options.shapes
            if is_pinned:  # A session may meet any number of shapes, so the cache may evict the earlier ones.
                self._cached.pop(self._latest_pinned or "", None)
                self._latest_pinned = request
            return self._made_with_cache(cache.Slot(model_path(self.path), request, is_pinned), request, make)

    def _made_with_cache(self, slot: cache.Slot, request: str, make: Callable[[Path], None]) -> Path:
        """A user's lowering can change unseen, so what it makes is never cached."""
        found = slot.find()
        eviction.tidy()
        if found and not has_custom_lowering(found[1].ops):
            self._cached[request], findings = found
            self._note(findings.notices, list(map(Path, findings.digests)))
            self._note_digests(findings.digests)
            return self._cached[request].folder
        model = self.opened.model
        ops = sorted({as_named_op(op).kind for name in model.functions for op in model.operations(name)})

        def make_entry(folder: Path) -> Findings | None:
            make(folder)
            digests = self._digests_as_read()
            return Findings(digests=digests, ops=ops, notices=self.notices) if digests else None

        if has_custom_lowering(ops):
            return self._made_outside_cache(request, make_entry)
        try:
            self._cached[request] = slot.fill(make_entry)
        except cache.CacheError as refusal:
            return self._made_despite(str(refusal), request, make_entry)
        return self._cached[request].folder

    def _made_despite(self, refusal: str, request: str, make: Callable[[Path], object]) -> Path:
        try:
            folder = self._made_outside_cache(request, make)
        except (Mil2OnnxError, OSError) as error:
            if (cause := cache.system_cause(error)) and cause.errno in _NO_ROOM:
                raise Mil2OnnxError(
                    f"{refusal}, nor the temporary folder ({cause.strerror}): {cache.CURE}"
                ) from error
            raise
        _warn(f"{refusal}, so this run does without it: {cache.CURE}")
        return folder

    def _made_outside_cache(self, request: str, make: Callable[[Path], object]) -> Path:
        lease = entries.temporary()
        try:
            make(lease.folder)
        except BaseException:
            lease.release()  # The traceback would keep it.
            raise
        self._temporary[request] = lease
        return lease.folder

    def _digests_as_read(self) -> dict[str, str] | None:
        """None if the source has changed since, as nothing then tells which of its bytes were read."""
        weights = self.opened.weights.opened
        snapshots = self._before_parsing | {path: weights[path] for path in self.paths if path in weights}
        digests = {cache.identity(path): snapshot.digest for path, snapshot in snapshots.items()}
        self._note_digests(digests)
        if all(Snapshot.of(path) == snapshot for path, snapshot in snapshots.items()):
            return digests
        _warn(f"{self.path} changed while it was being read, so this run may mix two versions: run it again")
        return None

    def _note_digests(self, digests: Mapping[str, str]) -> None:
        if any(self.digests.get(path, digest) != digest for path, digest in digests.items()):
            _warn(f"{self.path} has changed, so this session may mix two versions of it: make a new one")
        self.digests = {**digests, **self.digests}


def _request(kind: object, options: Options) -> str:
    return repr((kind, replace(options, weights=options.weights and os.path.realpath(options.weights))))


def _warn(message: str) -> None:
    warnings.warn(message, Mil2OnnxWarning, stacklevel=3)
