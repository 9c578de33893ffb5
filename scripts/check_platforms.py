"""Installs the checkout as on Windows and on Arm, and runs `selftest` and the tests there.

    python -m scripts.check_platforms [--on windows|m1|m2|m4]... [--folder FOLDER] [PYTEST ARGUMENT...]

It needs x86-64 Linux, micromamba, wine and GNU ld. Tests that need torch or coremltools are skipped.
Emulating Arm is slow, so only a few tests run there unless you name some.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.emulators import ARM_PROCESSORS, PYTHON_VERSION, Emulator, Qemu, Wine
from scripts.environments import CHECKOUT, call

ARM_TESTS = [
    "tests/runtime/test_real_providers.py",
    "tests/runtime/test_in_place.py",
    "tests/test_quantize.py",
]
# pytest puts the checkout on the path. Imported first, the installed copy is the one that is tested.
PYTEST = "import sys, mil2onnx, pytest; sys.exit(pytest.main())"


def build_wheel(scratch: Path) -> Path:
    """From a copy, as setuptools leaves files in the folder that it builds."""
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in listed.split("\0"):
        if (CHECKOUT / name).is_file():
            (scratch / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, scratch / "source" / name)
    pip = "env", "MIL2ONNX_ONNXRUNTIME=onnxruntime", sys.executable, "-m", "pip"
    call(*pip, "wheel", "--no-deps", "--wheel-dir", scratch, scratch / "source")
    (wheel,) = scratch.glob("*.whl")
    return wheel


def install(emulator: Emulator, wheel: Path) -> None:
    """This machine's pip does it, as an emulated one is slow. The rest is kept until setup.cfg changes."""
    pip = [sys.executable, "-m", "pip", "install", "--upgrade", "--no-compile", "--target", emulator.site]
    pip += ["--only-binary=:all:", "--python-version", PYTHON_VERSION]
    pip += [f"--platform={tag}" for tag in emulator.wheel_tags]
    made_for, wanted = emulator.folder / "setup.cfg", (CHECKOUT / "setup.cfg").read_bytes()
    if made_for.exists() and made_for.read_bytes() == wanted:
        call(*pip, "--no-deps", wheel)
        return
    shutil.rmtree(emulator.folder, ignore_errors=True)
    emulator.folder.mkdir(parents=True)
    emulator.set_up()
    call(*pip, f"{wheel}[audio,heic,hub,video]", "hypothesis", "pytest", *emulator.extra_packages)
    made_for.write_bytes(wanted)


def passes(emulator: Emulator, *arguments: str) -> bool:
    """Runs its Python through pipes, as under wine it cannot start if a stream is a file."""
    with subprocess.Popen(
        [*emulator.start(), "-P", *arguments],
        cwd=CHECKOUT,
        env=emulator.environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        process.stdin.close()
        for line in process.stdout:
            print(line, end="", flush=True)
    return process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--on", action="append", choices=["windows", *ARM_PROCESSORS], help="Default: windows, m1."
    )
    parser.add_argument(
        "--folder", type=Path, default=CHECKOUT / ".venv-platforms", help="Keeps the emulators."
    )
    options, tests = parser.parse_known_args()
    folder, failed = options.folder.resolve(), []
    with tempfile.TemporaryDirectory() as scratch:
        wheel = build_wheel(Path(scratch))
        for name in options.on or ["windows", "m1"]:
            print(f"== {name}", flush=True)
            emulator = Wine(folder / "wine") if name == "windows" else Qemu(folder / "qemu", name)
            install(emulator, wheel)
            chosen = tests or ([] if name == "windows" else ARM_TESTS)
            if not passes(emulator, "-m", "mil2onnx", "selftest"):
                failed.append(f"selftest on {name}")
            if not passes(emulator, "-c", PYTEST, "-q", "-p", "no:cacheprovider", *chosen):
                failed.append(f"the tests on {name}")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
