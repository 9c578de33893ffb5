"""What a command runs: an ONNX file as it is, or anything else that can give one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from mil2onnx.disk.snapshot import Snapshot
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.interface import Interface
from mil2onnx.mil.types import Array
from mil2onnx.options import OptionKeywords, Options, given_options
from mil2onnx.runtime import cache
from mil2onnx.runtime.onnx_file import OnnxFile, narrowed

if TYPE_CHECKING:
    from mil2onnx.runtime.providers import Provider


class Runnable(ABC):
    """Something that gives an ONNX file for a provider. Files that it makes last until it is closed."""

    path: Path
    paths: list[Path]  # The user's files and folders that make up the model, so far as it has been read.
    notices: list[str]
    digests: dict[str, str]  # Of those paths as they were read, where the cache is used.

    @abstractmethod
    def interface(self, provider: Provider) -> Interface:
        """What it takes and gives on this provider."""

    @abstractmethod
    def file_for(self, provider: Provider, feeds: Mapping[str, Array] | None = None) -> OnnxFile:
        """The file to load. It depends on the inputs' shapes only if `waits_for_inputs`."""

    @abstractmethod
    def reference_file(self, function: str) -> OnnxFile:
        """The file to compare others with: the least rewritten one that there is."""

    def files_of_functions(self, provider: Provider) -> dict[str, OnnxFile]:
        """A file for each function, the default first. They share one file of weights."""
        file = self.file_for(provider)
        return {file.interface.function: file}

    @abstractmethod
    def slot_for(self, provider: Provider, question: object) -> cache.Slot | None:
        """Where the cache keeps an answer about this model, as the provider runs it, if it keeps any."""

    def can_widen(self, provider: Provider) -> bool:
        """Whether the provider's file has fp16 that the user did not ask for."""
        return False

    def waits_for_inputs(self, provider: Provider) -> bool:
        return False

    def advice(self, provider: Provider) -> list[str]:
        """Warnings about running it on this provider."""
        return []

    def release_source(self) -> None:  # noqa: B027
        """Frees what was read. The files that were made stay, and the source is read again if need be."""

    def release_cached(self) -> None:  # noqa: B027
        """Lets the cache delete the files that it has given so far."""

    def release_reference(self) -> None:  # noqa: B027
        """Deletes the reference files that it made."""

    def close(self) -> None:
        self.release_source()


def require_no_options(model: str, keywords: OptionKeywords) -> None:
    if given := [name for name, value in given_options(keywords).items() if value and name != "shapes"]:
        raise Mil2OnnxError(f"{model} is converted already, so these options cannot apply: {listing(given)}")


class ConvertedFile(Runnable):
    """An ONNX file. It stays as it is, but pinned shapes still say which inputs to take and to make up."""

    def __init__(self, path: Path, keywords: OptionKeywords) -> None:
        require_no_options(str(path), keywords)
        self.path, self.notices, self.digests = path, [], {}
        self.file = OnnxFile.at(path)
        self.paths = [path, *self.file.data_paths]
        self._interface = narrowed(self.file.interface, Options.from_keywords(keywords).shapes)

    def interface(self, provider: Provider) -> Interface:
        return self._interface

    def file_for(self, provider: Provider, feeds: Mapping[str, Array] | None = None) -> OnnxFile:
        return self.file

    def reference_file(self, function: str) -> OnnxFile:
        return self.file

    def slot_for(self, provider: Provider, question: object) -> cache.Slot | None:
        self.digests = self.digests or {cache.identity(path): Snapshot.of(path).digest for path in self.paths}
        return cache.Slot(self.path, question)

    def advice(self, provider: Provider) -> list[str]:
        return provider.advice(self.file.interface)
