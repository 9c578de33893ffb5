"""Sources that are coremltools objects, known by their attributes so that coremltools is not imported."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from mil2onnx.arguments import ArgumentError
from mil2onnx.errors import system_errors
from mil2onnx.options import PathLike
from mil2onnx.sources.finding import local_path, model_name


class _Specification(Protocol):
    specificationVersion: int


class _MLModel(Protocol):
    def get_spec(self) -> Any: ...


class _CompiledMLModel(Protocol):
    path_or_asset: Any


ModelSource: TypeAlias = PathLike | _MLModel | _CompiledMLModel | _Specification


class SavedSpecification:
    """A specification as it was when it was given, in a file that lasts as long as this object."""

    def __init__(self, specification: Any, name: str = "model", weights: Path | None = None) -> None:
        self.weights = weights  # The weights' folder, if the model knows it.
        with system_errors():
            folder = tempfile.mkdtemp(prefix="mil2onnx-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            self._path = Path(folder, f"{name}.mlmodel")
            self._path.write_bytes(specification.SerializeToString())

    def __fspath__(self) -> str:
        return str(self._path)


def on_disk(source: ModelSource) -> Path | SavedSpecification:
    """Where the source can be read. It is downloaded or saved, if need be."""
    given: Any = source
    if isinstance(given, SavedSpecification):
        return given
    if isinstance(given, str | os.PathLike):
        return local_path(given)
    if isinstance(getattr(given, "path_or_asset", None), str):
        return local_path(given.path_or_asset)
    if isinstance(given, type):
        raise _wrong_kind(given)
    if getattr(getattr(given, "DESCRIPTOR", None), "full_name", None) == "CoreML.Specification.Model":
        return SavedSpecification(given)
    if hasattr(given, "get_spec") and hasattr(given, "weights_dir"):
        # Its package is not read, as that lacks the changes made to the model since.
        is_named = given.package_path and not given.is_temp_package
        name = model_name(Path(given.package_path)) if is_named else "model"
        return SavedSpecification(
            given.get_spec(), name, Path(given.weights_dir) if given.weights_dir else None
        )
    raise _wrong_kind(given)


def _wrong_kind(given: object) -> ArgumentError:
    kind = type(given)
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    advice = ""
    if isinstance(given, list | tuple | set):
        advice = ": give one model at a time"
    elif libraries & {"onnx", "onnx_ir"}:
        advice = ": it is ONNX already"
    elif libraries & {"torch", "keras", "tensorflow"} or kind.__name__ == "Program":
        advice = ": make a Core ML model of it with coremltools.convert() first"
    return ArgumentError(
        f"a source is a path, a hub address, or a coremltools MLModel or its spec, "
        f"and this is of type {kind.__name__}{advice}"
    )
