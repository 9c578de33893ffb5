"""Writes the files of one conversion beside their destination, and puts them in place if all is well."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mil2onnx import targets
from mil2onnx.disk.staging import delete_replaced_files, require_outside, require_utf8, staged
from mil2onnx.errors import listing
from mil2onnx.interface import Interface
from mil2onnx.options import Options, PathLike, Progress
from mil2onnx.output.data_files import DataFiles
from mil2onnx.output.writer import write_models
from mil2onnx.sources import tokenizer


@dataclass(frozen=True)
class ConvertedModel:
    path: Path
    interface: Interface
    nodes: int


@dataclass(frozen=True, kw_only=True)
class Report:
    models: list[ConvertedModel]  # One for each function that was converted.
    data_path: Path | None  # The weights, where they are in a file of their own.
    size: int  # Bytes, of all the files.
    seconds: float = 0.0
    notices: list[str] = field(default_factory=list)

    @property
    def path(self) -> Path:
        return self.models[0].path


def output_path(output: PathLike | None, model_name: str, options: Options) -> Path:
    if targets.find(options.target).companions:
        return Path(model_name if output is None else output, "model.onnx")
    if output is None or Path(output).is_dir() or os.fspath(output).endswith(("/", os.sep)):
        return Path(output or ".", f"{model_name}.onnx")
    return Path(output)


def publish(
    rewritten: Mapping[str, targets.Rewritten],
    path: Path,
    options: Options,
    source_paths: Sequence[Path],
    progress: Progress,
    approve: Callable[[list[Path]], None] | None,
) -> Report:
    """Writes each model under its file name beside `path`. `approve` sees them written, and may raise."""
    models, shares_data = (
        {name: (x.graph, x.interface) for name, x in rewritten.items()},
        options.all_functions,
    )
    paths = [path.with_name(name) for name in models]
    data_files = DataFiles(path, paths, shares_data)
    make_companions = targets.find(options.target).companions
    companions = make_companions(*models[path.name], options) if make_companions else {}
    stale: list[str] = []
    if options.tokenizer is not None and not make_companions and not options.is_for_running:
        companions, stale = _tokenizer_files(
            options.tokenizer, path, [x.interface for x in rewritten.values()]
        )
    written = [*paths, data_files.usual, *map(path.with_name, companions)]
    require_utf8(path)
    require_outside(source_paths, *written)
    delete_replaced_files(path.parent)
    with staged(*written) as staging:
        for name, content in companions.items():
            (staging.folder / name).write_bytes(content)
        data = write_models(models, staging.folder, options, progress, data_files.name_for, shares_data)
        size = sum(file.stat().st_size for file in staging.folder.iterdir())
        if approve:
            approve([staging.folder / name for name in models])
        notices = data_files.notices(data)
        if companions and not make_companions:
            notices.append(f"keep the tokenizer beside the model: {listing(companions)}")
        staging.publish([*models, *companions], data, [*data_files.outdated(data), *stale])
    converted = [
        ConvertedModel(file, interface, sum(1 for _ in graph.walk()))
        for file, (graph, interface) in zip(paths, models.values())
    ]
    return Report(
        models=converted, data_path=path.with_name(data) if data else None, size=size, notices=notices
    )


def _tokenizer_files(
    name: PathLike, path: Path, interfaces: Sequence[Interface]
) -> tuple[dict[str, bytes], list[str]]:
    """The files of the tokenizer for the model at `path`, and those that an earlier one left there."""
    found, prefix = tokenizer.read_tokenizer(name), tokenizer.prefix_for(path)
    # Token types and positions have tables too, but smaller ones.
    if rows := max((port.table_rows or 0 for each in interfaces for port in each.inputs), default=0):
        found.require_fit(rows)
    others = [prefix + file for file in tokenizer.FILES if file not in found.files]
    stale = others if tokenizer.has_tokenizer(path.parent, prefix) else []
    return (
        {prefix + file: content for file, content in found.files.items()},
        [file for file in stale if path.with_name(file).is_file()],
    )
