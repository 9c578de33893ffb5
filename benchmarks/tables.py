"""Times the rows of a CSV through small tabular models, from the file to the outputs.

pip install -e ".[test]" && python -m benchmarks.tables [--rows N]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mil2onnx
from models import houses


def rows_a_second(model: Path, table: Path, rows: int) -> tuple[float, float]:
    """The best of three runs in a session, and of three whole commands that save a CSV."""
    session = mil2onnx.Session(model, "cpu")
    command = [sys.executable, "-m", "mil2onnx", "run", model, "--ep", "cpu", "--inputs", table]
    command += ["-o", table.with_name("out.csv")]

    def best(work) -> float:
        seconds = []
        for _ in range(3):
            started = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - started)
        return rows / min(seconds)

    return best(lambda: session.run(table)), best(
        lambda: subprocess.run(command, check=True, capture_output=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000)
    rows = parser.parse_args().rows
    print("| Model | `Session.run` | The command |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table = houses.write_table(folder / "houses.csv", rows)
        trees = houses.write_model(folder / "trees.mlmodel", trees=50, depth=5)
        models = {
            "From Core ML": trees,
            "Converted with `--batch any`": mil2onnx.convert(trees, folder / "any.onnx", batch="any").path,
            "Converted for one sample": mil2onnx.convert(trees, folder / "one.onnx").path,
        }
        for title, model in models.items():
            in_session, in_command = rows_a_second(model, table, rows)
            print(f"| {title} | {in_session:,.0f} | {in_command:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
