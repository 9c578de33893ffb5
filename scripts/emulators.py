"""A Python for Windows under wine, and one for Arm under QEMU, both from conda-forge."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.environments import call

PYTHON_VERSION = "3.12"
# QEMU's nearest processor to each. The instructions that it offers decide which kernels ONNX Runtime takes.
ARM_PROCESSORS = {
    "m1": "neoverse-n1",  # fp16 and dot products.
    "m2": "max,pauth=off,sme=off,sve=off",  # Also i8mm and bf16.
    "m4": "max,pauth=off,sme-default-vector-length=64,sve-default-vector-length=16",  # Also SME2.
}


class Emulator:
    site: Path  # Where its packages go.
    wheel_tags: tuple[str, ...]
    extra_packages: tuple[str, ...] = ()

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.environment = {name: value for name, value in os.environ.items() if "PYTHON" not in name}
        self.environment["ORT_DISABLE_TELEMETRY"] = "1"
        self.environment.pop("MIL2ONNX_CACHE_DIR", None)

    def set_up(self) -> None:
        """Fills the folder, which is empty."""
        raise NotImplementedError

    def start(self) -> list[str | Path]:
        """Readies the emulator, and returns the command of its Python."""
        raise NotImplementedError

    def _create(self, prefix: Path, platform: str, *packages: str) -> None:
        where = "--root-prefix", self.folder.parent / "mamba", "--prefix", prefix, "--platform", platform
        call(_program("micromamba"), "create", "--yes", "--channel", "conda-forge", *where, *packages)


class Wine(Emulator):
    wheel_tags = ("win_amd64",)
    extra_packages = ("colorama",)  # Required only on Windows, which this machine's pip does not see.

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._home = folder / "python"
        self.site = self._home / "Lib/site-packages"
        microsofts = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1,msvcp140_2"
        self.environment.pop("DISPLAY", None)
        self.environment |= {
            "WINEPREFIX": str(folder / "wine"),
            "WINEDEBUG": "-all",
            # Python's own C runtime goes before wine's. The rest would open windows or ask for downloads.
            "WINEDLLOVERRIDES": f"{microsofts}=n,b;mscoree,mshtml,winedbg.exe,winemenubuilder.exe=",
            "LC_ALL": "C.UTF-8",
        }

    def set_up(self) -> None:
        self._wine("winecfg", "-v", "win10")
        self._create(self._home, "win-64", f"python={PYTHON_VERSION}")
        shutil.rmtree(self._home / "lib", ignore_errors=True)  # wine would confuse it with Lib.
        # wine 8 lacks what these two call, and Python does without either.
        (self._home / "DLLs/_wmi.pyd").unlink()
        (self._home / "Lib/sitecustomize.py").write_text("import _winapi\n\ndel _winapi.CopyFile2\n")
        # Extensions in Rust, such as tokenizers, need a library that wine 8 lacks. An older one does its job.
        exports, library = self.folder / "random.def", self._home / "bcryptprimitives.dll"
        exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
        call(_program("ld"), "-m", "i386pep", "--shared", "--entry=0", "-o", library, exports)

    def start(self) -> list[str | Path]:
        self._wine("wineboot")  # Otherwise its services would inherit Python's pipes, and keep them open.
        return [_program("wine"), self._home / "python.exe"]

    def _wine(self, *command: str) -> None:
        nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        subprocess.run([_program("wine"), *command], env=self.environment, check=True, **nowhere)


class Qemu(Emulator):
    wheel_tags = ("manylinux2014_aarch64", *(f"manylinux_2_{glibc}_aarch64" for glibc in range(17, 29)))

    def __init__(self, folder: Path, processor: str) -> None:
        super().__init__(folder)
        self._home = folder / "python"
        self.site = self._home / f"lib/python{PYTHON_VERSION}/site-packages"
        self._launcher = self._home / "bin/python-under-qemu"
        self.environment |= {
            "QEMU_CPU": ARM_PROCESSORS[processor],
            "QEMU_LD_PREFIX": str(folder / "qemu/aarch64-conda-linux-gnu/sysroot"),
            "QEMU_SET_ENV": f"LD_LIBRARY_PATH={self._home / 'lib'}",
        }

    def set_up(self) -> None:
        self._create(self.folder / "qemu", "linux-64", "qemu-execve-aarch64>=10.1")  # The first with SME2.
        self._create(self._home, "linux-aarch64", f"python={PYTHON_VERSION}", "libstdcxx")
        # Python takes this script for its own program, so the processes that it starts are emulated too.
        self._launcher.write_text(
            '#!/bin/sh\nbin=$(dirname "$0")\n'
            'exec "$bin/../../qemu/bin/qemu-execve-aarch64" -0 "$0" "$bin/python3" "$@"\n'
        )
        self._launcher.chmod(0o755)

    def start(self) -> list[str | Path]:
        return [self._launcher]


def _program(name: str) -> str:
    return shutil.which(name) or sys.exit(f"this check needs {name}: install it, and put it on the PATH")
