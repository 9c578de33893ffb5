"""What `convert` and `inspect` add where the models that they are given have a layout."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mil2onnx.disk.staging import staged
from mil2onnx.errors import Mil2OnnxError, listing, system_errors, warn
from mil2onnx.interface import Interface
from mil2onnx.options import ENGINE_TARGETS, Options, PathLike
from mil2onnx.sources import search
from mil2onnx.sources.finding import model_name, model_path, onnx_path
from mil2onnx.sources.tokenizer import prefix_for
from mil2onnx.tasks.layouts import find_layout
from mil2onnx.tasks.layouts.layout import Layout
from mil2onnx.tasks.parts import Part, PartsFolder, open_parts

if TYPE_CHECKING:
    from mil2onnx.evaluation.inspection import Inspection
    from mil2onnx.output.publishing import Report


def layout_of_parts(sources: Sequence[PathLike] | PathLike) -> Layout | None:
    """The layout of a folder in which several models work as one. Anything else is just several models."""
    given = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    if len(given) == 1 and not os.path.isfile(given[0]):  # noqa: PTH113 (it may be an address)
        with suppress(Mil2OnnxError):  # Each model's own turn reports it.
            layout = find_layout(open_parts(given[0], uses_cache=False))
            return layout if layout and len(layout.parts) > 1 else None
    return None


def _layout_of_one(source: object, interfaces: Sequence[Interface]) -> Layout | None:
    """The layout of a model that works alone. Its ports are known already, so it is not read again."""
    if isinstance(source, str | os.PathLike) and os.path.exists(source):  # noqa: PTH110
        with suppress(Mil2OnnxError):
            path = (onnx_path(Path(source)) or model_path(Path(source))).absolute()
            part = Part(model_name(path), path, {each.function: each for each in interfaces})
            return find_layout(PartsFolder(path.parent, [part]))
    return None


def with_own_layout(found: "Inspection", source: object) -> "Inspection":
    functions = sorted(found.functions, key=lambda each: each.name != found.default_function)
    interfaces = [
        Interface(inputs=each.inputs, outputs=each.outputs, states=each.states, function=each.name)
        for each in functions
    ]
    layout = _layout_of_one(source, interfaces) if interfaces else None
    return replace(found, layout=layout.name, task=layout.task) if layout else found


def as_part_of(layout: Layout | None, found: "Inspection", path: Path) -> "Inspection":
    roles = {part.path: role for role, part in layout.parts.items()} if layout else {}
    if layout is None or path not in roles:
        return found
    return replace(found, layout=layout.name, task=layout.task, role=roles[path])


def with_own_files(report: "Report", source: object) -> "Report":
    """Puts the vocabulary of a model that works alone beside its ONNX file, under names that start alike."""
    layout = _layout_of_one(source, [model.interface for model in report.models])
    try:
        files = layout.own_files() if layout else {}
    except Mil2OnnxError as error:
        return replace(report, notices=[*report.notices, f"its vocabulary was not copied: {error}"])
    named = {prefix_for(report.path) + name: content for name, content in files.items()}
    return _with_files(report, named)


class FolderConversion:
    """Converts a folder's models in turn, and writes what else its layout needs once its parts are there."""

    def __init__(
        self, layout: Layout, output: PathLike | None, written: Sequence[Path], keywords: Mapping[str, Any]
    ) -> None:
        self._keywords = {**keywords, "tokenizer": None}
        self._parts = {part.path: part for part in layout.parts.values()}
        self._padded_part = layout.padded_part
        self._waiting = set(self._parts)
        self._files: dict[str, bytes] = {}
        if output is None:  # The files have common names, such as config.json.
            warn(f"these are the parts of one model: give `output` a folder, which {layout.task} then takes")
            return
        with system_errors():
            self._files = _companions(layout, keywords.get("tokenizer"))
            _require_room(Path(output), self._files, written)

    @staticmethod
    def applies(options: Options) -> bool:
        """Whether the parts will be whole, and for our own runtime."""
        return options.target not in ENGINE_TARGETS and options.function is None

    def convert(self, convert: "Callable[..., Report]", source: Path, output: Path) -> "Report":
        part, keywords = self._parts.get(source), self._keywords
        if part and len(part.interfaces) > 1:
            keywords = {**keywords, "all_functions": True}
        if self._padded_part and part is not self._padded_part:
            keywords = {**keywords, "length": None}
        report = convert(source, output, **keywords)
        self._waiting.discard(source)
        return _with_files(report, self._files) if part and not self._waiting else report


def _companions(layout: Layout, tokenizer: PathLike | None) -> dict[str, bytes]:
    try:
        return layout.companions(tokenizer)
    except Mil2OnnxError as error:
        if tokenizer is not None:
            raise
        warn(f"the parts are written without a tokenizer: {error}")
        return Layout.companions(layout, None)


def _require_room(folder: Path, files: Mapping[str, bytes], written: Sequence[Path]) -> None:
    """Refuses a folder in which any file but an earlier conversion's would be replaced."""
    there = search.converted_in(folder)
    stems = tuple(prefix_for(path) for path in written)
    others = [path.name for path in there if not path.name.startswith(stems)]
    clashes = [
        name for name in files if os.path.lexists(folder / name) and not _holds(folder / name, files[name])
    ]
    is_earlier_output = bool(there and (clashes or others)) and _has_converted_parts(folder)
    if clashes and not is_earlier_output:
        raise Mil2OnnxError(f"{folder} has another {listing(clashes)}: choose an empty folder as `output`")
    if others and is_earlier_output:
        warn(f"{folder} also holds {listing(others)}, which may be taken for parts of this model")


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def _has_converted_parts(folder: Path) -> bool:
    layout = layout_of_parts(folder)
    return layout is not None and all(part.path.suffix == ".onnx" for part in layout.parts.values())


def _with_files(report: "Report", files: Mapping[str, bytes]) -> "Report":
    if not files:
        return report
    folder = report.path.parent
    with staged(*(folder / name for name in files)) as staging:
        for name, content in files.items():
            (staging.folder / name).write_bytes(content)
        staging.publish(list(files))
    return replace(report, notices=[*report.notices, f"also wrote {listing(files)}, which the model needs"])
