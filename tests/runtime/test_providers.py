"""Selection, options and failures, against a stand-in for ONNX Runtime that computes on the CPU."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

import mil2onnx
from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, Session
from mil2onnx.runtime import providers
from mil2onnx.runtime.providers import builds
from tests.examples import case, cli, example
from tests.programs import program, snr, write_program
from tests.stand_in import COREML, CPU, CUDA


def run(*arguments, status=0):
    return cli("run", example("tagger"), "--random-inputs", *arguments, status=status)


@pytest.mark.parametrize(
    ("present", "chosen", "precision"),
    [([CUDA, CPU], "cuda", "source"), ([COREML, CPU], "coreml", "source"), ([CPU], "cpu", "fp32")],
)
def test_auto_takes_the_best_and_says_so(present, chosen, precision, fake):
    fake.providers = present
    result = run("--json")
    assert f"ran on {chosen} at {precision} precision; nodes: " in result.stderr
    assert json.loads(result.stdout)["placement"][chosen] > 1


@pytest.mark.parametrize(
    ("ep", "platform", "packages", "cure"),
    [
        ("coreml", "linux", [], "only on macOS"),
        ("cuda", "darwin", [], "macOS has no CUDA"),
        ("cuda", "linux", ["onnxruntime"], "comes with onnxruntime-gpu"),
        ("cuda", "linux", ["onnxruntime", "onnxruntime-gpu"], "pip uninstall -y onnxruntime onnxruntime-gpu"),
    ],
)
def test_an_absent_provider_is_an_error_with_its_cure(ep, platform, packages, cure, fake, monkeypatch):
    fake.providers = [CPU]
    monkeypatch.setattr(f"mil2onnx.runtime.providers.{ep}.sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(builds, "_is_installed", packages.__contains__)
    assert cure in run("--ep", ep, status=1).stderr
    assert not fake.loads


@pytest.mark.parametrize(
    ("present", "ep", "warns"), [([CPU], "auto", True), ([CPU], "cpu", False), ([CUDA, CPU], "auto", False)]
)
def test_auto_says_that_the_gpu_build_was_overwritten(present, ep, warns, fake, monkeypatch):
    fake.providers = present
    monkeypatch.setattr(builds, "_is_installed", {"onnxruntime", "onnxruntime-gpu"}.__contains__)
    assert ("warning: onnxruntime-gpu is installed, but" in run("--ep", ep).stderr) == warns


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("load", "cannot load the model"),
        ("libraries", "failed to start"),
        ("nodes", "took none"),
        ("run", "failed while running"),
    ],
)
def test_a_failing_provider_never_gives_way_quietly(fault, message, fake):
    fake.fault = fault
    assert message in run("--ep", "cuda", status=1).stderr
    stderr = run("--ep", "cuda", "--allow-fallback").stderr
    assert "warning" in stderr
    assert "falling back to cpu" in stderr
    assert "ran on cpu at fp32" in stderr


def test_an_error_blames_the_driver_only_when_it_is_about_the_machine(fake):
    fake.fault = "run"
    assert "nvidia-smi" not in run("--ep", "cuda", status=1).stderr
    fake.fault = "libraries"
    assert "nvidia-smi" in run("--ep", "cuda", status=1).stderr


def test_bad_inputs_are_not_the_provider_s_fault(fake):
    session = Session(example("embedder"), "cuda", allow_fallback=True)
    with pytest.raises(Mil2OnnxError, match="failed on these inputs"):
        session.run({"input_ids": np.full((1, 8), 10**6)})
    assert session.provider == "cuda"


@pytest.mark.parametrize("spelling", ["directml", "dml", "DmlExecutionProvider"])
def test_any_provider_works_by_name_on_the_portable_target(spelling, fake):
    fake.providers = [CPU]
    assert "pip install onnxruntime-directml" in run("--ep", spelling, status=1).stderr
    fake.providers = ["DmlExecutionProvider", CPU]
    session = Session(example("tagger"), spelling)
    assert (session.interface.target, fake.loads[0].provider) == ("portable", "DmlExecutionProvider")
    assert session.placement["directml"] > 1
    assert Session(example("tagger")).provider == "cpu"
    fake.fault = "nodes"
    assert "took none" in run("--ep", spelling, status=1).stderr


def test_providers_are_listed_with_how_to_get_them(fake):
    fake.providers = ["ToyExecutionProvider", CUDA, CPU]
    lines = {line.split()[0]: line for line in cli("providers").stdout.splitlines()}
    assert "auto may take it" in lines["cuda"]
    assert "--ep toy" in lines["toy"]
    assert "pip install onnxruntime-openvino" in lines["openvino"]
    assert "unknown provider 'cdua' (here: cuda, cpu, toy)" in run("--ep", "cdua", status=1).stderr


@pytest.mark.parametrize(
    ("kind", "vendor", "chosen"), [("GPU", 0x10DE, "webgpu"), ("GPU", 0x1414, "cpu"), ("CPU", 0x8086, "cpu")]
)
def test_auto_takes_webgpu_only_on_a_hardware_gpu(kind, vendor, chosen, fake, monkeypatch):
    hardware = SimpleNamespace(type=getattr(ort.OrtHardwareDeviceType, kind), vendor_id=vendor)
    device = SimpleNamespace(ep_name="WebGpuExecutionProvider", ep_metadata={}, device=hardware)
    fake.providers = [CPU]
    monkeypatch.setattr(ort, "get_ep_devices", lambda: [device])
    assert providers.automatic()[0].name == chosen


def test_cuda_options(fake):
    run("--device", "1", "--precision", "fp32", "--ep-option", "gpu_mem_limit=9")
    Session(example("decoder"), "cuda")
    fixed, flexible = (load.options for load in fake.loads)
    assert fixed == {
        "device_id": "1",
        "cudnn_conv_algo_search": "EXHAUSTIVE",
        "use_tf32": "0",
        "gpu_mem_limit": "9",
    }
    assert flexible["cudnn_conv_algo_search"] == "HEURISTIC"
    assert flexible["use_tf32"] == "0"
    assert fake.preloads == 2


def test_state_goes_to_the_device_once(fake):
    session = Session(example("llm"), "cuda", device=1, no_check=True)
    for _ in range(3):
        session.run(case("llm")[0])
    assert fake.devices == [("cuda", 1)] * 4  # Two buffers for each of two states.


def test_a_fallback_takes_the_state_along(fake):
    (inputs, expected), session = case("llm"), Session(example("llm"), "cuda", allow_fallback=True)
    ids, mask = inputs["input_ids"], inputs["causal_mask"]
    session.run({"input_ids": ids[:, :4], "causal_mask": mask[:, :, :4, :4]})
    fake.fault = "run"
    with pytest.warns(Mil2OnnxWarning, match="falling back to cpu"):
        outputs = session.run({"input_ids": ids[:, 4:], "causal_mask": mask[:, :, 4:]})
    assert snr(outputs["logits"], expected["logits"][:, 4:]) > 45


def test_coreml_gets_a_static_model_and_a_compile_cache_for_each_shape(fake):
    session = Session(example("embedder"), "coreml", compute_units="CPUOnly")
    for length in (8, 16, 8):
        session.run({"input_ids": np.ones((1, length))})
    assert [mil2onnx.inspect(load.path).functions[0].inputs[0].shape for load in fake.loads] == [
        (1, 8),
        (1, 16),
    ]
    first, second = (load.options for load in fake.loads)
    assert (first["ModelFormat"], first["MLComputeUnits"]) == ("MLProgram", "CPUOnly")
    assert first["ModelCacheDirectory"] != second["ModelCacheDirectory"]


def test_a_language_model_is_not_compiled_for_every_token(fake):
    fake.providers = [COREML, CPU]
    with pytest.warns(Mil2OnnxWarning, match="again for every input shape.*falling back to cpu"):
        assert Session(example("llm")).provider == "cpu"
    with pytest.warns(Mil2OnnxWarning, match="one flexible file"):
        session = Session(example("llm"), "coreml")
    for seen in (1, 2, 3):
        session.run({"input_ids": [[1]], "causal_mask": np.zeros((1, 1, 1, seen))})
    assert [load.provider for load in fake.loads].count(COREML) == 1


def test_ever_new_shapes_take_bounded_work_and_disk(fake, tmp_path, monkeypatch):
    monkeypatch.setattr("mil2onnx.limits.PINNED_SHAPES", 2)
    monkeypatch.setattr("mil2onnx.cache.eviction._MOST_ENTRIES", 6)
    source = write_program(tmp_path, program("x[?]", "y", "a[?] = sin(x = x)", "y[?] = exp(x = a)"))
    for size in range(1, 6):
        Session(source, "coreml").run({"x": np.zeros(size)})
    assert len(list(mil2onnx.cache_dir().rglob("record"))) == 6

    fake.loads.clear()
    session = Session(source, "coreml")
    with pytest.warns(Mil2OnnxWarning, match="more than 2"):
        results = [session.run({"x": np.zeros(size)})["y"].tolist() for size in range(1, 7)]
    assert results == [[1] * size for size in range(1, 7)]
    assert len(fake.loads) == 3


def test_what_a_failed_compilation_left_is_not_reused(fake):
    fake.fault = "load"
    run("--ep", "coreml", status=1)
    fake.fault = None
    run("--ep", "coreml"), run("--ep", "coreml")
    failed, first, second = (load.options["ModelCacheDirectory"] for load in fake.loads)
    assert failed != first == second
    assert not Path(failed).exists()


def test_an_old_runtime_does_not_run_a_model_that_it_gets_wrong(fake, monkeypatch):
    assert "upgrade" not in run("--ep", "cuda").stderr
    monkeypatch.setattr(ort, "__version__", "1.26.0")
    with pytest.raises(Mil2OnnxError, match="fused fp16 norm.*upgrade to 1.27"):
        Session(example("tagger"), "cuda")
    assert "upgrade" not in run("--ep", "cuda", "--precision", "fp32").stderr


@pytest.mark.parametrize("all_functions", [False, True])
def test_a_file_for_another_target_gets_a_hint(all_functions, fake, tmp_path):
    path = mil2onnx.convert(example("tagger"), tmp_path).path
    with pytest.warns(Mil2OnnxWarning, match='`target="coreml"`'):
        Session(path, "coreml", all_functions=all_functions)


def test_options_of_another_provider_are_refused(fake):
    with pytest.raises(Mil2OnnxError, match="`device` is for the cuda provider"):
        Session(example("tagger"), "cpu", device=0)


def test_inspect_reports_the_real_placement_where_it_can(fake):
    assert "real placement on coreml" in cli("inspect", example("tagger"), "--ep", "coreml").stdout
    fake.fault = "libraries"
    result = cli("inspect", example("tagger"), "--ep", "cuda")
    assert "forecast for cuda" in result.stdout
    assert "failed to start" in result.stderr
