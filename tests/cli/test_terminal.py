import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from mil2onnx.cli import main
from tests.examples import example

COMMAND = [sys.executable, "-m", "mil2onnx"]


def on_a_terminal(*arguments, **environment):
    pty = pytest.importorskip("pty", reason="there are no pseudo-terminals on Windows")
    ours, theirs = pty.openpty()
    settings = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=theirs, env=settings):
        os.close(theirs)
        shown = b""
        try:
            while part := os.read(ours, 4096):
                shown += part
        except OSError:  # How Linux says that the other side has closed.
            pass
    os.close(ours)
    return shown.decode()


def test_progress_shows_on_a_terminal_only(tmp_path):
    arguments = "convert", example("joint"), "-o", tmp_path
    assert "Checking" in on_a_terminal(*arguments)
    assert subprocess.run([*COMMAND, *arguments], capture_output=True).stderr == b""


def test_no_color():
    assert "\x1b[31m" in on_a_terminal("inspect", "none")
    assert "\x1b" not in on_a_terminal("inspect", "none", NO_COLOR="1")


def test_shell_completion():
    words = {
        "_MIL2ONNX_COMPLETE": "bash_complete",
        "COMP_WORDS": "mil2onnx convert --target c",
        "COMP_CWORD": "3",
    }
    assert CliRunner().invoke(main, env=words, prog_name="mil2onnx").stdout.split() == [
        "plain,cpu",
        "plain,cuda",
        "plain,coreml",
    ]
