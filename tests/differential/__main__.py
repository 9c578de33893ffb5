"""`python -m tests.differential --count N --seed S` checks the models with the seeds S to S + N - 1."""

import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch

from tests.differential.checking import fault_of
from tests.differential.engines import ENGINES, SkippedError
from tests.differential.families import FAMILIES
from tests.differential.generation import family_of, random_case
from tests.differential.shrinking import shrink
from tests.differential.worker import Worker, write_model

_MOVES = {move.__name__: move for family in FAMILIES.values() for move in family.moves}


def _report(seed, name, case, fault, worker):
    print(f"seed {seed} ({name}, {case.engine}): {fault.kind}: {fault.detail}\n{case.options}")
    if case.engine == "plain":
        unoptimized = fault_of(replace(case, engine="unoptimized"), worker)
        print(f"with the optimiser off: {unoptimized.kind if unoptimized else 'right'}")
    for run in case.runs:
        print(f"run {run}:", {name: list(x.shape) for name, x in case.onnx_feeds(run).items()})
    print(case.text(), flush=True)


def _save(folder, case):
    write_model(folder, case.files())
    for run in case.runs:
        np.savez(folder / f"inputs{run}.npz", **case.onnx_feeds(run))
        np.savez(folder / f"expected{run}.npz", **case.onnx_outputs(case.exact[run]))


def _listed(counts):
    return ", ".join(f"{name} {count}" for name, count in counts.most_common())


@click.command(help=__doc__)
@click.option("--count", default=1000, show_default=True)
@click.option("--seed", "first", default=0, show_default=True)
@click.option("--family", "only", type=click.Choice(FAMILIES), help="Make only this kind of model.")
@click.option("--engine", type=click.Choice(ENGINES), help="Run every model this way.")
@click.option(
    "--move", "moves", multiple=True, type=click.Choice(_MOVES), help="Use only these, in --family."
)
@click.option("--shrink/--no-shrink", "shrinks", default=True, help="Cut down each model that fails.")
@click.option("--save", type=click.Path(path_type=Path), help="A folder for the models that fail.")
def main(count, first, only, engine, moves, shrinks, save):
    if not {_MOVES[name] for name in moves} <= set(FAMILIES[only].moves if only else ()):
        raise click.UsageError("--move needs the --family that has that move")
    torch.set_num_threads(1)
    started, failures = time.perf_counter(), 0
    families, engines, skipped = Counter(), Counter(), Counter()
    with Worker() as worker:
        for seed in range(first, first + count):
            if seed > first and (seed - first) % 1000 == 0:
                print(f"{seed - first} checked", file=sys.stderr)
            name = only or family_of(seed)
            family = replace(FAMILIES[name], moves=[_MOVES[move] for move in moves] or FAMILIES[name].moves)
            case = random_case(seed, family, engine)
            try:
                fault = fault_of(case, worker)
            except SkippedError:
                skipped[case.engine] += 1
                continue
            families[name] += 1
            engines[case.engine] += 1
            if fault:
                failures += 1
                case, fault = shrink(case, fault, worker) if shrinks else (case, fault)
                _report(seed, name, case, fault, worker)
                if save:
                    _save(save / str(seed), case)
    print(
        f"families: {_listed(families)}\nengines: {_listed(engines)}\nskipped: {_listed(skipped) or 'none'}"
    )
    print(f"{failures} of {families.total()} models failed ({time.perf_counter() - started:.0f} s)")
    sys.exit(1 if failures else 0)


main()
