"""How conversion scales with weights and with ops, on Linux: python -m benchmarks.conversion [GIGABYTES]"""

import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from mil2onnx.readers.weights import ALIGNMENT, SENTINEL

WIDTH = 8192


def write_model(folder: Path, width: int, lines: list[str]) -> Path:
    """Line i takes x{i} and gives x{i + 1}."""
    (folder / "weights").mkdir(parents=True)
    body = "".join(f"tensor<fp16, [1, {width}]> x{i + 1} = {line};\n" for i, line in enumerate(lines))
    head = f"func main<ios18>(tensor<fp16, [1, {width}]> x0)"
    text = f"program(1.3)\n{{\n{head} {{\n{body}}} -> (x{len(lines)});\n}}\n"
    (folder / "model.mil").write_text(text)
    return folder


def timed(*arguments: str | Path) -> tuple[float, float]:
    """Seconds, and the most megabytes held that are not a mapped file."""
    started, most = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-m", "mil2onnx", *arguments], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        memory = process.memory_info()
        most = max(most, memory.rss - memory.shared)
        time.sleep(0.005)
    if process.returncode:
        sys.exit(f"mil2onnx {arguments[0]} failed")
    return time.perf_counter() - started, most / 1e6


def many_weights(folder: Path, gigabytes: float) -> None:
    data = np.random.default_rng(0).standard_normal(WIDTH * WIDTH, np.float32).astype(np.float16).tobytes()
    offsets = [
        ALIGNMENT + i * (ALIGNMENT + len(data)) for i in range(round(gigabytes * 1e9 / len(data)) or 1)
    ]
    place = 'BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64({}))'
    blob = f"tensor<fp16, [{WIDTH}, {WIDTH}]>({place})"
    model = write_model(
        folder, WIDTH, [f"linear(x = x{i}, weight = {blob.format(at)})" for i, at in enumerate(offsets)]
    )
    with (model / "weights/weight.bin").open("wb") as file:
        file.write(struct.pack("<II", len(offsets), 2).ljust(ALIGNMENT, b"\0"))
        for offset in offsets:
            file.write(
                struct.pack("<IIQQ", SENTINEL, 1, len(data), offset + ALIGNMENT).ljust(ALIGNMENT, b"\0")
            )
            file.write(data)
    started = time.perf_counter()
    copy = shutil.copyfile(model / "weights/weight.bin", folder.with_name("copy"))
    copying = time.perf_counter() - started
    size = copy.stat().st_size / 1e9
    copy.unlink()
    seconds, memory = timed("convert", model, "-o", folder.with_suffix(".onnx"))
    print(f"| {size:.1f} GB of weights, copied in {copying:.1f} s | {seconds:.1f} | {memory:.0f} |")


def many_ops(folder: Path, count: int) -> None:
    calls = (
        "add(x = x{0}, y = fp16(0x1p-3))",
        "tanh(x = x{0})",
        "mul(x = x{0}, y = x0)",
        "softmax(x = x{0}, axis = int32(-1))",
    )
    lines = [f'{calls[i % 4].format(i)}[name = string("layers_{i}_cast_fp16")]' for i in range(count)]
    model = write_model(folder, 64, lines)
    seconds, memory = timed("convert", model, "-o", folder.with_suffix(".onnx"))
    size = (model / "model.mil").stat().st_size / 1e6
    print(f"| {count:,} ops, {size:.1f} MB of text | {seconds:.1f} | {memory:.0f} |")


def main(gigabytes: str = "5") -> None:
    print("| Work | Seconds | Memory beyond mapped files, MB |\n| --- | --- | --- |")
    print(f"| `mil2onnx --help` | {min(timed('--help')[0] for _ in range(5)):.2f} | |")
    with tempfile.TemporaryDirectory() as folder:
        for count in (10_000, 100_000):
            many_ops(Path(folder, f"ops{count}.mlmodelc"), count)
        many_weights(Path(folder, "weights.mlmodelc"), float(gigabytes))


if __name__ == "__main__":
    main(*sys.argv[1:])
