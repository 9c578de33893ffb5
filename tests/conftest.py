import hypothesis
import pytest

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
hypothesis.settings.register_profile("thorough", max_examples=400, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MIL2ONNX_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
