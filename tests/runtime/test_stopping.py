"""Signals stop a running model, and leave its state as it was. Threads that share a state take turns."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import onnxruntime as ort
import pytest

import mil2onnx
from mil2onnx.runtime import engine, in_place
from tests.examples import case, cli, example
from tests.programs import main_function, write_program

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows cannot send these signals")

# Adds x to its state, and never ends if x is positive.
ENDLESS = main_function(
    "fp32 x, state<tensor<fp32, [1]>> s",
    """fp32 e = while_loop(loop_vars = (x))
        (fp32 a) { bool g = greater(x = a, y = fp32(0)); } -> (g) (fp32 b) { fp32 c = abs(x = b); } -> (c);
    tensor<fp32, [1]> r = read_state(input = s);
    tensor<fp32, [1]> y = add(x = r, y = e);
    write_state(input = s, data = y);""",
    "y",
)


def send(number=signal.SIGINT):
    os.kill(os.getpid(), number)


@contextmanager
def handled(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.fixture(autouse=True)
def _usual_handlers(monkeypatch):
    monkeypatch.setattr(engine, "_QUICK_SECONDS", 1000)  # So a second call is quick, on any machine.
    with (
        handled(signal.SIGINT, signal.default_int_handler),  # A shell's background job ignores it.
        handled(signal.SIGHUP, signal.SIG_DFL),
    ):
        yield


def before_next(monkeypatch, owner, name, action):
    real = getattr(owner, name)

    def wrapper(*arguments, **keywords):
        monkeypatch.setattr(owner, name, real)
        action()
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, wrapper)


def signal_in_next_run(monkeypatch, number):
    before_next(monkeypatch, ort.InferenceSession, "run", threading.Timer(0.05, send, [number]).start)


@pytest.mark.parametrize("quick_calls", [0, 2])
def test_ctrl_c_stops_a_call_and_the_session_goes_on(quick_calls, tmp_path, monkeypatch):
    session = mil2onnx.Session(write_program(tmp_path, ENDLESS), "cpu")
    for _ in range(quick_calls):
        session.run({"x": -1})
    signal_in_next_run(monkeypatch, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        session.run({"x": 1})
    assert session.run({"x": -5})["y"] == -5 - quick_calls


@pytest.mark.parametrize("quick_calls", [0, 2])
def test_a_handler_s_own_error_comes_through(quick_calls, tmp_path, monkeypatch):
    def give_up(*_):
        raise ZeroDivisionError

    session = mil2onnx.Session(write_program(tmp_path, ENDLESS), "cpu")
    for _ in range(quick_calls):
        session.run({"x": -1})
    signal_in_next_run(monkeypatch, signal.SIGUSR1)
    with handled(signal.SIGUSR1, give_up), pytest.raises(ZeroDivisionError):
        session.run({"x": 1})


def test_a_harmless_signal_spoils_no_call_and_reaches_the_event_loop(tmp_path, monkeypatch):
    session = mil2onnx.Session(write_program(tmp_path, ENDLESS), "cpu")
    session.run({"x": -1})
    heard = []
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    reader.settimeout(60)
    before_next(
        monkeypatch, ort.InferenceSession, "run", lambda: (send(signal.SIGUSR1), heard.extend(reader.recv(1)))
    )
    with reader, writer, handled(signal.SIGUSR1, lambda *_: None):
        before = signal.set_wakeup_fd(writer.fileno())
        try:
            assert session.run({"x": -1})["y"] == -2
        finally:
            assert signal.set_wakeup_fd(before) == writer.fileno()
    assert heard == [signal.SIGUSR1]


@pytest.mark.parametrize("options", [{}, {"target": "portable"}], ids=["layers", "scatters"])
def test_an_interrupt_after_the_writes_undoes_them(options, monkeypatch):
    inputs, real = case("llm")[0], in_place.InPlace.call
    ids, mask = inputs["input_ids"], inputs["causal_mask"]
    session = mil2onnx.Session(example("llm"), "cpu", **options)
    session.run({"input_ids": ids[:, :4], "causal_mask": mask[:, :, :4, :4]})
    before = session.get_state()
    monkeypatch.setattr(in_place.InPlace, "call", lambda *arguments: (real(*arguments), send())[0])
    with pytest.raises(KeyboardInterrupt):
        session.run({"input_ids": ids[:, 4:5], "causal_mask": mask[:, :, 4:5, :5]})
    np.testing.assert_equal(session.get_state(), before)


def test_a_table_that_is_stopped_midway_leaves_the_state(tmp_path):
    (tmp_path / "rows.csv").write_text("x\n-1\n-2\n-3\n")
    session = mil2onnx.Session(
        write_program(tmp_path, ENDLESS), "cpu", progress=lambda what, *_: "rows" in what and send()
    )
    session.run({"x": -10})
    with pytest.raises(KeyboardInterrupt):
        session.run(tmp_path / "rows.csv")
    assert session.get_state()["s"] == -10


def test_ctrl_c_does_not_wait_for_a_load(monkeypatch):
    interrupted = threading.Event()
    before_next(monkeypatch, ort, "InferenceSession", lambda: (send(), interrupted.wait()))
    try:
        with pytest.raises(KeyboardInterrupt):
            mil2onnx.Session(example("joint"), "cpu")
    finally:
        interrupted.set()


@pytest.mark.parametrize(("command", "name"), [("run", "SIGTERM"), ("run", "SIGHUP"), ("verify", "SIGINT")])
def test_a_signal_stops_a_command(command, name, tmp_path, monkeypatch):
    signal_in_next_run(monkeypatch, getattr(signal, name))
    result = cli(command, write_program(tmp_path, ENDLESS), "-i", "x=1", "--ep", "cpu", status=1)
    assert "interrupted" in result.stderr


def test_a_signal_stops_a_benchmark(tmp_path, monkeypatch):
    before_next(monkeypatch, subprocess.Popen, "_communicate", lambda: send(signal.SIGTERM))
    result = cli("bench", write_program(tmp_path, ENDLESS), "-i", "x=1", "--ep", "cpu", status=1)
    assert "interrupted" in result.stderr


def test_a_command_does_not_wait_for_a_node_that_never_ends():
    code = """if True:
        import os, signal, sys, threading, onnxruntime
        from mil2onnx.cli import main
        onnxruntime.InferenceSession.run = lambda *_: (os.kill(os.getpid(), 15), threading.Event().wait())
        main(sys.argv[1:])"""
    command = [sys.executable, "-c", code, "run", example("joint"), "--random-inputs", "--ep", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)
    assert (done.returncode, done.stderr) == (1, "error: interrupted\n")


def test_nohup_is_respected(tmp_path, monkeypatch):
    before_next(monkeypatch, ort.InferenceSession, "run", lambda: send(signal.SIGHUP))
    with handled(signal.SIGHUP, signal.SIG_IGN):
        cli("run", write_program(tmp_path, ENDLESS), "-i", "x=-1", "--ep", "cpu")


@pytest.mark.parametrize("step", [(os, "replace"), (shutil, "rmtree")], ids=["renaming", "cleaning"])
def test_a_late_signal_lets_the_command_finish(step, tmp_path, monkeypatch):
    cli("convert", example("embedder"), "--external-data", "-o", tmp_path / "m.onnx")
    before_next(monkeypatch, *step, lambda: send(signal.SIGTERM))
    assert "written" in cli("convert", example("tagger"), "--external-data", "-o", tmp_path / "m.onnx").stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert (
        mil2onnx.Session(tmp_path / "m.onnx", "cpu").run(case("tagger")[0]).keys() == case("tagger")[1].keys()
    )


def test_in_python_a_late_ctrl_c_comes_after_the_output_is_whole(tmp_path, monkeypatch):
    mil2onnx.convert(example("embedder"), tmp_path / "m.onnx", external_data=True)
    before_next(monkeypatch, shutil, "rmtree", send)
    with pytest.raises(KeyboardInterrupt):
        mil2onnx.convert(example("tagger"), tmp_path / "m.onnx", external_data=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]


def test_a_file_for_the_cache_is_not_the_output(tmp_path, monkeypatch):
    before_next(monkeypatch, os, "replace", lambda: send(signal.SIGTERM))
    cli("run", example("joint"), "--random-inputs", "-o", tmp_path / "out.npz", status=1)
    assert not list(tmp_path.iterdir())


def test_threads_take_turns_with_the_state(tmp_path):
    vector = "tensor<fp32, [50000]>"
    body = f"""{vector} r = read_state(input = s); {vector} y = add(x = r, y = x);
        write_state(input = s, data = y);"""
    source = write_program(tmp_path, main_function(f"fp32 x, state<{vector}> s", body, "y"))
    session, counts = mil2onnx.Session(source, "cpu", threads=1), []

    def count():
        counts.extend([session.run({"x": 1})["y"][-1] for _ in range(50)])

    threads = [threading.Thread(target=count) for _ in range(3)]
    for thread in threads:
        thread.start()
    count()
    for thread in threads:
        thread.join()
    assert sorted(counts) == list(range(1, 201))
    assert (session.get_state()["s"] == 200).all()
