"""`--tune`: times the rules that pay on some processors and lose on others, on this machine and model."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mil2onnx import targets
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface
from mil2onnx.options import Options, Progress
from mil2onnx.runtime import providers, random_inputs
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.onnx_file import OnnxFile, narrowed
from mil2onnx.runtime.providers import Provider, RunSettings
from mil2onnx.runtime.state_buffers import StateBuffers

if TYPE_CHECKING:
    from mil2onnx.conversion import Conversion

_LEAST_TURNS, _MOST_TURNS, _SECONDS = 5, 200, 2.0  # For each pair of variants.
_LEAST_GAIN = 1.03  # A smaller difference is as likely to be noise.

Call = Callable[[], object]


def fastest_options(conversion: Conversion, options: Options, progress: Progress) -> tuple[Options, str]:
    """The options with the rules that lose switched off, and a notice of what was measured."""
    best = replace(options, tune=False)
    all_on = _ops(conversion, best)
    groups = [
        g for g in targets.find(options.target).tunable if _ops(conversion, _without(best, g)) != all_on
    ]
    if not groups:
        return best, f"--tune has no effect: the {options.target} target has no rule to time on this model"
    provider = providers.for_target(options.target)
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="mil2onnx-", ignore_cleanup_errors=True) as folder:
        champion = _loaded(conversion, best, provider, Path(folder, "all.onnx"))
        for index, group in enumerate(groups):
            progress("Tuning", index, len(groups))
            challenger = _loaded(conversion, _without(best, group), provider, Path(folder, f"{index}.onnx"))
            with_rules, without_rules = race(champion, challenger)
            is_dropped = with_rules > without_rules * _LEAST_GAIN
            if is_dropped:
                best, champion = _without(best, group), challenger
            times = f"{with_rules:.3g} ms with, {without_rules:.3g} ms without"
            outcomes.append(f"{'dropped' if is_dropped else 'kept'} {', '.join(group)} ({times})")
    return best, f"--tune {'; '.join(outcomes)}"


def race(first: Call, second: Call) -> tuple[float, float]:
    """The median milliseconds of each. They take turns, so that a busy spell slows both."""
    calls, started = (first, second), time.perf_counter()
    times: tuple[list[float], list[float]] = [], []
    for turn in range(_MOST_TURNS):
        if turn > _LEAST_TURNS and time.perf_counter() - started > _SECONDS:
            break
        for call, taken in zip(calls, times):
            before = time.perf_counter()
            call()
            taken.append(1000 * (time.perf_counter() - before))
    return statistics.median(times[0][1:]), statistics.median(times[1][1:])  # The first call warms up.


def _without(options: Options, rules: Sequence[str]) -> Options:
    return replace(options, without=(*options.without, *rules))


def _ops(conversion: Conversion, options: Options) -> Counter[str]:
    return Counter(node.op for node in conversion.tuned(options)[0].walk())


def _loaded(conversion: Conversion, options: Options, provider: Provider, path: Path) -> Call:
    file = OnnxFile.at(conversion.write(path, options, is_trial=True).path)
    engine, state = Engine(file, provider, RunSettings(ep=provider.name)), StateBuffers(file.interface.states)
    feeds = random_inputs.completed(_as_mostly_run(file.interface), None, seed=0)

    def call() -> object:
        try:
            return engine.run(feeds, state)
        except Mil2OnnxError as error:
            raise Mil2OnnxError(f"--tune runs the model on made-up inputs, and {error}") from error

    return call


def _as_mostly_run(interface: Interface) -> Interface:
    """A model with state mostly takes one token at a time, whatever its default shapes are."""
    if not interface.states:
        return interface
    smallest = {
        port.name: [max(low, 1) for low, _ in port.flexible.ranges]
        for port in interface.inputs
        if port.flexible.ranges
    }
    return narrowed(interface, smallest)
