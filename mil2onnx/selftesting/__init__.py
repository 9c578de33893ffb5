"""`selftest`: runs the bundled examples on each provider, and compares them with stored results."""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mil2onnx.errors import printable, system_errors, warn
from mil2onnx.options import PRECISIONS, Progress
from mil2onnx.runtime import providers
from mil2onnx.runtime.providers import Provider, builds
from mil2onnx.selftesting import examples
from mil2onnx.selftesting.machine import Machine, this_machine
from mil2onnx.selftesting.trials import Trial

# For all of a provider's examples, which take seconds. A driver that hangs must not cost the report.
_MOST_SECONDS = 900


@dataclass(frozen=True, kw_only=True)
class ProviderTest:
    provider: str
    passed: bool | None  # None if it cannot start, and neither the user nor `auto` asks for it.
    problem: str | None  # Why it cannot start.
    trials: list[Trial]


@dataclass(frozen=True, kw_only=True)
class SelfTest:
    passed: bool
    machine: Machine
    providers: list[ProviderTest]


def selftest(eps: Sequence[str], progress: Progress) -> SelfTest:
    named = [providers.candidates(ep)[0] for ep in eps]
    found = named or [providers.find(each.name) for each in providers.summaries() if each.present]
    chosen = {provider.name: provider for provider in found}.values()
    for provider in chosen:
        provider.require_present()
    if clash := builds.clash(builds.GPU):
        warn(clash)
    tests = []
    with system_errors(), tempfile.TemporaryDirectory(prefix="mil2onnx-") as folder:
        with zipfile.ZipFile(examples.ARCHIVE) as archive:
            archive.extractall(folder)
        for index, provider in enumerate(chosen):
            progress(f"Testing {provider.name}", index, len(chosen))
            is_needed = bool(named) or provider in providers.automatic()
            tests.append(_test(provider, Path(folder), is_needed))
    passed = all(test.passed is not False for test in tests)
    return SelfTest(passed=passed, machine=this_machine(), providers=tests)


def _test(provider: Provider, folder: Path, is_needed: bool) -> ProviderTest:
    """Runs every trial on a provider. A crash fails its trial, and a new process goes on with the next."""
    planned = [(example, precision) for example in examples.NAMES for precision in PRECISIONS]
    trials: list[Trial] = []
    while rest := planned[len(trials) :]:
        done, ending = _in_a_process(provider, folder, rest)
        trials += done
        if len(done) < len(rest):
            trials.append(Trial.failed(*rest[len(done)], ending or f"no result in {_MOST_SECONDS} seconds"))
        if ending is None:
            break
    # An error that ends in the cure is about the machine. TensorRT, for one, is listed without its libraries.
    if all((trial.problem or "").endswith(provider.cure()) for trial in trials):
        verdict = False if is_needed else None
        return ProviderTest(provider=provider.name, passed=verdict, problem=trials[0].problem, trials=[])
    passed = all(trial.passed for trial in trials)
    return ProviderTest(provider=provider.name, passed=passed, problem=None, trials=trials)


def _in_a_process(
    provider: Provider, folder: Path, planned: list[tuple[str, str]]
) -> tuple[list[Trial], str | None]:
    """The trials that finished, and how the process ended, which is None if it ran out of time."""
    results = folder / "trials.jsonl"
    results.write_bytes(b"")
    job = {"ep": provider.name, "folder": str(folder), "planned": planned, "results": str(results)}
    # -P: the current folder, which may be a download, is no place to import from.
    command = [sys.executable, "-P", "-c", "from mil2onnx.selftesting import trials; trials.main()"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MIL2ONNX_")}
    environment["MIL2ONNX_CACHE_DIR"] = str(folder / "cache")
    try:
        done = subprocess.run(
            command,
            input=json.dumps(job).encode(),
            env=environment,
            capture_output=True,
            timeout=_MOST_SECONDS,
            check=False,
        )
        last_words = printable(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        ending = f"the process ended with status {done.returncode}" + (last_words and f": {last_words}")
    except subprocess.TimeoutExpired:
        ending = None
    return [Trial(**json.loads(line)) for line in results.read_bytes().splitlines()], ending
