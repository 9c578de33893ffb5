"""Times converted models beside what someone with the PyTorch source could run.

pip install -e . -r models/requirements.txt && python -m benchmarks.speed [--threads N] [--chart FILE]

OpenVINO joins in if it is installed; `pip install --no-deps openvino` leaves out its telemetry.
"""

import argparse
import importlib.util
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch

import mil2onnx
from benchmarks.turns import Runners, take_turns
from benchmarks.workloads import WORKLOADS, Workload

Row = dict[str, float]
COLUMNS = ("cpu", "portable", "PyTorch", "export on ONNX Runtime", "export on OpenVINO")
PEERS = COLUMNS[2:]


def time_workload(work: Workload, threads: int, rounds: int, with_peers: bool) -> Row:
    natural = work.unpadded or work.inputs
    feeds, peers_feeds = ({name: x.numpy() for name, x in each.items()} for each in (work.inputs, natural))
    with tempfile.TemporaryDirectory() as folder:
        sessions = {t: mil2onnx.Session(work.package, "cpu", target=t, threads=threads) for t in COLUMNS[:2]}
        runners: Runners = {name: partial(session.run, feeds) for name, session in sessions.items()}
        if with_peers:
            path = Path(folder, "export.onnx")
            torch.onnx.export(work.module, (), path, kwargs=natural, opset_version=18, verbose=False)
            runners[PEERS[0]] = partial(work.module, **natural)
            runners[PEERS[1]] = partial(mil2onnx.Session(path, "cpu", threads=threads).run, peers_feeds)
        if with_peers and importlib.util.find_spec("openvino"):
            import openvino

            settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
            runners[PEERS[2]] = partial(openvino.compile_model(path, "CPU", settings), peers_feeds)
        return take_turns(runners, rounds)


def speedup(row: Row) -> float:
    return min((row[peer] for peer in PEERS if peer in row), default=row["portable"]) / row["cpu"]


def draw(rows: dict[str, Row], path: Path) -> None:
    from matplotlib import pyplot

    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure, axes = pyplot.subplots(figsize=(7, 0.9 + 0.35 * len(rows)), layout="constrained")
        bars = axes.barh([title.replace("`", "") for title in rows], list(map(speedup, rows.values())))
        axes.bar_label(bars, fmt=" %.2f")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.set_xlabel("speed of --target cpu over the fastest peer")
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="Compare with portable alone.")
    parser.add_argument("--chart", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    how = arguments.threads, arguments.rounds, arguments.peers
    rows = {work.title: time_workload(work, *how) for work in (make() for make in WORKLOADS.values())}
    print(f"| Model | {' | '.join(COLUMNS)} | Speed-up |\n|{' --- |' * (len(COLUMNS) + 2)}")
    for title, row in rows.items():
        cells = [f"{row[column]:.0f}" if column in row else "" for column in COLUMNS]
        print(f"| {title} | {' | '.join(cells)} | {speedup(row):.2f} |")
    if arguments.chart:
        draw(rows, arguments.chart)


if __name__ == "__main__":
    main()
