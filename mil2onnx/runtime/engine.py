"""One ONNX file loaded on one provider, which never falls back to another by itself."""

import copy
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from mil2onnx import cache, limits, stopping
from mil2onnx.disk.staging import require_utf8
from mil2onnx.errors import Mil2OnnxError, RunError, printable
from mil2onnx.interface import STATE_SUFFIX
from mil2onnx.mil.types import Array
from mil2onnx.onnx_format.assertions import complaint_in
from mil2onnx.options import ProviderOptions
from mil2onnx.runtime import providers
from mil2onnx.runtime.in_place import InPlace, overflow
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.providers import Provider, ProviderError
from mil2onnx.runtime.state_buffers import HOST, StateBuffers

_ERRORS_ONLY, _SILENT = 3, 4
_LARGEST_FOLDED = "optimization.constant_folding_max_output_size_in_bytes"
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_GRAPH_CURE = 'check any `ep_options`, or try `target="portable"`, `precision="fp32"` or another provider'
_SOURCE_PLACE = re.compile(r"\S*onnxruntime\S*\.(?:cc|h|mm|cu):\d+ (?:[^()\n]*\([^\n]*?\)(?: const)? )?")
_TERMINATED = "terminate flag"  # In ONNX Runtime's error for a call that was told to stop.
# A call is expected to be quick if an earlier one was, on inputs that were not much smaller.
_QUICK_SECONDS, _QUICK_GROWTH = 0.1, 1.5


class _RuntimeFaultError(Exception):
    """Carries an error of the call itself, as opposed to one that a signal's handler raised."""


class _StoppedError(Exception):
    """A signal ended the call."""


def _message(error: Exception) -> str:
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    return printable(" ".join(_SOURCE_PLACE.sub("", text).split()))


def _session_options(file: OnnxFile, provider: Provider, settings: ProviderOptions) -> Any:
    require_utf8(file.path.absolute() if file.edited else file.path)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.load_model_format", "ONNX")  # Whatever its name ends in.
    options.log_severity_level = _SILENT if provider.is_cpu else _ERRORS_ONLY
    options.intra_op_num_threads = settings.threads or 0
    # Idle threads would spin after a call, and take the cores from the next part of a model that has several.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # By default a weight of over 1 GB would be expanded again on every call.
    options.add_session_config_entry(_LARGEST_FOLDED, str(limits.GENERATED_TENSOR_BYTES))
    if file.edited:
        options.add_session_config_entry(_WEIGHTS_FOLDER, str(file.path.absolute().parent))
    if settings.shares_weights:
        # Both give a session its own copy of the weights, in the order that its kernels like best.
        options.add_session_config_entry("optimization.disable_specified_optimizers", "NchwcTransformer")
        # MatMulNBits needs prepacking.
        if not any(node.op_type == "MatMulNBits" for node in file.read().graph.node):
            options.add_session_config_entry("session.disable_prepacking", "1")
    if file.interface.cache_layers:
        options.enable_mem_pattern = False  # It would make and keep a plan for each length of the text.
    if not settings.optimizes:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if settings.profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, str(settings.profile_prefix)
    return options


def _wait_for_device(provider: Provider) -> None:
    if not provider.is_cpu:  # Sessions may share a device that only one thread can use at a time.
        stopping.wait_for_stopped_work()


def _run_options() -> Any:
    options = ort.RunOptions()
    # This is the default. Each bound call looks it up, and loses 0.15 ms to a C++ exception if it is absent.
    options.add_run_config_entry("gpu_graph_id", "0")
    return options


def _unsafe_optimizers(file: OnnxFile) -> list[str]:
    """The optimisers to switch off. In ONNX Runtime 1.23 and 1.24 one crashes on an optional fp16 input."""
    is_affected = any(port.default is not None and port.dtype == "float16" for port in file.interface.inputs)
    return ["FuseFp16InitializerToFp32NodeTransformer"] if is_affected else []


def _provider_chain(provider: Provider, own_options: dict[str, str], options: Any) -> list[Any] | None:
    """A session's `providers` argument, or None for a plugin, which is added to `options` instead."""
    if provider.is_cpu:
        return [(provider.ort_name, own_options)]
    if devices := provider.plugin_devices():
        options.add_provider_for_devices(devices[:1], own_options)
        return None
    return [(provider.ort_name, own_options), providers.find("cpu").ort_name]


