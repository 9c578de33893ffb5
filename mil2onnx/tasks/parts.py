"""A folder of parts: the models in it, with their ports, and the configuration files beside them."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mil2onnx import limits
from mil2onnx.disk.staging import file_names
from mil2onnx.errors import Mil2OnnxError, OptionError, SeveralModelsError, listing, system_errors
from mil2onnx.interface import Interface, Port
from mil2onnx.options import PORTS, InputOptions, Options, PathLike
from mil2onnx.readers.folder import Folder
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.sources import hub, search
from mil2onnx.sources.finding import is_onnx, local_path, model_name, model_path, no_model_error

if TYPE_CHECKING:
    from mil2onnx.session import Session

_CONFIGURATION_PATTERNS = ["*.json", "*.yaml", "*.jinja"]
# What `convert` adds to the files' names where a folder has a part in two formats.
_FORMAT_ENDING = re.compile(r"-(mlmodelc|mlpackage|mlmodel)$")


@dataclass(frozen=True)
class Part:
    """One model of a folder. Its ports are those that it declares, so nothing is converted to know them."""

    name: str  # Without a suffix, so it is the same before and after `convert`.
    path: Path  # In ONNX, the file of its default function.
    interfaces: Mapping[str, Interface]  # By function, the default first.

    @property
    def interface(self) -> Interface:
        return next(iter(self.interfaces.values()))

    @property
    def inputs(self) -> dict[str, Port]:
        return {port.name: port for port in self.interface.inputs}

    @property
    def outputs(self) -> dict[str, Port]:
        return {port.name: port for port in self.interface.outputs}

    def has(self, takes: Iterable[str] = (), gives: Iterable[str] = ()) -> bool:
        """Whether its default function has these inputs and outputs, among others."""
        return self.inputs.keys() >= set(takes) and self.outputs.keys() >= set(gives)

    def open(self, ep: str = "auto", **options: Any) -> "Session":
        """A session that runs all of its functions. It takes `Session`'s keywords."""
        from mil2onnx.session import Session  # `convert` imports this file, and needs no runtime.

        return Session(self.path, ep, all_functions=len(self.interfaces) > 1, **options)


@dataclass(frozen=True)
class PartsFolder:
    path: Path
    parts: list[Part]  # In the order of their names.
    unread: Mapping[str, str] = field(default_factory=dict)  # Why each other model in it cannot be read.
    preferred: Collection[str] = ()  # The names of the variants that the user has chosen.

    def having(self, takes: Iterable[str] = (), gives: Iterable[str] = ()) -> list[Part]:
        """The parts with these ports: the preferred first, and variants, whose names are longer, last."""
        takes, gives = set(takes), set(gives)
        found = (part for part in self.parts if part.has(takes, gives))
        return sorted(found, key=lambda part: (part.name not in self.preferred, len(part.name)))

    def has_file(self, name: str) -> bool:
        return Folder(self.path).has(name)

    def read(self, name: str) -> bytes:
        with system_errors():
            return Folder(self.path).read(name, limits.JSON_BYTES)

    def read_json(self, name: str) -> Any:
        with system_errors():
            return Folder(self.path).read_json(name)

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's object, which is empty if there is no such file."""
        found = self.read_json(name) if self.has_file(name) else {}
        if not isinstance(found, dict):
            raise Mil2OnnxError(f"{self.path / name} does not hold a JSON object")
        return found


def open_parts(source: PathLike, uses_cache: bool = True) -> PartsFolder:
    """Reads a folder of parts, in Core ML or as `convert` wrote it. One model is a folder of one part."""
    text = os.fspath(source)
    with system_errors():
        is_remote = hub.is_address(text)
        path = hub.download_with_neighbours(text, _CONFIGURATION_PATTERNS) if is_remote else local_path(text)
        if path.is_dir() and not search.bundle_kind(path):
            return _read_parts(*_models_of(path), uses_cache)
        model = path if is_onnx(path) else model_path(path)
        model = Path(os.path.abspath(model))  # noqa: PTH100 (it folds "..", and follows no link)
        try:
            return PartsFolder(model.parent, [_read_part(model, uses_cache)])
        except SeveralModelsError:
            raise Mil2OnnxError(f"{path} holds several models: unpack it, and give the folder") from None


def require_for_all_parts(options: Mapping[str, Any], job: str) -> None:
    """Refuses the options that are about one model's ports, weights or input files."""
    for_one_model = [name for name, _, row in Options.rows() if row.section == PORTS]
    for_one_model += ["weights", *(name for name, _, _ in InputOptions.rows())]
    if given := [f"`{name}`" for name in for_one_model if options.get(name)]:
        raise OptionError(f"these options do not apply to {job}: {listing(given)}")


def _models_of(top: Path) -> tuple[Path, list[Path]]:
    """The folder that holds the parts, and the parts. Unpacking often wraps it in another folder."""
    converted = search.converted_in(top)
    sources = search.models_in(top, opens_archives=False)
    if here := [path for path in sources if path.parent == top] + converted:
        return top, here
    folders = sorted({path.parent for path in sources})
    if not folders:
        raise no_model_error(top)
    if not all(folder.is_relative_to(folders[0]) for folder in folders):
        names = listing(folder.relative_to(top) for folder in folders)
        raise SeveralModelsError(f"{top} holds models in {len(folders)} folders, so name one: {names}")
    return folders[0], [path for path in sources if path.parent == folders[0]]


def _read_parts(folder: Path, models: list[Path], uses_cache: bool) -> PartsFolder:
    """A part that is there in several formats counts once."""
    parts: dict[str, Part] = {}
    unread = {}
    for model in models:
        try:
            part = _read_part(model, uses_cache)
        except Mil2OnnxError as error:
            unread[model] = str(error)
            continue
        # Each file of a part's functions leads to them all, and the default's stands for the part.
        if len(part.interfaces) == 1 or part.interface.functions[:1] in ((), (part.interface.function,)):
            parts.setdefault(part.name, part)
    lacking = {model.name: reason for model, reason in unread.items() if model_name(model) not in parts}
    return PartsFolder(folder, [parts[name] for name in sorted(parts)], lacking)


def _read_part(path: Path, uses_cache: bool) -> Part:
    from mil2onnx.runnable.declared import declared_interfaces  # It imports the runtime too.

    interfaces = declared_interfaces(path, uses_cache)
    name, first = model_name(path), interfaces[0]
    if first.functions:  # One of several ONNX files, which have their functions in their names.
        endings = {function: ending for ending, function in file_names("", first.functions, "").items()}
        if name.endswith(ending := endings.get(first.function, "/")):
            name = name.removesuffix(ending)
            interfaces = [file.interface for file in OnnxFile.at(path).with_other_functions()]
    return Part(_FORMAT_ENDING.sub("", name), path, {each.function: each for each in interfaces})
