"""Converts and runs programs in a child process, so that a crash or a hang is a finding like any other."""

import multiprocessing
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

import mil2onnx
from mil2onnx.passes import multi_head, padding

_PATIENCE = 60  # Seconds for one program.


@dataclass(frozen=True)
class Fault:
    kind: str
    detail: str


def write_model(folder, text, weights):
    source = Path(folder, "random.mlmodelc")
    (source / "weights").mkdir(parents=True, exist_ok=True)
    (source / "model.mil").write_text(text, encoding="utf-8", newline="\n")
    (source / "weights/weight.bin").write_bytes(weights)
    return source


def _convert_and_run(folder, files, options, feeds, optimizes):
    try:
        report = mil2onnx.convert(write_model(folder, *files), Path(folder, "random.onnx"), **options)
    except mil2onnx.Mil2OnnxError as error:
        return Fault("refusal", str(error))
    except Exception:
        return Fault("exception in the converter", traceback.format_exc(limit=-4))
    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    if not optimizes:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = ort.InferenceSession(report.path, settings, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:
        return Fault("failure to load", str(error))
    try:
        return [session.run(None, each) for each in feeds]
    except Exception as error:
        return Fault("failure to run", str(error))


def _serve(connection, folder):
    multi_head._LEAST_QUERIES = padding._LEAST_TOKENS = 1  # No random tensor is long enough for those rules.
    while job := connection.recv():
        connection.send(_convert_and_run(folder, *job))


class Worker:
    """One child serves many programs. Another takes its place if it dies."""

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._start()
        return self

    def __exit__(self, *_):
        self._stop()
        self._folder.cleanup()

    def run(self, files, options, feeds, optimizes=True):
        """The outputs for each of the feeds, or a `Fault`."""
        try:
            self._connection.send((files, options, feeds, optimizes))
            if self._connection.poll(_PATIENCE):
                return self._connection.recv()
            fault = Fault("hang", f"no answer in {_PATIENCE} s")
        except (EOFError, ConnectionError):
            self._process.join()
            fault = Fault("crash", f"exit code {self._process.exitcode}")
        self._stop()
        self._start()
        return fault

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._folder.name), daemon=True)
        self._process.start()
        theirs.close()

    def _stop(self):
        self._process.kill()
        self._process.join()
        self._connection.close()
