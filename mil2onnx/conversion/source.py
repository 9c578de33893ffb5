"""`Conversion`, which reads a source once, and lowers, tunes and writes it as it is asked to."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mil2onnx import notices, stopping, targets
from mil2onnx.batching.lowering import Shapes, lower_batched
from mil2onnx.disk.staging import file_names
from mil2onnx.errors import Mil2OnnxError, system_errors
from mil2onnx.graph.nodes import Graph
from mil2onnx.interface import SYNTHETIC_WARNING, Interface
from mil2onnx.lowering.pipeline import Lowered, lower_model
from mil2onnx.options import DEFAULT_TARGET, OptionKeywords, Options, PathLike, Progress
from mil2onnx.output.publishing import Report, output_path, publish
from mil2onnx.sources.coremltools_objects import ModelSource, on_disk
from mil2onnx.sources.opening import OpenModel, open_model

if TYPE_CHECKING:
    import onnx_ir


class Conversion:
    """A Core ML source. Nothing is read until it is needed, and nothing is read or lowered twice."""

    def __init__(
        self,
        source: ModelSource,
        keywords: OptionKeywords,
        *,
        progress: Progress | None = None,
        weights_may_lack: bool = False,
    ) -> None:
        stopping.note_more_work()
        self._started = time.perf_counter()
        self._keywords, self._read_options = keywords, Options.from_keywords(keywords)
        self.progress: Progress = progress or (lambda *_: None)
        self._weights_may_lack = weights_may_lack
        self._source = on_disk(source)
        self.path = Path(self._source)
        self.paths = [self.path]  # The files and folders that make up the model, so far as it has been read.
        self.notices: list[str] = []
        self._opened: OpenModel | None = None
        self._lowerings: dict[str, dict[str, Lowered]] = {}  # By the pinned shapes, then the other choices.
        self._source_files = ExitStack()
        weakref.finalize(self, self._source_files.close)

    def options(self, default_target: str = DEFAULT_TARGET, default_precision: str | None = None) -> Options:
        options = Options.from_keywords(self._keywords, default_target)
        targets.check_options(options)
        return replace(
            options, precision=options.precision or default_precision or targets.precision_of(options)
        )

    @property
    def opened(self) -> OpenModel:
        if self._opened is None:
            with system_errors():
                opening = open_model(self._source, self._read_options, self._weights_may_lack)
                self._opened = self._source_files.enter_context(opening)
            self._note(self._opened.model.notices, self._opened.paths)
        return self._opened

    def lowered(self, options: Options) -> Lowered:
        model, precision = self.opened.model, targets.precision_of(options)
        function = model.choose_function(options.function)
        key = repr((replace(options.for_reference(), function=function), precision))
        lowerings = self._lowerings_for(options)
        if key not in lowerings:
            with system_errors():
                lowerings[key] = self._lower(function, precision, options)
            self._note(lowerings[key].notices, self.opened.paths)
        return lowerings[key]

    def _lowerings_for(self, options: Options) -> dict[str, Lowered]:
        """A session may meet any number of shapes, so only the user's own and the latest are kept."""
        shapes, own_shapes = repr(options.shapes), repr(self._read_options.shapes)
        if shapes not in (own_shapes, *self._lowerings):
            self._lowerings = {own_shapes: self._lowerings.get(own_shapes, {})}
        return self._lowerings.setdefault(shapes, {})

    def _lower(self, function: str, precision: str, options: Options) -> Lowered:
        def lower(shapes: Shapes, single_rows: Collection[str] = ()) -> Lowered:
            return lower_model(
                self.opened.model, function, replace(options, shapes=shapes), precision, single_rows
            )

        if options.batch is None:
            return lower(options.shapes)
        asked = self._read_options.shapes
        return lower_batched(lower, options.batch, asked, None if options.shapes == asked else options.shapes)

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
        told = list(dict.fromkeys(self.notices + found + report.notices))
        return replace(report, seconds=time.perf_counter() - self._started, notices=told)

    def in_memory(self, options: Options) -> tuple[onnx_ir.Model, list[str]]:
        """The model and its notices. The source stays open for as long as the model's weights live."""
        from mil2onnx.output.in_memory import to_ir  # onnx_ir is slow to import.

        targets.require_plain_file(options, "to_model")
        if options.external_data is not None:
            raise Mil2OnnxError("to_model writes no file: give external_data to onnx_ir.save instead")
        with system_errors():
            self.progress("Converting", 0, 1)
            chosen = self._settled(options)
            tuned = self._tuned(chosen)
            self._note(self._notices([(chosen, tuned)]), self.paths)
            self.progress("Checking", 0, 1)
            model = to_ir(tuned.graph, tuned.interface, owner=self)
        return model, self.notices + ([SYNTHETIC_WARNING] if tuned.interface.synthetic_weights else [])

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

    def release_source(self) -> None:
        """Frees what was read. It is read again if need be."""
        self._opened, self._lowerings = None, {}
        self._source_files.close()

    def close(self) -> None:
        self.release_source()

    def _note(self, notices: list[str], paths: list[Path]) -> None:
        self.notices, self.paths = list(dict.fromkeys(self.notices + notices)), paths
