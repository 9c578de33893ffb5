"""The manual's commands and code run, and it leaves nothing out."""

import dataclasses
import json
import re
import runpy
import shlex
import shutil
import typing
from pathlib import Path

import numpy as np
import pytest

import mil2onnx
from mil2onnx import limits
from mil2onnx.cli import main
from mil2onnx.evaluation.benchmarking import Benchmark
from mil2onnx.evaluation.inspection import Inspection
from mil2onnx.evaluation.verification import Verification, VerifiedReport
from mil2onnx.opsets.registry import LOWERINGS
from mil2onnx.selftesting import SelfTest
from tests.examples import EXAMPLES, cli
from tests.programs import Input, run_and_compare

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(f"```{language}\n(.*?)```", page(name), re.DOTALL)


@pytest.fixture
def _beside_the_models(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "models", ignore=shutil.ignore_patterns("exported"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("_beside_the_models")
@pytest.mark.parametrize("name", ["README.md", "docs/guide/getting-started.md", "docs/reference/commands.md"])
def test_commands_run(name):
    """Those that install or start the tests aside, which .ci/run runs as they are written."""
    commands = [
        shlex.split(part, comments=True) for block in blocks(name, "sh") for part in re.split("&&|\n", block)
    ]
    ours = [words[1:] for words in commands if words and words[0].endswith("mil2onnx")]
    assert len(ours) >= 4
    for arguments in ours:
        assert cli(*arguments).stdout


def run_worked_example(title, name="examples"):
    """Runs the command under that heading, which must print what the page shows."""
    section = page(f"docs/guide/{name}.md").partition(f"## {title}\n")[2]
    command, shown = re.findall("```(?:sh|text)\n(.*?)```", section, re.DOTALL)[:2]
    printed = cli(*shlex.split(command)[1:]).stdout.replace("\\", "/")
    assert printed.split()[: len(shown.split())] == shown.split()


@pytest.mark.usefixtures("_beside_the_models")
def test_photos_to_boxes():
    for title in ("Classify photos", "Detect objects", "Run a video"):
        run_worked_example(title, "photos")
    tall, _ = map(json.loads, Path("boxes/results.jsonl").read_text().splitlines())
    assert tall["detections"][0]["box"] == {"left": 80, "top": 200, "right": 160, "bottom": 280}
    assert Path("boxes/tall.png").exists()


@pytest.mark.usefixtures("_beside_the_models")
def test_a_batch_of_embeddings():
    run_worked_example("A batch of embeddings")
    embeddings, session = np.load("embeddings.npy"), mil2onnx.Session("models/embedder.mlmodelc")
    assert embeddings.shape == (3, 32)
    alone = session.run({"input_ids": [[9, 3, 0, 0, 0, 0, 0, 0]]})["embedding"]
    np.testing.assert_allclose(embeddings[1:2], alone, atol=1e-3)


@pytest.mark.usefixtures("_beside_the_models")
def test_a_recording_to_speech_probabilities():
    run_worked_example("Find speech", "recordings")
    seconds, speech = np.loadtxt("speech.csv", delimiter=",", skiprows=1).T
    assert (speech[(seconds > 0.1) & (seconds < 0.3)] > 0.9).all()  # The hum lasts from 0.1 to 0.3 s.
    assert (speech[(seconds < 0.07) | (seconds > 0.4)] < 0.1).all()


@pytest.mark.usefixtures("_beside_the_models")
def test_predictions_for_a_csv():
    name = "docs/guide/tables.md"
    first, *_ = (cli(*shlex.split(command)[1:]).stdout for command in blocks(name, "sh"))
    assert first.split() == blocks(name, "text")[0].split()


@pytest.mark.usefixtures("_beside_the_models")
def test_quantising_a_cnn():
    name = "docs/guide/quantization.md"
    printed = cli(*shlex.split(blocks(name, "sh")[0])[1:]).stderr
    assert (
        re.sub(r"[\d.]+ dB", "", printed).split() == re.sub(r"[\d.]+ dB", "", blocks(name, "text")[0]).split()
    )


def test_commands_have_no_single_quotes_which_cmd_exe_lacks():
    for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        lines = [line for block in blocks(path, "sh") for line in block.splitlines()]
        assert not [line for line in lines if line.startswith("mil2onnx") and " '" in line.partition("#")[0]]


def test_ci_runs_the_readme_s_test_command():
    (command,) = (block.strip() for block in blocks("README.md", "sh") if "pytest" in block)
    assert command in page(".ci/run")


@pytest.mark.usefixtures("_beside_the_models")
def test_python_examples_run(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(LOWERINGS, "mish", {})
    monkeypatch.setitem(LOWERINGS, "snake", {})
    cli("convert", "models/llm.mlpackage")
    examples = (
        blocks("docs/guide/getting-started.md", "python")
        + blocks("docs/guide/photos.md", "python")
        + blocks("docs/reference/python-api.md", "python")
        + blocks("docs/guide/deployment.md", "python")
    )
    for index, code in enumerate(examples):
        path = tmp_path / f"example{index}.py"  # onnxscript reads a function's source from its file.
        path.write_text(code, encoding="utf-8")
        runpy.run_path(str(path))
    assert "green" in capsys.readouterr().out
    run_and_compare("mish", [0.0, 0.865098], x=Input([0.0, 1.0]))
    run_and_compare("snake", [0.0, 1.413411], x=Input([0.0, 1.0]), alpha=2.0)


def test_every_option_name_and_limit_is_documented():
    flags = {
        flag
        for command in main.commands.values()
        for each in command.params
        for flag in each.opts
        if flag[:2] == "--"
    }
    assert not [flag for flag in flags if flag not in page("docs/reference/commands.md")]
    assert not [name for name in mil2onnx.__all__ if name not in page("docs/reference/python-api.md")]
    sizes = [limits.size_text(value) for name, value in vars(limits).items() if "BYTES" in name]
    assert not [size for size in sizes if size not in page("docs/reference/errors.md")]


def field_names(annotation):
    """Those of the dataclasses within a type."""
    for inner in typing.get_args(annotation):
        yield from field_names(inner)
    if dataclasses.is_dataclass(annotation) and annotation.__name__ not in ("StateWrite", "CacheLayer"):
        for name, inner in typing.get_type_hints(annotation).items():
            yield name
            yield from field_names(inner)


def test_every_field_of_a_result_is_documented():
    for result in (VerifiedReport, Inspection, Verification, Benchmark, SelfTest):
        assert not [
            name for name in field_names(result) if f"`{name}`" not in page("docs/reference/results.md")
        ]


def test_every_member_of_a_session_and_of_a_result_is_documented():
    names = {name for kind in (mil2onnx.Session, mil2onnx.Result) for name in vars(kind) if name[0] != "_"}
    assert not [
        name for name in names - {"with_arrays"} if f"`{name}" not in page("docs/reference/python-api.md")
    ]


def test_links_lead_somewhere():
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page(path)):
            assert (path.parent / link).exists(), f"{path.name}: {link}"


def test_links_lead_to_headings_that_exist():
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page(path)):
            headings = re.findall(r"^#+ (.*)", page(path.parent / file if file else path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], (
                path.name
            )
