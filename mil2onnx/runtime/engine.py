"""One ONNX file loaded on one provider, which never falls back to another by itself."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.interface import STATE_SUFFIX, Interface
from mil2onnx.mil.types import Array
from mil2onnx.runtime import providers
from mil2onnx.runtime.providers import ORT_NAMES, ProviderError, RunSettings
from mil2onnx.runtime.state import State

_ERRORS_ONLY, _SILENT = 3, 4
_LARGEST_FOLDED = "optimization.constant_folding_max_output_size_in_bytes"
_PROVIDER_FAULT = re.compile(r"cuda|cudnn|cublas|core ?ml|EP_?FAIL", re.IGNORECASE)
_SOURCE_PLACE = re.compile(r"\S*onnxruntime\S*\.(?:cc|h|mm|cu):\d+ (?:[^()\n]*\([^\n]*?\)(?: const)? )?")


def _message(error: Exception) -> str:
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    return printable(" ".join(_SOURCE_PLACE.sub("", text).split()))


class Engine:
    def __init__(self, path: Path, interface: Interface, ep: str, settings: RunSettings) -> None:
        self.path, self.interface, self.ep = path, interface, ep
        self.device = ("cuda", settings.device or 0) if ep == "cuda" else ("cpu", 0)
        options = ort.SessionOptions()
        options.log_severity_level = _SILENT if ep == "cpu" else _ERRORS_ONLY
        options.intra_op_num_threads = settings.threads or 0
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        # By default a weight of over 1 GB would be expanded again on every call.
        options.add_session_config_entry(_LARGEST_FOLDED, str(limits.GENERATED_TENSOR_BYTES))
        if not settings.optimizes:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if settings.profile_prefix:
            options.enable_profiling, options.profile_file_prefix = True, str(settings.profile_prefix)
        chain: list[Any] = [(ORT_NAMES[ep], providers.prepare(ep, path, interface, settings))]
        chain += [] if ep == "cpu" else [ORT_NAMES["cpu"]]
        try:
            self.session = ort.InferenceSession(str(path), options, providers=chain, enable_fallback=0)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            if ep == "cpu":
                raise Mil2OnnxError(f"ONNX Runtime cannot load {path}: {_message(error)}") from error
            raise self._fault(f"cannot load the model ({_message(error)})") from error
        if ORT_NAMES[ep] not in self.session.get_providers():
            raise self._fault("failed to start")
        self.groups = self._node_groups()
        if self.groups and ep not in self.placement:
            raise self._fault(
                "took none of the model's nodes, so all would run on the CPU", "see 'mil2onnx inspect --ep'"
            )

    def _fault(self, what: str, cure: str | None = None) -> ProviderError:
        return ProviderError(f"the {self.ep} provider {what}: {cure or providers.cure(self.ep)}")

    def _node_groups(self) -> list[tuple[str, list[tuple[str, str]]]]:
        """The provider of each group of nodes, with their names and op types."""
        short = {name: ep for ep, name in ORT_NAMES.items()}
        return [
            (
                short.get(group.ep_name, group.ep_name),
                [(node.name, node.op_type) for node in group.get_nodes()],
            )
            for group in self.session.get_provider_graph_assignment_info()
        ]

    @property
    def placement(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for ep, nodes in self.groups:
            counts[ep] += len(nodes)
        return dict(+counts)

    def run(self, feeds: Mapping[str, Array], state: State) -> dict[str, Array]:
        names = [port.name for port in self.interface.outputs]
        try:
            if self.interface.states or self.ep == "cuda":
                values = self._run_bound(names, feeds, state)
            else:
                values = self.session.run(names, dict(feeds))
        except Exception as error:
            if self.ep != "cpu" and _PROVIDER_FAULT.search(f"{type(error).__name__} {error}"):
                raise self._fault(f"failed while running ({_message(error)})") from error
            raise Mil2OnnxError(f"the model failed on these inputs: {_message(error)}") from error
        arrays = map(np.asarray, values)
        return {
            name: array.astype(str) if array.dtype == object else array for name, array in zip(names, arrays)
        }

    def _run_bound(self, names: list[str], feeds: Mapping[str, Array], state: State) -> list[Array]:
        """State stays in the provider's own memory from one call to the next."""
        binding = self.session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for name in names:
            binding.bind_output(name, "cpu")
        for name, (current, following) in state.buffers(self.device).items():
            binding.bind_ortvalue_input(name, current)
            binding.bind_ortvalue_output(name + STATE_SUFFIX, following)
        self.session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        state.advance()
        return [value.numpy() for value in binding.get_outputs()[: len(names)]]
