"""Times a model on the CPU without each speed rule that changes it, to show which of them pay.

python -m benchmarks.rules SOURCE [--inputs FILE.npz] [--threads N]

Rules for padding and caches pay only on inputs that leave something unused, so give real ones.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import mil2onnx
from benchmarks.turns import take_turns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("--inputs", type=Path, help="Default: made-up ones.")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=21)
    given = parser.parse_args()
    opened = partial(mil2onnx.Session, given.source, "cpu", threads=given.threads)
    whole = opened()
    inputs = whole.random_inputs(given=dict(np.load(given.inputs)) if given.inputs else None)
    print("| Rule | Speed-up |\n| --- | --- |")
    for name in (rule.name for rule in mil2onnx.rules() if rule.purpose == "speed" and "cpu" in rule.targets):
        with warnings.catch_warnings(record=True, action="always") as caught, opened(without=[name]) as other:
            if not any(f"{name} has no effect" in str(each.message) for each in caught):
                runners = {"with": partial(whole.run, inputs), "without": partial(other.run, inputs)}
                times = take_turns(runners, given.rounds)
                print(f"| {name} | {times['without'] / times['with']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
