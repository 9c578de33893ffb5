"""`python -m tests.differential --count N --seed S` checks the programs with the seeds S to S + N - 1."""

import sys
import time
from pathlib import Path

import click
import numpy as np
import torch

from tests.differential.checking import fault_of
from tests.differential.generation import MOVES, random_case
from tests.differential.shrinking import shrink
from tests.differential.worker import Worker, write_model

_MOVES_BY_NAME = {move.__name__: move for move in MOVES}


def _report(seed, case, fault, worker):
    plain = fault_of(case, worker, optimizes=False)
    print(f"seed {seed}: {fault.kind}: {fault.detail}")
    print(f"{case.options}; with the optimiser off: {plain.kind if plain else 'right'}")
    for run in case.runs:
        print(f"run {run}:", {name: list(x.shape) for name, x in case.onnx_feeds(run).items()})
    print(case.files()[0], flush=True)


def _save(folder, case):
    write_model(folder, *case.files())
    for run in case.runs:
        np.savez(folder / f"inputs{run}.npz", **case.onnx_feeds(run))
        np.savez(
            folder / f"expected{run}.npz", **{name: case.exact[run].values[name] for name in case.outputs}
        )


@click.command(help=__doc__)
@click.option("--count", default=1000, show_default=True)
@click.option("--seed", "first", default=0, show_default=True)
@click.option("--move", "names", multiple=True, type=click.Choice(_MOVES_BY_NAME), help="Use only these.")
@click.option("--shrink/--no-shrink", "shrinks", default=True, help="Cut down each program that fails.")
@click.option("--save", type=click.Path(path_type=Path), help="A folder for the programs that fail.")
def main(count, first, names, shrinks, save):
    moves = [_MOVES_BY_NAME[name] for name in names] or MOVES
    torch.set_num_threads(1)
    started, failures, operations = time.perf_counter(), 0, 0
    with Worker() as worker:
        for seed in range(first, first + count):
            case = random_case(seed, moves)
            operations += len(list(case.body.walk()))
            if fault := fault_of(case, worker):
                failures += 1
                case, fault = shrink(case, fault, worker) if shrinks else (case, fault)
                _report(seed, case, fault, worker)
                if save:
                    _save(save / str(seed), case)
            if (seed + 1 - first) % 1000 == 0:
                print(f"{seed + 1 - first} checked", file=sys.stderr)
    seconds = time.perf_counter() - started
    print(f"{failures} of {count} programs failed ({operations} ops in all, {seconds:.0f} s)")
    sys.exit(1 if failures else 0)


main()
