"""Times the rows of a CSV through a small tree model, from the file to the outputs, on one thread.

pip install -e . coremltools && python -m benchmarks.tables [--rows N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import mil2onnx
from models import houses


def least_seconds(work: Callable[[], object]) -> float:
    """The best of three, in the processor time of this process and its children."""
    seconds = []
    for _ in range(3):
        started = sum(os.times()[:4])
        work()
        seconds.append(sum(os.times()[:4]) - started)
    return min(seconds)


def print_row(title: str, model: Path, rows: int) -> None:
    table = houses.write_table(model.with_name("houses.csv"), rows)
    session = mil2onnx.Session(model, "cpu", threads=1)
    command = [sys.executable, "-m", "mil2onnx", "run", model, "--ep", "cpu", "--threads", "1"]
    command += ["--inputs", table, "-o", table.with_name("prices.csv")]
    in_session = least_seconds(lambda: session.run(table))
    in_command = least_seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    print(f"| {title} | {rows:,} | {rows / in_session:,.0f} | {rows / in_command:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000)
    rows = parser.parse_args().rows
    print("| Model | Rows | `Session.run` | The command |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for trees, depth in (20, 4), (100, 6):
            source = houses.write_model(Path(folder, f"{trees}.mlmodel"), trees, depth)
            print_row(f"{trees} trees of depth {depth}", source, rows)
        single = mil2onnx.convert(Path(folder, "20.mlmodel"), folder).path
        print_row("The 20 trees, converted without `--batch`", single, rows // 10)


if __name__ == "__main__":
    main()
