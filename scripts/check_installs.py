"""Installs the last commit in every way that we offer, each in a clean environment, and uses it.

    python -m scripts.check_installs [PYTHON...]

The wheel, the sdist, a git URL and the lowest dependency versions use this Python. The wheel is also
tried on each PYTHON.
"""

import configparser
import sys
import tempfile
import zipfile
from pathlib import Path

from scripts.environments import CHECKOUT, call, environment_with

NEEDLESS = (
    "import importlib.util as u; assert not any(map(u.find_spec, ['torch', 'coremltools', 'cli', 'opsets']))"
)
HAS_CUDA = "import onnxruntime; assert 'CUDAExecutionProvider' in onnxruntime.get_available_providers()"


def use(commands: Path, folder: Path) -> None:
    call(commands / "python", "-c", NEEDLESS, cwd=folder)
    call(commands / "python", "-m", "mil2onnx", "--version", cwd=folder)
    for model in sorted(CHECKOUT.glob("models/*.ml*")):
        inputs, expected = (
            CHECKOUT / f"models/cases/{model.stem}.{part}.npz" for part in ("inputs", "expected")
        )
        call(commands / "mil2onnx", "convert", model, "-o", "model.onnx", cwd=folder)
        call(commands / "mil2onnx", "run", "model.onnx", "--inputs", inputs, cwd=folder)
        call(commands / "mil2onnx", "verify", model, "--inputs", inputs, "--expected", expected, cwd=folder)
    call(commands / "mil2onnx", "selftest", cwd=folder)
    call(commands / "mil2onnx", "bench", "model.onnx", "--runs", "2", cwd=folder)


def check_contents(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"mil2onnx"}
    assert "mil2onnx/py.typed" in names


def check_beside_gpu_build(clone: Path) -> None:
    """An install from the source leaves onnxruntime-gpu alone. It needs no GPU."""
    with tempfile.TemporaryDirectory() as folder:
        python = environment_with(sys.executable, Path(folder), "onnxruntime-gpu") / "python"
        for form in ([clone], ["-e", clone]):
            call(python, "-m", "pip", "install", "-q", *form)
            call(python, "-m", "pip", "check")
            call(python, "-c", HAS_CUDA)


def main(*pythons: str) -> None:
    settings = configparser.ConfigParser()
    settings.read(CHECKOUT / "setup.cfg")
    lowest = settings["options"]["install_requires"].replace(">=", "==").strip().splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        call("git", "clone", CHECKOUT, top / "clone")
        call(sys.executable, "-m", "build", "--outdir", top, top / "clone", cwd=top)
        (wheel,), (sdist,) = top.glob("*.whl"), top.glob("*.tar.gz")
        check_contents(wheel)
        ways: dict[str, tuple[str, list[str | Path]]] = {
            "wheel": (sys.executable, [wheel]),
            "sdist": (sys.executable, [sdist]),
            "git URL": (sys.executable, [f"git+{CHECKOUT.as_uri()}"]),
            f"lowest versions ({' '.join(lowest)})": (sys.executable, [wheel, *lowest]),
            **{call(python, "--version").strip(): (python, [wheel]) for python in pythons},
        }
        for name, (python, requirements) in ways.items():
            with tempfile.TemporaryDirectory() as folder:
                use(environment_with(python, Path(folder, "environment"), *requirements), Path(folder))
            print(f"ok  {name}", flush=True)
        if sys.platform != "darwin":
            check_beside_gpu_build(top / "clone")
            print("ok  beside onnxruntime-gpu")


if __name__ == "__main__":
    main(*sys.argv[1:])
