"""Peak memory in bytes a weight, by storage form, on Linux: python -m benchmarks.memory [FORM ...]

Each figure is that of a new process, less that of the same command on a model with no weights.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

WIDTH, LAYERS = 2048, 24
COMMAND = [sys.executable, "-m", "mil2onnx"]
PLAIN_RUN = f"""
import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, {{"x0": numpy.ones((1, {WIDTH}), numpy.float16)}})
"""


def blob(dtype: str, *shape: int) -> str:
    """PLACE is filled in for each use. No such file exists, as the weights are synthetic."""
    return f'tensor<{dtype}, {list(shape)}>(BLOBFILE(path = string("weight.bin"), offset = uint64(PLACE)))'


def quantised(dtype: str, groups: int) -> str:
    data, scale = blob(dtype, WIDTH, WIDTH), blob("fp16", WIDTH, groups)
    return f"constexpr_blockwise_shift_scale(data = {data}, scale = {scale})"


def palette(bits: int) -> str:
    indices, table = blob(f"uint{bits}", WIDTH, WIDTH), blob("fp16", WIDTH // 16, 1, 2**bits, 1)
    return f"constexpr_lut_to_dense(indices = {indices}, lut = {table})"


def sparse() -> str:
    mask, values = blob("uint1", WIDTH, WIDTH), blob("fp16", WIDTH * WIDTH // 4)
    return f"constexpr_sparse_to_dense(mask = {mask}, nonzero_data = {values})"


FORMS = {
    "fp16": f"const()[val = {blob('fp16', WIDTH, WIDTH)}]",
    "int8": quantised("int8", 1),
    "int4": quantised("int4", WIDTH // 32),
    "palette4": palette(4),
    "palette6": palette(6),
    "sparse": sparse(),
}


def write_model(path: Path, form: str, layers: int) -> Path:
    row, lines = f"tensor<fp16, [1, {WIDTH}]>", []
    for layer in range(layers):
        weight = (
            FORMS[form].replace("PLACE", str(128 * layer + 64), 1).replace("PLACE", str(128 * layer + 128))
        )
        lines.append(f"tensor<fp16, [{WIDTH}, {WIDTH}]> w{layer} = {weight};")
        lines.append(f"{row} x{layer + 1} = linear(x = x{layer}, weight = w{layer});")
    body = "\n".join([*lines, f"{row} y = tanh(x = x{layers});"])
    path.write_text(f"program(1.3)\n{{\nfunc main<ios18>({row} x0) {{\n{body}\n}} -> (y);\n}}\n")
    return path


def peak_bytes(*command: str | Path) -> int:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: {' '.join(map(str, command))}")
    return usage.ru_maxrss * 1024


def peaks(model: Path) -> list[int]:
    found, file = [], model.with_suffix(".onnx")
    for options in ([], ["--keep-compressed"]):
        peak_bytes(*COMMAND, "convert", model, "-o", file, "--synthetic-weights", *options)
        found.append(peak_bytes(sys.executable, "-c", PLAIN_RUN, file))
    for options in ([], ["--quantize", "int8"]):
        run = [*COMMAND, "run", model, "--ep", "cpu", "--random-inputs", "--synthetic-weights", *options]
        peak_bytes(*run)  # This one converts, and fills the cache.
        found.append(peak_bytes(*run))
    return found


def measured(form: str, layers: int) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MIL2ONNX_CACHE_DIR"] = str(Path(folder, "cache"))
        return peaks(write_model(Path(folder, "model.mil"), form, layers))


def main(*forms: str) -> None:
    if unknown := set(forms) - FORMS.keys():
        sys.exit(f"there is no form {', '.join(unknown)}; choose from {', '.join(FORMS)}")
    print("| Form | Default file | `--keep-compressed` | `run` | `run --quantize int8` |")
    print("| --- | --- | --- | --- | --- |")
    bases = measured("fp16", 0)
    for form in forms or FORMS:
        figures = [(peak - base) / (LAYERS * WIDTH**2) for peak, base in zip(measured(form, LAYERS), bases)]
        print(f"| {form} | {' | '.join(f'{figure:.1f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
