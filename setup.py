"""Makes mil2onnx require the build of ONNX Runtime that the environment has. All else is in setup.cfg.

Every build installs the one folder `onnxruntime`, so requiring the CPU's would write over a GPU's.
"""

import configparser
import json
import os
import re
import subprocess
import sys
from pathlib import Path

DEFAULT = "onnxruntime"
_REQUIREMENT = re.compile(rf"^{DEFAULT}(?=>=([\d.]+))", re.MULTILINE)
_LIST_BUILDS = """
import importlib.metadata as m, json
print(json.dumps({name: m.version(name) for name in m.packages_distributions().get("onnxruntime", [])}))
"""


def installed_builds() -> dict[str, str]:
    """The version of each. pip hides the environment's packages from a build, but not from a new Python."""
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {name: value for name, value in os.environ.items() if name not in hiding}
    done = subprocess.run([sys.executable, "-c", _LIST_BUILDS], env=environment, capture_output=True)
    return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else {}


def chosen_build(oldest: str) -> str:
    if named := os.environ.get("MIL2ONNX_ONNXRUNTIME"):
        return named
    for name, version in sorted(installed_builds().items()):
        if name != DEFAULT:
            if _numbers(version) < _numbers(
                oldest
            ):  # pip would take the latest, which may need a new driver.
                sys.exit(
                    f"mil2onnx needs {name} {oldest} or later, and this environment has {version}: "
                    "upgrade it to a release that suits your driver, or use another environment"
                )
            return name
    return DEFAULT


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def requirements() -> dict[str, object]:
    """Those of setup.cfg, as arguments of `setup`."""
    settings = configparser.ConfigParser()
    settings.read(Path(__file__).with_name("setup.cfg"), encoding="utf-8")
    needed = settings["options"]["install_requires"]
    build = chosen_build(oldest=max(_REQUIREMENT.findall(needed), key=_numbers))

    def with_build(lines: str) -> list[str]:
        return _REQUIREMENT.sub(build, lines).strip().splitlines()

    extras = {name: with_build(lines) for name, lines in settings["options.extras_require"].items()}
    return {"install_requires": with_build(needed), "extras_require": extras}


if __name__ == "__main__":
    from setuptools import setup

    setup(**requirements())
