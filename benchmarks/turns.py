"""Times several runners in turns, which spreads a busy machine's noise over all alike."""

import itertools
import statistics
import time
from collections.abc import Callable

Runners = dict[str, Callable[[], object]]


def take_turns(runners: Runners, rounds: int) -> dict[str, float]:
    """Each runner's median in milliseconds, after a turn that warms it up."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _, (name, runner) in itertools.product(range(rounds + 1), runners.items()):
        time.sleep(0.05)  # The last runner's threads spin for a while.
        started = time.perf_counter()
        runner()
        times[name].append((time.perf_counter() - started) * 1000)
    return {name: statistics.median(values[1:]) for name, values in times.items()}
