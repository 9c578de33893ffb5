"""A conversion that keeps what it makes in the cache where it can, and otherwise in temporary folders."""

from __future__ import annotations

import errno
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from mil2onnx.conversion.source import Conversion
from mil2onnx.disk.snapshot import Snapshot
from mil2onnx.errors import Mil2OnnxError, Mil2OnnxWarning, system_errors
from mil2onnx.mil.custom_layers import as_named_op
from mil2onnx.opsets.registry import has_custom_lowering
from mil2onnx.options import OptionKeywords, Options, Progress
from mil2onnx.runtime import cache, entries, eviction
from mil2onnx.runtime.entries import Findings
from mil2onnx.runtime.leases import Lease
from mil2onnx.sources.coremltools_objects import ModelSource
from mil2onnx.sources.finding import model_path
from mil2onnx.sources.opening import OpenModel

# ENOENT is what `tempfile` reports if it can write in none of the usual folders.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENOENT)


class CachingConversion(Conversion):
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
        self.digests: dict[str, str] = {}  # Of the source's paths, as they were first read.
        self._before_parsing: dict[Path, Snapshot] = {}
        # The folders that were made or found, by request.
        self._cached: dict[str, Lease] = {}
        self._temporary: dict[str, Lease] = {}
        self._latest_pinned: str | None = None

    @property
    def opened(self) -> OpenModel:
        if self._opened is None and self._uses_cache:
            path = model_path(self.path)
            with system_errors():
                self._before_parsing = {path: Snapshot.of(path)}
        return super().opened

    def release_cached(self) -> None:
        """Lets the cache delete the folders that it has given so far."""
        self._cached = {}

    def close(self) -> None:
        super().close()
        self._cached, self._temporary = {}, {}

    def _slot(self, kind: object, options: Options) -> cache.Slot:
        return cache.Slot(model_path(self.path), _request(kind, options), self._is_pinned(options))

    def _is_pinned(self, options: Options) -> bool:
        """Whether the shapes are those of one call, and not the user's."""
        return options.shapes != self._read_options.shapes

    def _made(self, kind: str, options: Options, make: Callable[[Path], None]) -> Path:
        """The folder that `make` filled, at most once for each kind of thing and set of options."""
        request = _request(kind, options)
        lease = self._cached.get(request) or self._temporary.get(request)
        if lease and lease.folder.exists():
            return lease.folder
        with system_errors():
            if not self._uses_cache:
                return self._made_outside_cache(request, make)
            if self._is_pinned(options):
                # A session may meet any number of shapes, so the cache may evict the earlier ones.
                self._cached.pop(self._latest_pinned or "", None)
                self._latest_pinned = request
            return self._made_with_cache(self._slot(kind, options), request, make)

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
