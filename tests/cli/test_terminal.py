import os
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from mil2onnx.cli import main
from mil2onnx.cli.output import wrapped
from mil2onnx.cli.tables import table_lines
from tests.examples import copy_of, example

COMMAND = [sys.executable, "-m", "mil2onnx"]


def on_a_terminal(*arguments, **environment):
    pty = pytest.importorskip("pty", reason="there are no pseudo-terminals on Windows")
    ours, theirs = pty.openpty()
    settings = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
    with subprocess.Popen([*COMMAND, *arguments], stdout=theirs, stderr=theirs, env=settings):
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


def test_a_report_fits_80_columns_and_colours_its_verdict():
    shown = on_a_terminal("verify", example("embedder"), "--ep", "cpu", "--precision", "source")
    assert click.style("passed", fg="green", bold=True) in shown
    assert 70 < max(map(len, click.unstyle(shown).splitlines())) <= 80


@pytest.mark.parametrize(
    "whole",
    ["3.024 MiB", "[1, 3, 640, 640]", "'mil2onnx cache clear'", 'pip uninstall -y a && pip install "b[c,d]"'],
)
def test_lines_end_between_words_and_never_inside_what_is_read_as_one(whole):
    text = f"some words come first: {whole}; and some come after it"
    for width in range(10, len(text)):
        lines = wrapped(text, width).split("\n")
        assert " ".join(map(str.strip, lines)) == text
        assert all(len(line) <= width or line.strip() == f"{whole};" for line in lines)
        assert any(whole in line for line in lines)


def test_tables_line_up_wide_letters_and_figures():
    rows = [["\u6a21\u578b", "1.5 ms", "a"], ["x", "12.25 ms", "b"]]
    assert table_lines(rows, 80) == ["\u6a21\u578b    1.5 ms  a", "x     12.25 ms  b"]


def test_a_table_wraps_what_does_not_fit():
    rows = [["name", "word " * 10 + "end"], ["n", "short"]]
    assert table_lines(rows, 36) == [
        "name  " + "word " * 5 + "word",
        "      " + "word " * 4 + "end",
        "n     short",
    ]
    assert table_lines(rows, None)[0] == "name  " + rows[0][1]


def test_a_name_outside_the_stream_s_code_page_is_spelled_out(tmp_path):
    model = copy_of("joint", tmp_path).rename(tmp_path / "\u6a21.mlmodelc")
    settings = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([*COMMAND, "convert", model, "-o", tmp_path], capture_output=True, env=settings)
    assert (done.returncode, rb"\u6a21.onnx" in done.stdout) == (0, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
@pytest.mark.parametrize("arguments", [["--help"], ["cache", "dir", "--json"]])
def test_a_full_stream_is_a_plain_error(arguments):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, *arguments], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert all(line.startswith("error: ") and "No space" in line for line in done.stderr.splitlines())


def test_a_script_beside_a_clone_gets_the_installed_package(tmp_path):
    (tmp_path / "mil2onnx" / "mil2onnx").mkdir(parents=True)
    subprocess.run([sys.executable, "-c", "from mil2onnx import convert"], cwd=tmp_path, check=True)


def test_help_groups_the_options():
    text = CliRunner().invoke(main, ["run", "--help"]).stdout
    assert text.index("Options:") < text.index("--output") < text.index("Weights:") < text.index("--weights")
    assert "Photos" not in CliRunner().invoke(main, ["inspect", "--help"]).stdout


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
