"""The manual's commands and code run, and it leaves nothing out."""

import dataclasses
import json
import linecache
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
PAGES_WITH_EXAMPLES = [
    "README.md",
    *sorted(f"docs/guide/{path.name}" for path in ROOT.glob("docs/guide/*.md")),
    "docs/reference/commands.md",
    "docs/reference/python-api.md",
]
# An example that names one of these needs a download. Every other one must run.
NOT_IN_THE_CLONE = re.compile(r"models/exported|whisper|parakeet|(minilm|ner|pooled|sst2|yolov8n)\.mlpackage")


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(f"```{language}\n(.*?)```", page(name), re.DOTALL)


def ours(block):
    """The arguments of each of our commands in a shell block. .ci/run runs those that install or test."""
    commands = (shlex.split(part, comments=True) for part in re.split("&&|\n", block))
    return [command[1:] for command in commands if command and command[0].endswith("mil2onnx")]


def run_block(language, code, capsys):
    """Runs a block of commands or of Python, and gives its standard output and its standard error."""
    if language == "python":
        Path("example.py").write_text(code, encoding="utf-8")  # onnxscript reads a function from its file.
        linecache.checkcache()
        runpy.run_path("example.py")
        return capsys.readouterr()
    results = [cli(*arguments) for arguments in ours(code)]
    assert all(each.stdout for each in results), code
    return "".join(each.stdout for each in results), "".join(each.stderr for each in results)


def words(printed):
    """Splits output, less what differs by machine: path separators and the error of 8-bit kernels."""
    return re.sub(r"[\d.]+ dB \(cosine [\d.]+\)", "", printed.replace("\\", "/")).split()


def check_boxes():
    tall, _ = map(json.loads, Path("boxes/results.jsonl").read_text().splitlines())
    assert tall["detections"][0]["box"] == {"left": 80, "top": 200, "right": 160, "bottom": 280}
    assert Path("boxes/tall.png").exists()


def check_embeddings():
    embeddings, session = np.load("embeddings.npy"), mil2onnx.Session("models/embedder.mlmodelc")
    assert embeddings.shape == (3, 32)
    alone = session.run({"input_ids": [[9, 3, 0, 0, 0, 0, 0, 0]]})["embedding"]
    np.testing.assert_allclose(embeddings[1:2], alone, atol=1e-3)


def check_speech():
    seconds, speech = np.loadtxt("speech.csv", delimiter=",", skiprows=1).T
    assert (speech[(seconds > 0.1) & (seconds < 0.3)] > 0.9).all()  # The hum lasts from 0.1 to 0.3 s.
    assert (speech[(seconds < 0.07) | (seconds > 0.4)] < 0.1).all()


def check_lowerings():
    run_and_compare("mish", [0.0, 0.865098], x=Input([0.0, 1.0]))
    run_and_compare("snake", [0.0, 1.413411], x=Input([0.0, 1.0]), alpha=2.0)
    run_and_compare("Swish", [0.0, 0.880797], x=Input([0.0, 1.0]), beta=2.0)


# What must hold once a page has run.
CHECKS = {
    "docs/guide/photos.md": check_boxes,
    "docs/guide/text.md": check_embeddings,
    "docs/guide/recordings.md": check_speech,
    "docs/guide/custom-ops.md": check_lowerings,
}


@pytest.mark.filterwarnings("ignore:Specified provider")  # Plain ONNX Runtime then takes the CPU.
@pytest.mark.parametrize("name", PAGES_WITH_EXAMPLES)
def test_examples_run_and_print_what_the_page_shows(name, tmp_path, monkeypatch, capsys):
    """The blocks run in order, and a `text` block is the start of what the block before it prints."""
    shutil.copytree(EXAMPLES, tmp_path / "models", ignore=shutil.ignore_patterns("exported"))
    monkeypatch.chdir(tmp_path)
    for op in ("mish", "snake", "Swish"):
        monkeypatch.setitem(LOWERINGS, op, {})
    printed = None
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page(name), re.DOTALL):
        if language == "text" and printed is not None:
            shown = words(code)
            assert shown in [words(stream)[: len(shown)] for stream in printed]
        can_run = language in ("sh", "python") and not NOT_IN_THE_CLONE.search(code)
        printed = run_block(language, code, capsys) if can_run else None
    if name in CHECKS:
        CHECKS[name]()


def test_the_readme_shows_the_guide_s_output():
    guide = page("docs/guide/transcribe.md") + page("docs/guide/chat.md")
    (session,) = blocks("README.md", "console")
    assert not [line for line in session.splitlines() if line.removeprefix("$ ") not in guide]


def test_the_readme_leads_to_every_page():
    names = [path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md")]
    assert not [name for name in names if f"]({name})" not in page("README.md")]


def test_commands_have_no_single_quotes_which_cmd_exe_lacks():
    for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        lines = [line for block in blocks(path, "sh") for line in block.splitlines()]
        assert not [line for line in lines if line.startswith("mil2onnx") and " '" in line.partition("#")[0]]


def test_ci_runs_the_readme_s_test_command():
    (command,) = (block.strip() for block in blocks("README.md", "sh") if "pytest" in block)
    assert command in page(".ci/run")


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


def test_every_member_of_a_public_class_is_documented():
    kinds = mil2onnx.Session, mil2onnx.Result, mil2onnx.TextEncoder, mil2onnx.Transcriber, mil2onnx.Chat
    names = {name for kind in kinds for name in vars(kind) if name[0] != "_"}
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
