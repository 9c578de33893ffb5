"""What a session, `verify`, `bench` and `inspect` need of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from mil2onnx import cache
from mil2onnx.disk.snapshot import identity
from mil2onnx.interface import Interface
from mil2onnx.mil.types import Array
from mil2onnx.options import Options
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers import Provider

NEW_SHAPES = "a model with state meets a new shape at every step"


class Runnable(ABC):
    """Something that gives an ONNX file for a provider. Files that it makes last until it is closed."""

    def __init__(self, path: Path, options: Options, uses_cache: bool) -> None:
        self.path, self.options, self._uses_cache = path, options, uses_cache
        self.paths = [path]  # The user's files and folders that make up the model, so far as it was read.
        self.notices: list[str] = []

    @abstractmethod
    def interface(self, provider: Provider) -> Interface:
        """What it takes and gives on this provider."""

    @abstractmethod
    def file_for(self, provider: Provider, feeds: Mapping[str, Array] | None = None) -> OnnxFile:
        """The file to load. It depends on the inputs' shapes only if `waits_for_inputs`."""

    @abstractmethod
    def reference_file(self, function: str) -> OnnxFile:
        """The file to compare others with: the least rewritten one that there is."""

    @abstractmethod
    def digests(self) -> dict[str, str]:
        """The digests of `paths` as they were read, by path."""

    @abstractmethod
    def close(self) -> None:
        """Frees what was read and made."""

    def recall(self, question: object) -> cache.Findings | None:
        """What an earlier run remembered about this model and these options."""
        entry = cache.find(self._cache_key(question)) if self._uses_cache else None
        return entry.findings if entry else None

    def remember(self, question: object, answer: Any) -> None:
        if self._uses_cache:
            cache.fetch(self._cache_key(question), lambda _: cache.Findings(self.digests(), answer))

    def _cache_key(self, question: object) -> object:
        return identity(self.path), self.options.cache_key, question

    def function_files(self, provider: Provider) -> list[OnnxFile]:
        """A file for each function, the default first. They share one file of weights."""
        return self.file_for(provider).with_other_functions()

    def with_batch(self, function: str) -> "Runnable | None":
        """The function for any number of samples, if it can be converted again. It closes with this one."""
        return None

    def can_choose_precision(self, provider: Provider) -> bool:
        """Whether the precision of the provider's file is still open."""
        return False

    def waits_for_inputs(self, provider: Provider) -> bool:
        """Whether it makes a file for each set of input shapes."""
        return False

    def advice(self, provider: Provider) -> list[str]:
        """Warnings about running it on this provider."""
        return []

    def release_source(self, and_cached_files: bool = False) -> None:  # noqa: B027
        """Frees what was read, which is read again if need be. It can also let the cache evict its files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
