"""A command imports only what its job needs, and ONNX Runtime reports to nobody."""

import os
import subprocess
import sys

import pytest

import mil2onnx
from tests.examples import example

COMPILER = {"onnx", "onnxscript", "sympy", "mil2onnx.build", "mil2onnx.graph", "mil2onnx.opsets"}


def python(code, *arguments, **environment):
    settings = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    return subprocess.run(
        command, env=settings | environment, capture_output=True, text=True, check=True
    ).stdout


def imported_by(*arguments):
    code = "import sys, mil2onnx.cli as c; c.main(sys.argv[1:], standalone_mode=False); print(*sys.modules)"
    return set(python(code, *arguments).splitlines()[-1].split())


@pytest.mark.parametrize("name", ["embedder", "detector", "llm"])
def test_running_a_file_or_a_cached_source_needs_no_compiler(name, tmp_path):
    mil2onnx.Session(example(name), "cpu")
    for model in example(name), mil2onnx.convert(example(name), tmp_path).path:
        assert not COMPILER & imported_by("run", model, "--random-inputs", "--ep", "cpu")


def test_a_conversion_needs_neither_onnxscript_nor_the_runtime(tmp_path):
    found = imported_by("convert", example("embedder"), "-o", tmp_path)  # It has GELU, which is a formula.
    assert "onnx" in found
    assert not found & {"onnxscript", "sympy", "onnxruntime"}


def test_help_needs_no_numpy():
    assert "numpy" not in imported_by("run", "--help")


def test_our_messages_are_onnx_s_own_classes_whichever_comes_first():
    ours = "from mil2onnx.onnx_format.messages import ModelProto"
    for imports in (f"{ours}; import onnx", f"import onnx; {ours}"):
        assert python(f"{imports}; print(ModelProto is onnx.ModelProto)") == "True\n"


def test_telemetry_is_off_unless_the_user_has_chosen():
    code = """if True:
        import os, sys, mil2onnx
        def hook(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime":
                print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
                os._exit(0)
        sys.addaudithook(hook)
        mil2onnx.providers()"""
    assert [python(code), python(code, ORT_DISABLE_TELEMETRY="0")] == ["1\n", "0\n"]
