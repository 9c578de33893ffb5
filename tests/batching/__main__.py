"""`python -m tests.batching --count N --seed S` checks the batches with the seeds S to S + N - 1."""

import sys

import click
import torch

from tests.batching.random_batches import BatchingWorker, random_batch_case
from tests.differential.checking import fault_of
from tests.differential.shrinking import shrink
from tests.differential.worker import Worker


@click.command(help=__doc__)
@click.option("--count", default=1000, show_default=True)
@click.option("--seed", "first", default=0, show_default=True)
def main(count, first):
    torch.set_num_threads(1)
    failures = 0
    with Worker() as plain:
        worker = BatchingWorker(plain)
        for seed in range(first, first + count):
            case = random_batch_case(seed)
            if fault := fault_of(case, worker):
                failures += 1
                case, fault = shrink(case, fault, worker)
                print(f"seed {seed}: {fault.kind}: {fault.detail}\n{case.options}")
                print(case.text(), flush=True)
            if (seed + 1 - first) % 250 == 0:
                print(f"{seed + 1 - first} checked", file=sys.stderr)
    print(f"{failures} of {count} programs failed")
    sys.exit(1 if failures else 0)


main()
