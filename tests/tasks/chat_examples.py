"""The tiny chat models that make_chat_models.py writes, and copies of them with other settings."""

import json
import shutil
from pathlib import Path

import pytest

from mil2onnx import Session

MODELS = Path(__file__).parent / "chat_models"
STATEFUL = MODELS / "stateful.mlpackage"
CONTEXT = 48


def with_tokenizer(folder, **config):
    """Puts the tokenizer in a folder, with changes to its configuration."""
    folder.mkdir(exist_ok=True)
    shutil.copy(MODELS / "tokenizer.json", folder)
    own = json.loads((MODELS / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(own | config))
    return folder


def chunks_in(folder):
    return with_tokenizer(shutil.copytree(MODELS / "chunks", folder / "chunks"))


@pytest.fixture(autouse=True)
def shared_cache(_own_cache, tmp_path_factory, monkeypatch):
    """Each model is converted once for all the tests."""
    monkeypatch.setenv("MIL2ONNX_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "chat-cache"))


@pytest.fixture
def calls(monkeypatch):
    """The function and the inputs of each call of a session."""
    found, run = [], Session.run

    def recorded(self, inputs, function=None):
        found.append((function, inputs))
        return run(self, inputs, function)

    monkeypatch.setattr(Session, "run", recorded)
    return found