class Engine:
    def __init__(self, file: OnnxFile, provider: Provider, settings: ProviderOptions) -> None:
        stopping.stop_if_asked()
        _wait_for_device(provider)
        self.file, self.provider, self.device = file, provider, provider.device(settings)
        self.interface = file.interface
        self._output_names = [port.name for port in file.interface.outputs]
        self._largest_quick_inputs = 0.0  # In elements.
        self._in_place = InPlace(file) if file.interface.states and provider.is_cpu else None
        file = provider.adapted(self._in_place.file if self._in_place else file)
        own_options = provider.prepare(file, settings) | {k: str(v) for k, v in settings.ep_options.items()}
        self.session, self._compiled = self._load_with_cache(file, settings, own_options)
        if provider.ort_name not in self.session.get_providers():
            raise self._fault("failed to start")
        # Intel Macs and macOS 13 have no release after 1.23, which lacks this.
        self.knows_placement = hasattr(self.session, "get_provider_graph_assignment_info")
        self.groups = self._node_groups() if self.knows_placement else []
        if self.groups and provider.name not in self.placement:
            raise self._fault(
                "took none of the model's nodes, so all would run on the CPU",
                "inspect the model with that `ep`",
            )

    def _load_with_cache(
        self, file: OnnxFile, settings: ProviderOptions, own_options: dict[str, str]
    ) -> tuple[Any, cache.Entry | None]:
        """ONNX Runtime's session, and the entry in which its provider keeps what it has compiled."""
        sessions, cache_option = [], self.provider.cache_option

        def load(more_options: dict[str, str]) -> Any:
            options = _session_options(file, self.provider, settings)
            return stopping.run_aside(
                lambda: self._loaded(file, options, own_options | more_options),
                lambda: options.set_load_cancellation_flag(True),
            )

        def compile_into(folder: Path) -> cache.Findings:
            sessions.append(load({str(cache_option): str(folder)}))
            return cache.Findings(sources={})

        if cache_option is None or cache_option in own_options:
            return load({}), None
        # The provider never notices new weights or a new version of itself, so both go in the key.
        entry = cache.fetch((self.provider.name, ort.__version__, file.content_key()), compile_into)
        return sessions.pop() if sessions else load({cache_option: str(entry.folder.path)}), entry

    def _loaded(self, file: OnnxFile, options: Any, own_options: dict[str, str]) -> Any:
        try:
            return ort.InferenceSession(
                file.edited or str(file.path),
                options,
                providers=_provider_chain(self.provider, own_options, options),
                enable_fallback=0,
                disabled_optimizers=_unsafe_optimizers(file),
            )
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            if self.provider.is_cpu:
                raise Mil2OnnxError(f"ONNX Runtime cannot load {file.path}: {_message(error)}") from error
            raise self._fault_from(error, "cannot load the model") from error

    def _fault(self, what: str, cure: str | None = None) -> ProviderError:
        return ProviderError(f"the {self.provider.name} provider {what}: {cure or self.provider.cure()}")

    def _fault_from(self, error: Exception, what: str) -> ProviderError:
        message = _message(error)
        is_setup = any(word in message.lower() for word in self.provider.setup_words)
        return self._fault(f"{what} ({message})", None if is_setup else _GRAPH_CURE)

    def _node_groups(self) -> list[tuple[str, list[tuple[str, str]]]]:
        """The provider of each group of nodes, with their names and op types."""
        short = {provider.ort_name: provider.name for provider in (self.provider, providers.find("cpu"))}
        return [
            (short.get(group.ep_name, group.ep_name), [(x.name, x.op_type) for x in group.get_nodes()])
            for group in self.session.get_provider_graph_assignment_info()
        ]

    @property
    def placement(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for ep, nodes in self.groups:
            counts[ep] += len(nodes)
        return dict(+counts)

    def giving(self, names: Sequence[str]) -> "Engine | None":
        """The same loaded model with these outputs of its graph for results, if it has them all."""
        if self.interface.states or not {value.name for value in self.session.get_outputs()} >= set(names):
            return None
        engine = copy.copy(self)
        engine._output_names = list(names)
        return engine

    def run(self, feeds: Mapping[str, Array], state: StateBuffers) -> dict[str, Array]:
        """Calls the model. A call that fails or is stopped leaves the state as it was."""
        _wait_for_device(self.provider)
        try:
            outputs = self._run_stoppably(feeds, state)
        except _RuntimeFaultError as fault:
            raise self._failure(fault.args[0], feeds) from fault.args[0]
        if self.interface.states:
            state.commit()
        return outputs

    def _run_stoppably(self, feeds: Mapping[str, Array], state: StateBuffers) -> dict[str, Array]:
        size = sum(array.size for array in feeds.values()) + 1
        is_quick = size <= self._largest_quick_inputs * _QUICK_GROWTH
        started = time.perf_counter()
        try:
            outputs = self._attempt(stopping.run_watched if is_quick else stopping.run_aside, feeds, state)
        except _StoppedError:  # By a signal whose handler did not raise, so the call is still wanted.
            outputs = self._attempt(stopping.run_aside, feeds, state)
        was_quick = time.perf_counter() - started < _QUICK_SECONDS
        self._largest_quick_inputs = max(self._largest_quick_inputs, size) if was_quick else 0
        return outputs

    def _attempt(
        self, runner: Callable[..., dict[str, Array]], feeds: Mapping[str, Array], state: StateBuffers
    ) -> dict[str, Array]:
        options = _run_options()

        def stop() -> None:
            options.terminate = True

        def work() -> dict[str, Array]:
            try:
                values = self._values(options, feeds, state)
            except Exception as error:
                if not options.terminate:
                    raise _RuntimeFaultError(error) from error
                if _TERMINATED in str(error):
                    raise _StoppedError from None
                raise
            arrays = zip(self._output_names, map(np.asarray, values))
            return {name: array.astype(str) if array.dtype == object else array for name, array in arrays}

        return runner(work, stop)

    def _values(self, options: Any, feeds: Mapping[str, Array], state: StateBuffers) -> list[Array]:
        if not self.interface.states:
            return list(self.session.run(self._output_names, dict(feeds), options))
        with state.lock:
            if options.terminate:  # Before its thread began. A later call may own the state by now.
                raise RuntimeError(_TERMINATED)
            if self._in_place:
                return self._in_place.call(self.session, options, self._output_names, feeds, state)
            return self._run_bound(options, feeds, state)

    def _failure(self, error: Exception, feeds: Mapping[str, Array]) -> Mil2OnnxError:
        complaint = complaint_in(str(error))
        if complaint or self.provider.is_cpu:
            reason = printable(complaint) if complaint else _message(error)
            failure = RunError(f"the model failed on these inputs: {reason}")
            return overflow(self.interface, feeds) or failure
        self._require_inputs_that_run(feeds)
        return self._fault_from(error, "failed while running")

    def _require_inputs_that_run(self, feeds: Mapping[str, Array]) -> None:
        """Raises if the inputs fail on the CPU too, which tells bad inputs from a provider's fault."""
        cpu = providers.find("cpu")
        try:
            engine = Engine(self.file, cpu, ProviderOptions())
        except Mil2OnnxError:
            return
        engine.run(feeds, StateBuffers(self.interface.states))

    def _run_bound(self, options: Any, feeds: Mapping[str, Array], state: StateBuffers) -> list[Array]:
        """Runs with I/O binding, so that state stays in the provider's memory between calls."""
        binding = self.session.io_binding()
        for name, array in feeds.items():
            # bind_cpu_input would reject an optional input, as that is an initializer too.
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
        for name in self._output_names:
            binding.bind_output(name, *HOST)
        buffers, state_names = state.buffers(self.device), [port.name for port in self.interface.states]
        for name in state_names:
            current, following = buffers[name]
            binding.bind_ortvalue_input(name, current)
            binding.bind_ortvalue_output(name + STATE_SUFFIX, following)
        self.session.run_with_iobinding(binding, options)
        binding.synchronize_outputs()
        state.advance(state_names)
        return [value.numpy() for value in binding.get_outputs()[: len(self._output_names)]]
