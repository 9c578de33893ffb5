"""`Conversion`, which serves every command: it reads a source once, and lowers it as it is asked to."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mil2onnx import limits, notices, targets
from mil2onnx.errors import Mil2OnnxError, system_errors
from mil2onnx.graph.nodes import Graph
from mil2onnx.interface import SYNTHETIC_WARNING, Interface
from mil2onnx.lowering.pipeline import Lowered, lower_model
from mil2onnx.mil.custom_layers import as_named_op
from mil2onnx.mil.types import Array
from mil2onnx.opsets.registry import has_custom_lowering
from mil2onnx.options import DEFAULT_TARGET, OptionKeywords, Options, PathLike, Progress
from mil2onnx.output.publishing import Report, output_path, publish
from mil2onnx.output.staging import file_names
from mil2onnx.readers.opening import OpenModel, open_model
from mil2onnx.readers.sources import local_path, model_path
from mil2onnx.runtime import cache
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.runnable import ConvertedFile, Runnable

if TYPE_CHECKING:
    from mil2onnx.runtime.providers import Provider

_MODEL, _INTERFACE, _DEFAULT = "model.onnx", "interface.json", "default_function.json"


def convert(
    source: PathLike,
    output: PathLike | None = None,
    *,
    target: str = DEFAULT_TARGET,
    precision: str | None = None,
    function: str | None = None,
    all_functions: bool = False,
    shapes: Mapping[str, Sequence[int]] | None = None,
    weights: PathLike | None = None,
    synthetic_weights: bool = False,
    external_data: bool | None = None,
    expand_weights: bool = False,
    keep_compressed: bool = False,
    quantize: str | None = None,
    arch: str | None = None,
    int8_activations: bool = False,
    without: Sequence[str] = (),
    tune: bool = False,
    tokenizer: PathLike | None = None,
    progress: Progress | None = None,
) -> Report:
    """Convert a Core ML model to a checked ONNX file. The options are those of `mil2onnx convert`."""
    keywords = OptionKeywords(
        target=target,
        precision=precision,
        function=function,
        shapes=shapes,
        weights=weights,
        synthetic_weights=synthetic_weights,
        external_data=external_data,
        expand_weights=expand_weights,
        keep_compressed=keep_compressed,
        quantize=quantize,
        arch=arch,
        int8_activations=int8_activations,
        without=without,
        tune=tune,
        tokenizer=tokenizer,
    )
    with Conversion(source, keywords, progress=progress) as conversion:
        return conversion.write(output, conversion.options(), all_functions)


def open_runnable(
    model: PathLike,
    keywords: OptionKeywords,
    *,
    progress: Progress | None = None,
    uses_cache: bool = False,
    weights_may_lack: bool = False,
) -> Runnable:
    """What a command that takes either a source or an ONNX file works on."""
    path = local_path(model)
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        return ConvertedFile(path, keywords)
    return Conversion(
        path, keywords, progress=progress, uses_cache=uses_cache, weights_may_lack=weights_may_lack
    )


class Conversion(Runnable):
    """A Core ML source. Nothing is read until it is needed, and nothing is read or lowered twice."""

    def __init__(
        self,
        source: PathLike,
        keywords: OptionKeywords,
        *,
        progress: Progress | None = None,
        uses_cache: bool = False,
        weights_may_lack: bool = False,
    ) -> None:
        self._started = time.perf_counter()
        self._keywords, self._read_options = keywords, Options.from_keywords(keywords)
        self.progress: Progress = progress or (lambda *_: None)
        self._uses_cache, self._weights_may_lack = uses_cache, weights_may_lack
        self.path = local_path(source)
        self.paths, self.notices = [self.path], []
        self._opened: OpenModel | None = None
        self._lowerings: dict[str, Lowered] = {}
        self._folders: dict[str, Path] = {}
        self._files: dict[Path, OnnxFile] = {}
        self._references: dict[str, OnnxFile] = {}  # They are seldom needed twice, and so are not cached.
        self._source_files, self._made_files, self._reference_files = ExitStack(), ExitStack(), ExitStack()
        for stack in (self._source_files, self._made_files, self._reference_files):
            weakref.finalize(self, stack.close)

    def options(self, default_target: str = DEFAULT_TARGET, default_precision: str | None = None) -> Options:
        options = Options.from_keywords(self._keywords, default_target)
        targets.check_options(options)
        return replace(
            options, precision=options.precision or default_precision or targets.precision_of(options)
        )

    def options_for(self, provider: Provider, feeds: Mapping[str, Array] | None = None) -> Options:
        """What a provider runs is made for it, unless the user names another target."""
        options = self.options(provider.target, provider.precision)
        options = replace(options, is_for_running=True, layers_caches=provider.updates_caches_in_place())
        if feeds is not None and self.waits_for_inputs(provider):
            return replace(options, shapes={name: feeds[name].shape for name in sorted(feeds)})
        return options

    @property
    def opened(self) -> OpenModel:
        if self._opened is None:
            with system_errors():
                opening = open_model(self.path, self._read_options, self._weights_may_lack)
                self._opened = self._source_files.enter_context(opening)
            self._note(self._opened.model.notices, self._opened.paths)
        return self._opened

    def lowered(self, options: Options) -> Lowered:
        model, precision = self.opened.model, targets.precision_of(options)
        function = model.choose_function(options.function)
        key = repr((function, options.shapes, precision))
        if key not in self._lowerings:
            with system_errors():
                self._lowerings[key] = lower_model(model, function, options.shapes, precision)
            self._note(self._lowerings[key].notices, self.opened.paths)
        return self._lowerings[key]

    def tuned(self, options: Options, plain: bool = False) -> tuple[Graph, Interface]:
        """`plain` leaves out every rewrite that is only there for speed."""
        tuned = self._tuned(options, plain)
        return tuned.graph, tuned.interface

    def _tuned(self, options: Options, plain: bool = False) -> targets.Tuned:
        lowered = self.lowered(options)
        return targets.tune(lowered.graph, lowered.interface, self._settled(options), plain)

    def _settled(self, options: Options) -> Options:
        """With the rules that --tune chooses in place of --tune."""
        if not options.tune:
            return options
        from mil2onnx.evaluation.tuning import fastest_options

        options, outcome = fastest_options(self, options, self.progress)
        self._note([outcome], self.paths)
        return options

    def write(
        self,
        output: PathLike | None,
        options: Options,
        all_functions: bool = False,
        *,
        plain: bool = False,
        is_trial: bool = False,
        approve: Callable[[list[Path]], None] | None = None,
    ) -> Report:
        """`approve` sees the finished files before they are put in place, and raises to prevent that.

        A trial is a file that the user never sees, so it gives no notices.
        """
        if all_functions and options.function is not None:
            raise Mil2OnnxError("--function and --all-functions exclude each other")
        if all_functions or approve:
            targets.require_plain_file(options, "--all-functions" if all_functions else "--verify")
        with system_errors():
            path = output_path(output, self.opened.name, options)
            functions: Mapping[str, str | None] = {path.name: options.function}
            if all_functions:
                functions = file_names(path.name.removesuffix(".onnx"), self.opened.model.functions, ".onnx")
            chosen, tuned = {}, {}
            for index, (name, function) in enumerate(functions.items()):
                self.progress("Converting", index, len(functions))
                chosen[name] = self._settled(replace(options, function=function))
                tuned[name] = self._tuned(chosen[name], plain)
            found = (
                [] if plain or is_trial else self._notices([(chosen[name], tuned[name]) for name in chosen])
            )

            def examine(paths: list[Path]) -> None:
                if options.quantize and not is_trial:
                    from mil2onnx.evaluation.quantization import measured_error

                    found.extend(measured_error(self, *each) for each in zip(paths, chosen.values()))
                if approve:
                    approve(paths)

            report = publish(
                {name: (each.graph, each.interface) for name, each in tuned.items()},
                path,
                options,
                source_paths=self.paths,
                shares_data=all_functions,
                progress=self.progress,
                approve=examine,
            )
        if options.external_data and report.data_path is None:
            found.append(notices.no_effect("--external-data", "it has no weight of over 1 KiB"))
        self._note(found, self.paths)
        if any(model.interface.synthetic_weights for model in report.models):
            found.append(SYNTHETIC_WARNING)
        told = list(dict.fromkeys(self.notices + found))
        return replace(report, seconds=time.perf_counter() - self._started, notices=told)

    def _notices(self, functions: list[tuple[Options, targets.Tuned]]) -> list[str]:
        """An option is idle only if it is so for every function."""
        idle = [
            notices.idle_options(
                self._keywords,
                options,
                self.opened.model,
                self.lowered(options),
                tuned.graph,
                lambda other: self._tuned(other).graph,
            )
            for options, tuned in functions
        ]
        storage = [notice for _, tuned in functions for notice in notices.about_storage(tuned)]
        return storage + [notice for notice in idle[0] if all(notice in others for others in idle)]

    def interface(self, provider: Provider) -> Interface:
        options = self.options_for(provider)
        if not self._uses_cache:
            return replace(self.lowered(options).interface, target=options.target)
        if not provider.needs_fixed_shapes:
            return self.file_for(provider).interface

        def store(folder: Path) -> None:
            metadata = replace(self.lowered(options).interface, target=options.target).to_metadata()
            (folder / _INTERFACE).write_text(json.dumps(metadata), encoding="ascii")

        stored = self._made(_INTERFACE, options, store) / _INTERFACE
        interface = Interface.from_metadata(json.loads(stored.read_bytes()))
        assert interface is not None
        return interface

    def waits_for_inputs(self, provider: Provider) -> bool:
        return provider.needs_fixed_shapes and self.interface(provider).is_flexible

    def file_for(self, provider: Provider, feeds: Mapping[str, Array] | None = None) -> OnnxFile:
        options = self.options_for(provider, feeds)
        targets.require_plain_file(options, "running a model here")
        earlier_lowerings = dict(self._lowerings)
        file = self._file(options)
        if options.shapes != self._read_options.shapes:  # A session may meet any number of shapes.
            self._lowerings = earlier_lowerings
        return file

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
            options = Options(function=function, shapes=self._read_options.shapes, is_for_running=True)
            with system_errors():
                folder = _temporary(self._reference_files)
                self._references[function] = OnnxFile.at(
                    self.write(folder / _MODEL, options, plain=True).path
                )
        return self._references[function]

    def slot_for(self, provider: Provider, question: object) -> cache.Slot:
        return cache.Slot(model_path(self.path), _request(question, self.options_for(provider)))

    def can_widen(self, provider: Provider) -> bool:
        return self._read_options.precision is None and self.options_for(provider).precision != "fp32"

    def release_reference(self) -> None:
        self._references = {}
        self._reference_files.close()

    def release_source(self) -> None:
        self._opened, self._lowerings = None, {}
        self._source_files.close()

    def close(self) -> None:
        super().close()
        self.release_reference()
        self._made_files.close()

    def _file(self, options: Options) -> OnnxFile:
        def write(folder: Path) -> None:
            self.write(folder / _MODEL, options)

        path = self._made("tuned", options, write) / _MODEL
        if path not in self._files:
            self._files[path] = OnnxFile.at(path)
        return self._files[path]

    def _made(self, kind: str, options: Options, make: Callable[[Path], None]) -> Path:
        """The folder that `make` filled, at most once for each kind of thing and set of options."""
        request = _request(kind, options)
        most_kept = limits.PINNED_SHAPES if options.shapes != self._read_options.shapes else None
        if request not in self._folders or not self._folders[request].exists():
            with system_errors():
                if (folder := self._cached(request, most_kept, make)) is None:
                    folder = _temporary(self._made_files)
                    make(folder)
            self._folders[request] = folder
        return self._folders[request]

    def _cached(self, request: str, most_kept: int | None, make: Callable[[Path], None]) -> Path | None:
        """None where the cache cannot serve. A user's lowering can change unseen, so it is never cached."""
        if not self._uses_cache:
            return None
        slot = cache.Slot(model_path(self.path), request, most_kept)
        if (found := slot.find()) and not has_custom_lowering(found[1].ops):
            self._note(found[1].notices, list(map(Path, found[1].paths)))
            return found[0]
        model = self.opened.model
        ops = sorted({as_named_op(op).kind for name in model.functions for op in model.operations(name)})
        if has_custom_lowering(ops) or not slot.is_writable():
            return None

        def make_entry(folder: Path) -> cache.Record:
            make(folder)
            return cache.Record(list(map(cache.identity, self.opened.paths)), ops, self.notices)

        return slot.fill(make_entry)

    def _note(self, notices: list[str], paths: list[Path]) -> None:
        self.notices, self.paths = list(dict.fromkeys(self.notices + notices)), paths


def _request(kind: object, options: Options) -> str:
    return repr((kind, replace(options, weights=options.weights and os.path.realpath(options.weights))))


def _temporary(owner: ExitStack) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="mil2onnx-"))
    owner.callback(shutil.rmtree, folder, ignore_errors=True)
    return folder
