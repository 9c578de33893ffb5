"""The compiler from end to end: lower each function, rewrite it for the target, then write and check it."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from mil2onnx import notices, targets
from mil2onnx.batching.lowering import lower_with_batch
from mil2onnx.disk.staging import file_names
from mil2onnx.errors import Mil2OnnxError, system_errors
from mil2onnx.interface import SYNTHETIC_WARNING
from mil2onnx.lowering.pipeline import Lowered
from mil2onnx.options import Options, PathLike, Progress, no_progress
from mil2onnx.output.publishing import Report, output_path, publish
from mil2onnx.sources.opening import OpenModel
from mil2onnx.stopping import stop_if_asked

if TYPE_CHECKING:
    import onnx_ir

# A last change to a function that is ready to be written, which also gives notices.
Refine: TypeAlias = Callable[[targets.Rewritten], tuple[targets.Rewritten, list[str]]]


def build(
    source: OpenModel,
    options: Options,
    output: PathLike | None,
    progress: Progress = no_progress,
    approve: Callable[[list[Path]], None] | None = None,
    refine: Refine | None = None,
) -> Report:
    """Converts a source to checked files. `approve` sees them before they are put in place, and may raise."""
    stop_if_asked()
    started = time.perf_counter()
    with system_errors():
        path = output_path(output, source.name, options)
        functions = _functions_by_file(source, options, path.name)
        rewritten = {}
        for index, (file, function) in enumerate(functions.items()):
            progress("Converting", index, len(functions))
            rewritten[file] = rewrite(source, replace(options, function=function, all_functions=False))
        found = _notices(source, options, list(rewritten.values()))
        if refine:
            for file in functions:
                rewritten[file], more = refine(rewritten[file])
                found += more
        report = publish(rewritten, path, options, source.paths, progress, approve)
    if options.external_data and report.data_path is None:
        found.append(notices.no_effect("`external_data`", "it has no weight of over 1 KiB"))
    return replace(report, seconds=time.perf_counter() - started, notices=found + report.notices)


def build_in_memory(
    source: OpenModel, options: Options, progress: Progress, owner: object, refine: Refine | None = None
) -> "tuple[onnx_ir.Model, list[str]]":
    """Converts a source to a checked model and its notices. The model's weights keep `owner` alive."""
    from mil2onnx.output.in_memory import to_ir  # onnx_ir is slow to import.

    options.require_plain_file("to_model")
    if options.external_data is not None:
        raise Mil2OnnxError("to_model writes no file: give external_data to onnx_ir.save instead")
    with system_errors():
        progress("Converting", 0, 1)
        rewritten = rewrite(source, options)
        found = _notices(source, options, [rewritten])
        rewritten, more = refine(rewritten) if refine else (rewritten, [])
        progress("Checking", 0, 1)
        return to_ir(rewritten.graph, rewritten.interface, owner), found + more


def rewrite(source: OpenModel, options: Options) -> targets.Rewritten:
    """One function's graph as the target wants it."""
    lowered = lower(source, options)
    return targets.rewrite_for_target(lowered.graph, lowered.interface, options)


def lower(source: OpenModel, options: Options) -> Lowered:
    """One function's graph before any rewrite. The source keeps it, as several targets may start from it."""
    targets.check_options(options)
    function, precision = source.model.choose_function(options.function), targets.precision_of(options)
    key = replace(options.for_reference(), function=function, precision=precision).cache_key
    shapes, lowered = source.lowerings.get((key, bool(options.call_shapes)), (None, None))
    if not isinstance(lowered, Lowered) or shapes != options.call_shapes:
        with system_errors():
            lowered = lower_with_batch(source.model, function, options, precision)
        functions = tuple(_default_first(source)) if len(source.model.functions) > 1 else ()
        lowered = replace(lowered, interface=replace(lowered.interface, functions=functions))
        # A session may meet any number of shapes, so only the latest are kept.
        source.lowerings[key, bool(options.call_shapes)] = options.call_shapes, lowered
    return lowered


def _default_first(source: OpenModel) -> list[str]:
    return sorted(source.model.functions, key=lambda name: name != source.model.default_function)


def _functions_by_file(source: OpenModel, options: Options, name: str) -> dict[str, str]:
    if not options.all_functions:
        return {name: source.model.choose_function(options.function)}
    options.require_plain_file("`all_functions`")
    return file_names(name.removesuffix(".onnx"), _default_first(source), ".onnx")


def _notices(source: OpenModel, options: Options, functions: list[targets.Rewritten]) -> list[str]:
    found = [*source.model.notices, *notices.about_other_functions(source.model, options)]
    idle = []
    for each in functions:
        own = replace(options, function=each.interface.function, all_functions=False)
        lowered = lower(source, own)
        found += lowered.notices + notices.about_storage(each)
        found += notices.about_uncalibrated(each.graph, options)
        found += notices.about_the_cpu_target(own, each, partial(rewrite, source))
        found += notices.about_expanded_weights(own, lowered, each, partial(rewrite, source))
        idle.append(notices.idle_options(own, source.model, lowered, each, partial(rewrite, source)))
    found += [notice for notice in idle[0] if all(notice in others for others in idle)]
    if any(each.interface.synthetic_weights for each in functions):
        found.append(SYNTHETIC_WARNING)
    return list(dict.fromkeys(found))
