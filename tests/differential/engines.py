"""The ways to convert a model and call it. Each gives the outputs of every call, and then the states.

A call whose feeds lack the states goes on from those that the call before it left.
"""

import functools
import importlib.util
import json
from contextlib import contextmanager

import numpy as np
import onnxruntime as ort

import mil2onnx
from mil2onnx.interface import HEARD_FRAMES, STATE_SUFFIX
from mil2onnx.runtime import providers

VOCABULARY = 12  # Of a model for the genai target. The last token ends a text.
_last_on_webgpu = []


class StepError(Exception):
    """Its arguments are the kind of fault and the detail."""


class SkippedError(Exception):
    """This machine lacks the engine, or the engine is not for this model."""


@contextmanager
def _step(kind):
    try:
        yield
    except Exception as error:
        raise StepError(kind, str(error)) from None


def _converted(source, options):
    return mil2onnx.convert(source, source.with_name("random.onnx"), **options).path


def _loaded(path, settings=None):
    chosen = None if settings and settings.has_providers() else ["CPUExecutionProvider"]
    with _step("failure to load"):
        return ort.InferenceSession(path, settings, chosen, enable_fallback=0)


def _called(session, calls):
    names, states, results = [output.name for output in session.get_outputs()], {}, []
    for feeds in calls:
        with _step("failure to run"):
            results.append(session.run(None, states | feeds))
        states = {
            name.removesuffix(STATE_SUFFIX): array
            for name, array in zip(names, results[-1])
            if name.endswith(STATE_SUFFIX)
        }
    return results


def plain(source, options, calls):
    """The written file, in ONNX Runtime with its default options."""
    return _called(_loaded(_converted(source, options)), calls)


def shortened(source, options, calls):
    """The file for `length="any"`, with zeros in place of the frames that it cuts off."""
    try:
        report = mil2onnx.convert(source, source.with_name("random.onnx"), length="any", **options)
    except mil2onnx.Mil2OnnxError as error:
        if str(error).startswith("`length`"):
            raise SkippedError from None
        raise

    def filled_up(port, array):
        sizes = enumerate(zip(port.shape, array.shape))
        missing = [
            port.flexible.bounds(axis)[1] - n if name == HEARD_FRAMES else 0 for axis, (name, n) in sizes
        ]
        return np.pad(array, [(0, count) for count in missing])

    ports = report.models[0].interface.outputs
    return [list(map(filled_up, ports, arrays)) for arrays in _called(_loaded(report.path), calls)]


def unoptimized(source, options, calls):
    """The same with the runtime's optimiser off, which tells its faults from ours."""
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _called(_loaded(_converted(source, options), settings), calls)


def webgpu(source, options, calls):
    """The written file, on the WebGPU provider with its default options."""
    if not _webgpu_devices():
        raise SkippedError
    settings = ort.SessionOptions()
    settings.add_provider_for_devices(_webgpu_devices(), {})
    # The provider keeps its device and its compiled shaders only while some session lives.
    _last_on_webgpu[:] = [_loaded(_converted(source, options), settings)]
    return _called(*_last_on_webgpu, calls)


@functools.cache
def _webgpu_devices():
    return providers.find("webgpu").plugin_devices()[:1]


def cuda(source, options, calls):
    """The written file, on the CUDA provider with TF32 off, which no file can ask for."""
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        raise SkippedError
    ort.preload_dlls()
    path, chosen = _converted(source, options), [("CUDAExecutionProvider", {"use_tf32": "0"})]
    with _step("failure to load"):
        loaded = ort.InferenceSession(path, None, chosen, enable_fallback=0)
    if "CUDAExecutionProvider" not in loaded.get_providers():
        raise SkippedError
    return _called(loaded, calls)


def session(source, options, calls):
    """Our own `Session`, which has rules of its own for caches, and writes state in place."""
    running, results = mil2onnx.Session(source, "cpu", threads=1, **options), []
    states = [port.name for port in running.interface.states]
    for feeds in calls:
        with _step("failure to run"):
            if given := {name: feeds[name] for name in states if name in feeds}:
                running.set_state(given)
            outputs = running.run({name: array for name, array in feeds.items() if name not in states})
        results.append([*outputs.values(), *running.get_state().values()])
    return results


def genai(source, options, calls):
    """The written folder, in onnxruntime-genai. That takes only the token ids, and shows no state."""
    if importlib.util.find_spec("onnxruntime_genai") is None:
        raise SkippedError
    engine, folder = importlib.import_module("onnxruntime_genai"), source.with_name("genai")
    try:
        mil2onnx.convert(source, folder, tokenizer=_tokenizer(source.with_name("tokenizer")), **options)
    except mil2onnx.Mil2OnnxError as error:
        if "takes a causal decoder in Apple's layout" in str(error):
            raise SkippedError from None
        raise
    with _step("failure to load"):
        model = engine.Model(str(folder))
        generator, results = engine.Generator(model, engine.GeneratorParams(model)), []
    for feeds in calls:
        (tokens,) = (array for array in feeds.values() if array.dtype.kind == "i")
        with _step("failure to run"):
            generator.append_tokens(tokens[0])
            results.append([generator.get_output("logits")])
    return results


def _tokenizer(folder):
    pieces = {chr(ord("a") + index): index for index in range(VOCABULARY)}
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"type": "BPE", "vocab": pieces}}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": max(pieces)}))
    return folder


ENGINES = {
    engine.__name__: engine for engine in (plain, shortened, unoptimized, webgpu, cuda, session, genai)
}
