"""A build together with the options that run the model: `tune` and `calibrate`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from mil2onnx.options import Options, PathLike, Progress

if TYPE_CHECKING:
    from mil2onnx.build import Refine
    from mil2onnx.output.publishing import Report
    from mil2onnx.sources.opening import OpenModel


def convert(
    source: OpenModel,
    options: Options,
    output: PathLike | None,
    progress: Progress,
    approve: Callable[[list[Path]], None] | None = None,
) -> Report:
    """Builds a source's files. `approve` sees them before they are put in place, and may raise."""
    from mil2onnx.build import build

    options, notices = with_fastest_rules(source, options, progress)
    report = build(source, options, output, progress, approve, calibration(source, options, progress))
    return replace(report, notices=report.notices + notices)


def calibration(source: OpenModel, options: Options, progress: Progress) -> Refine | None:
    """What `calibrate` does to each function before it is written, if it is set."""
    if options.calibrate is None:
        return None
    from mil2onnx.evaluation.quantization import calibrated

    return partial(calibrated, source, options, progress)


def with_fastest_rules(source: OpenModel, options: Options, progress: Progress) -> tuple[Options, list[str]]:
    """The options with the rules that `tune` chooses, if it is set, and a notice of what it chose."""
    if not options.tune:
        return options, []
    from mil2onnx.evaluation.tuning import rules_that_lose

    losers, notice = rules_that_lose(source, options, progress)
    return replace(options, without=(*options.without, *losers)), [notice]
