"""Seeds for fuzzing the readers of classic, Create ML and compiled models: what their tests write."""

import tempfile
from pathlib import Path
from unittest import mock

import pytest

from scripts.fuzz_targets import EspressoTarget, TreesTarget
from tests import specifications

_TESTS = Path(__file__).parents[1] / "tests"
_LARGEST = 1 << 13  # Bytes. Larger models only slow the fuzzer down.


def classic_models() -> list[bytes]:
    return _specifications("classic")


def create_ml_models() -> list[bytes]:
    return _specifications("readers/test_create_ml.py")


def _specifications(tests: str) -> list[bytes]:
    with mock.patch.object(specifications, "message", wraps=specifications.message) as written:
        pytest.main(["-q", str(_TESTS / tests)])
    models = (specifications.message(*call.args).SerializeToString() for call in written.call_args_list)
    return [data for data in models if len(data) <= _LARGEST]


def compiled_trees() -> list[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        pytest.main(["-q", f"--basetemp={folder}/tests", str(_TESTS / "classic/test_compiled_trees.py")])
        return [TreesTarget.joined(table.parent) for table in Path(folder).rglob("_B0000.DAT")]


def compiled_networks() -> list[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        pytest.main(["-q", f"--basetemp={folder}/tests", *map(str, _TESTS.glob("readers/test_espresso*.py"))])
        models = [net.parent for net in Path(folder).rglob("model.espresso.net")]
        return [
            EspressoTarget.joined(model, has_weights) for model in models for has_weights in (True, False)
        ]
