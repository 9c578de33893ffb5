"""Runs the portable files of the example models in onnxruntime-web under Node, and in an old ONNX Runtime.

    python -m scripts.check_downstream [VERSION [PYTHON]]

VERSION defaults to 1.15.0, the oldest with a wheel for Python 3.11. 1.14.0, the first with opset 18,
needs a PYTHON of 3.10 or older.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import mil2onnx
from mil2onnx.evaluation.comparison import compare
from mil2onnx.interface import STATE_SUFFIX
from mil2onnx.mil.types import Array
from mil2onnx.runtime.feeds import fit_all
from scripts.environments import CHECKOUT, call, environment_with

FLOOR_DB = 100
RUN_IN_PYTHON = """
import json, sys, numpy, onnxruntime
for name in sys.argv[1:]:
    session = onnxruntime.InferenceSession(name + ".onnx", providers=["CPUExecutionProvider"])
    outputs = zip(session.get_outputs(), session.run(None, dict(numpy.load(name + ".npz"))))
    with open(name + ".outputs.json", "w") as file:
        json.dump({port.name: {"shape": y.shape, "values": y.ravel().tolist()} for port, y in outputs}, file)
print(onnxruntime.__version__)
"""


def prepare(model: Path, folder: Path) -> dict[str, Array]:
    """Writes the model and its inputs, with state from one call, and returns what this runtime gives."""
    session = mil2onnx.Session(mil2onnx.convert(model, folder).path, "cpu")
    feeds = fit_all(session.interface, dict(np.load(CHECKOUT / f"models/cases/{model.stem}.inputs.npz")))
    session.run(feeds)
    given = feeds | session.get_state()
    np.savez(folder / f"{model.stem}.npz", **given)
    described = {
        k: {"dtype": x.dtype.name, "shape": x.shape, "bytes": list(x.tobytes())} for k, x in given.items()
    }
    (folder / f"{model.stem}.inputs.json").write_text(json.dumps(described))
    return session.run(feeds) | {name + STATE_SUFFIX: x for name, x in session.get_state().items()}


def agrees(runtime: str, expected: dict[str, dict[str, Array]], folder: Path) -> bool:
    results = []
    for model, outputs in expected.items():
        path = folder / f"{model}.outputs.json"
        actual = json.loads(path.read_text())
        path.unlink()
        for name, want in outputs.items():
            got = np.array(actual[name]["values"]).astype(want.dtype).reshape(actual[name]["shape"])
            results.append(compare(f"{model}/{name}", got, want, FLOOR_DB))
    worst = min(each.snr_db for each in results if each.snr_db is not None)
    failed = [each for each in results if not each.passed]
    print(f"{runtime}: {len(results)} outputs, worst {worst:.0f} dB", *failed, sep="\n")
    return not failed


def main(version: str = "1.15.0", python: str = sys.executable) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        expected = {model.stem: prepare(model, folder) for model in sorted(CHECKOUT.glob("models/*.ml*"))}
        call(shutil.which("npm") or "npm", "install", "--prefix", folder, "onnxruntime-web")
        script = shutil.copy(CHECKOUT / "scripts/run_on_web.mjs", folder)
        on_web = agrees(
            f"onnxruntime-web {call('node', script, *expected, cwd=folder).strip()}", expected, folder
        )
        old = environment_with(python, folder / "old", f"onnxruntime=={version}", "numpy<2") / "python"
        on_old = agrees(
            f"ONNX Runtime {call(old, '-c', RUN_IN_PYTHON, *expected, cwd=folder).strip()}", expected, folder
        )
    return 0 if on_web and on_old else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
