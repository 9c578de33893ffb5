"""Times a call with a batch beside as many calls of the model as it was exported.

pip install -e . -r models/requirements.txt && python -m benchmarks.batching [--ep NAME] [SOURCE...]

Without a source, it exports MiniLM and ResNet-50. The inputs are made up, in the model's default shapes.
"""

import argparse
from pathlib import Path

import numpy as np

import mil2onnx
from benchmarks.turns import take_turns
from benchmarks.workloads import exported
from models import recipes

SIZES = (1, 8, 32)


def gain(single: mil2onnx.Session, batched: mil2onnx.Session, size: int, rounds: int) -> float:
    """How many times as many samples a second the batch gives."""
    names = [port.name for port in batched.interface.inputs if port.shape[:1] == ("batch",)]
    shared = single.random_inputs()
    drawn = (single.random_inputs(seed) for seed in range(size))
    samples = [shared | {name: each[name][:1] for name in names} for each in drawn]
    batch = shared | {name: np.concatenate([sample[name] for sample in samples]) for name in names}
    times = take_turns(
        {"apart": lambda: [single.run(each) for each in samples], "together": lambda: batched.run(batch)},
        rounds,
    )
    return times["apart"] / times["together"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="*", type=Path, metavar="SOURCE")
    parser.add_argument("--ep", default="cpu")
    parser.add_argument("--threads", type=int, help="Default: one for each core.")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    sources = arguments.sources or [exported("minilm", recipes.minilm), exported("resnet", recipes.resnet)]
    print(f"| Model | Inputs of a sample | {' | '.join(f'Batch of {size}' for size in SIZES)} |")
    print(f"|{' --- |' * (len(SIZES) + 2)}")
    for source in sources:
        single, batched = (
            mil2onnx.Session(source, arguments.ep, threads=arguments.threads, batch=batch)
            for batch in (None, "any")
        )
        shapes = ", ".join(str(list(x.shape)) for x in single.random_inputs().values())
        gains = [f"{gain(single, batched, size, arguments.rounds):.2f}" for size in SIZES]
        print(f"| {source.stem} | {shapes} | {' | '.join(gains)} |", flush=True)


if __name__ == "__main__":
    main()
