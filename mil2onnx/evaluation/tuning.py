"""`tune`: times the rules that pay on some processors and lose on others, on this machine and model."""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mil2onnx import targets
from mil2onnx.build import build, rewrite
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.interface import Interface
from mil2onnx.options import Options, Progress, ProviderOptions
from mil2onnx.runtime import providers, random_inputs
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.onnx_file import OnnxFile, narrowed
from mil2onnx.runtime.providers import Provider
from mil2onnx.runtime.state_buffers import StateBuffers
from mil2onnx.sources.opening import OpenModel

_LEAST_TURNS, _MOST_TURNS, _SECONDS = 5, 200, 2.0  # For each pair of variants.
_LEAST_GAIN = 1.03  # A smaller difference is as likely to be noise.

Call = Callable[[], object]


def rules_that_lose(source: OpenModel, options: Options, progress: Progress) -> tuple[list[str], str]:
    """The rules that the model is faster without, and a notice of what was measured."""
    # Functions that share their weights need the same rules, so the default one is timed for all.
    function = options.function or source.model.default_function or source.model.functions[0]
    best = replace(options, function=function, all_functions=False, given=frozenset())
    all_on = _ops(source, best)
    groups = [g for g in targets.find(options.target).tunable if _ops(source, _without(best, g)) != all_on]
    if not groups:
        return [], f"`tune` has no effect: the {options.target} target has no rule to time on this model"
    provider = providers.for_target(options.target)
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="mil2onnx-", ignore_cleanup_errors=True) as folder:
        champion = _loaded(source, best, provider, Path(folder, "all.onnx"))
        for index, group in enumerate(groups):
            progress("Tuning", index, len(groups))
            challenger = _loaded(source, _without(best, group), provider, Path(folder, f"{index}.onnx"))
            with_rules, without_rules = race(champion, challenger)
            is_dropped = with_rules > without_rules * _LEAST_GAIN
            if is_dropped:
                best, champion = _without(best, group), challenger
            times = f"{with_rules:.3g} ms with, {without_rules:.3g} ms without"
            outcomes.append(f"{'dropped' if is_dropped else 'kept'} {', '.join(group)} ({times})")
    return list(best.without[len(options.without) :]), f"`tune` {'; '.join(outcomes)}"


def race(first: Call, second: Call) -> tuple[float, float]:
    """Times two calls, and returns the median ms of each. They take turns, so a busy spell slows both."""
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


def _ops(source: OpenModel, options: Options) -> Counter[str]:
    return Counter(node.op for node in rewrite(source, options).graph.walk())


def _loaded(source: OpenModel, options: Options, provider: Provider, path: Path) -> Call:
    file = OnnxFile.at(build(source, options, path).path)
    engine, state = Engine(file, provider, ProviderOptions()), StateBuffers(file.interface.states)
    feeds = random_inputs.completed(_as_mostly_run(file.interface), None, seed=0)

    def call() -> object:
        try:
            return engine.run(feeds, state)
        except Mil2OnnxError as error:
            raise Mil2OnnxError(f"`tune` runs the model on made-up inputs, and {error}") from error

    return call


def _as_mostly_run(interface: Interface) -> Interface:
    """The interface at its usual shapes. With state that is one token, whatever the default shapes are."""
    if not interface.states:
        return interface
    smallest = {
        port.name: [max(low, 1) for low, _ in port.flexible.ranges]
        for port in interface.inputs
        if port.flexible.ranges
    }
    return narrowed(interface, smallest)
