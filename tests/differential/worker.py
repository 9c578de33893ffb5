"""Converts and runs programs in a child process, so that a crash or a hang is a finding like any other."""

import multiprocessing
import os
import tempfile
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

import mil2onnx
from mil2onnx.passes import multi_head, padding
from tests.differential.engines import ENGINES, SkippedError, StepError

_PATIENCE = 60  # Seconds for one program.


@dataclass(frozen=True)
class Fault:
    kind: str
    detail: str


def write_model(folder, files):
    """Writes the files, and gives the path of the model that they make up."""
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)
    return Path(folder, Path(next(iter(files))).parts[0])


def _convert_and_run(folder, files, options, feeds, engine):
    os.environ["MIL2ONNX_CACHE_DIR"] = str(Path(folder, "cache"))
    try:
        return ENGINES[engine](write_model(folder, files), options, feeds)
    except SkippedError:
        return None
    except StepError as error:
        return Fault(*error.args)
    except mil2onnx.Mil2OnnxError as error:
        return Fault("refusal", str(error))
    except Exception:
        return Fault("exception in the converter", traceback.format_exc(limit=-4))


def _serve(connection, top):
    # Few random tensors are long enough for these rules.
    multi_head._LEAST_QUERIES = padding._LEAST_TOKENS = 1
    ort.set_default_logger_severity(4)
    warnings.simplefilter("ignore")
    connection.send("ready")
    while job := connection.recv():
        with tempfile.TemporaryDirectory(dir=top, ignore_cleanup_errors=True) as folder:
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

    def run(self, files, options, feeds, engine):
        """The outputs for each of the feeds, or a `Fault`."""
        try:
            self._connection.send((files, options, feeds, engine))
            if self._connection.poll(_PATIENCE):
                if (answer := self._connection.recv()) is None:
                    raise SkippedError
                return answer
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
        self._connection.recv()  # On a busy machine, its imports alone could look like a hang.

    def _stop(self):
        self._process.kill()
        self._process.join()
        self._connection.close()
