"""An ONNX file as a model to run."""

from collections.abc import Mapping
from pathlib import Path

from mil2onnx.disk.held_folders import HeldFolder
from mil2onnx.disk.snapshot import Snapshot, identity
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.interface import Interface
from mil2onnx.mil.types import Array
from mil2onnx.options import Options
from mil2onnx.runnable.base import Runnable
from mil2onnx.runtime.onnx_file import OnnxFile, narrowed
from mil2onnx.runtime.providers import Provider


def require_no_options(model: object, options: Options) -> None:
    if given := [f"`{name}`" for name in sorted(options.given - {"shapes"})]:
        raise Mil2OnnxError(f"{model} is converted already, so these options cannot apply: {listing(given)}")


class ConvertedFile(Runnable):
    """An ONNX file. It stays as it is, but pinned shapes still say which inputs to take and to make up."""

    def __init__(self, path: Path, options: Options, scratch: HeldFolder | None = None) -> None:
        require_no_options(path, options)
        super().__init__(path, options, uses_cache=scratch is None)
        self._file, self._scratch = OnnxFile.at(path), scratch
        self._interface = narrowed(self._file.interface, options.shapes)
        files = self._file.with_other_functions() if options.all_functions else [self._file]
        self._functions = {file.interface.function: file for file in files}
        self.paths = [*(file.path for file in files), *self._file.data_paths]

    def interface(self, provider: Provider) -> Interface:
        return self._interface

    def file_for(self, provider: Provider, feeds: Mapping[str, Array] | None = None) -> OnnxFile:
        return self._file

    def function_files(self, provider: Provider) -> list[OnnxFile]:
        return list(self._functions.values())

    def reference_file(self, function: str) -> OnnxFile:
        return self._functions.get(function, self._file)

    def digests(self) -> dict[str, str]:
        return {identity(path): Snapshot.of(path).digest for path in self.paths}

    def advice(self, provider: Provider) -> list[str]:
        return provider.advice(self._file.interface)

    def close(self) -> None:
        if self._scratch:
            self._scratch.release()
