import os

import hypothesis
import pytest

from mil2onnx.opsets import registry
from tests.missing_references import *  # noqa: F403 (hooks)
from tests.stand_in import fake  # noqa: F401 (a fixture)

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The tests need no network, and report to nobody.

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
hypothesis.settings.register_profile("thorough", max_examples=400, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MIL2ONNX_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def own_registry():
    """Forgets the lowerings that a test registers."""
    before = set(registry.LOWERINGS)
    yield
    for op in registry.LOWERINGS.keys() - before:
        del registry.LOWERINGS[op]
