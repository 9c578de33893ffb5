"""Installs each runtime in a folder of its own, and runs cases in it."""

import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scripts.downstream.cases import Case
from scripts.environments import call, environment_with

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Runtime:
    key: str
    title: str
    command: Sequence[str | Path]  # The folders of the cases follow it.
    folder: Path
    target: str = "portable"  # Of the files that it is given.

    def run(self, cases: Sequence[Case]) -> None:
        """Leaves a result in each case's folder. A crash is the error of the case that was running."""
        for case in cases:
            case.convert_again(self.target)
            case.result_path.unlink(missing_ok=True)
        waiting = list(cases)
        while waiting:
            command = [*self.command, *(case.folder for case in waiting)]
            done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=False)
            waiting = [case for case in waiting if not case.result_path.exists()]
            if waiting:
                error = f"exit status {done.returncode}: {done.stderr[-300:]}"
                waiting.pop(0).result_path.write_text(json.dumps({"error": error}))


def _in_python(key: str, title: str, package: str, python: str, folder: Path, *pip_arguments: str) -> Runtime:
    interpreter = environment_with(python, folder / key, *pip_arguments) / "python"
    version = call(interpreter, "-c", f"import importlib.metadata as m; print(m.version('{package}'))")
    return Runtime(key, f"{title} {version.strip()}", [interpreter, _HERE / "run_in_python.py", key], folder)


def onnxruntime(folder: Path, version: str, python: str) -> Runtime:
    requirements = f"onnxruntime=={version}", "numpy<2"
    return _in_python("onnxruntime", "ONNX Runtime", "onnxruntime", python, folder, *requirements)


def openvino(folder: Path) -> Runtime:
    # Its only other dependency sends usage statistics, and it works without that.
    requirements = "--no-deps", "openvino", "numpy"
    return _in_python("openvino", "OpenVINO", "openvino", sys.executable, folder, *requirements)


def opencv(folder: Path) -> Runtime:
    package = "opencv-python-headless"
    return _in_python("opencv", "OpenCV", package, sys.executable, folder, package)


def browser(folder: Path, chromium: str) -> Runtime:
    npm = shutil.which("npm") or "npm"
    call(npm, "install", "--ignore-scripts", "--prefix", folder, "onnxruntime-web", "playwright-core")
    version = json.loads((folder / "node_modules/onnxruntime-web/package.json").read_text())["version"]
    title = f"onnxruntime-web {version} in {' '.join(call(chromium, '--version').split()[:2])}"
    script = shutil.copy(_HERE / "run_in_browser.mjs", folder)
    return Runtime("browser", title, ["node", script, chromium], folder)
