"""A stand-in for ONNX Runtime, which has any provider and computes on the CPU.

Its Core ML provider takes the nodes that the real one takes, and keeps that one's rules.
"""

from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime as ort
import pytest

from tests.coreml_stand_in import CoreMLProvider

CPU, CUDA, COREML = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "CoreML"))
UNOPTIMIZED = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # As the first-run check loads its reference.


def _with_weights(model, options):
    if not isinstance(model, bytes):
        return onnx.load(model)
    proto = onnx.ModelProto.FromString(model)
    folder = options.get_session_config_entry("session.model_external_initializers_file_folder_path")
    onnx.load_external_data_for_model(proto, folder)
    return proto


def _group(provider, nodes):
    listed = [SimpleNamespace(name=node.name, op_type=node.op) for node in nodes]
    return SimpleNamespace(ep_name=provider, get_nodes=lambda: listed)


class _RecordedBinding:
    def __init__(self, real):
        self.real, self.feeds = real, {}

    def bind_ortvalue_input(self, name, value):
        self.feeds[name] = value.numpy()
        self.real.bind_ortvalue_input(name, value)

    def __getattr__(self, name):
        return getattr(self.real, name)


@pytest.fixture
def fake(monkeypatch):
    """`machine.distort` changes the outputs of every provider but the CPU, given their names."""
    machine = SimpleNamespace(
        distort=None, providers=[CUDA, COREML, CPU], fault=None, loads=[], preloads=0, devices=[]
    )
    real_session, real_value = ort.InferenceSession, ort.OrtValue.ortvalue_from_numpy

    class FakeSession:
        def __init__(self, path, options, providers, enable_fallback, **others):
            assert not enable_fallback
            self.name, settings = providers[0]
            self.fault = machine.fault if self.name != CPU else None
            file = None if isinstance(path, bytes) else Path(path)
            self.core_ml = CoreMLProvider(_with_weights(path, options)) if self.name == COREML else None
            if (file or self.core_ml) and options.graph_optimization_level != UNOPTIMIZED:
                load = SimpleNamespace(path=file, provider=self.name, options=settings, core_ml=self.core_ml)
                machine.loads.append(load)
            if self.fault == "load":
                raise RuntimeError("out of resources")
            self.real = real_session(path, options, providers=[CPU], **others)

        def get_providers(self):
            return [CPU] if self.fault == "libraries" else [self.name, CPU]

        def get_provider_graph_assignment_info(self):
            if self.core_ml:
                partitions = [_group(COREML, nodes) for nodes in self.core_ml.partitions]
                return [*partitions, _group(CPU, self.core_ml.cpu_nodes)]
            nodes = [
                node for group in self.real.get_provider_graph_assignment_info() for node in group.get_nodes()
            ]
            name = CPU if self.fault == "nodes" else self.name
            return [
                SimpleNamespace(ep_name=name, get_nodes=lambda: nodes[1:]),
                SimpleNamespace(ep_name=CPU, get_nodes=lambda: nodes[:1]),
            ]

        def __getattr__(self, name):
            if name.startswith("run") and self.name != CPU and machine.fault == "run":
                raise RuntimeError("CUDA failure 700")
            return getattr(self, f"_{name}") if name.startswith("run") else getattr(self.real, name)

        def io_binding(self):
            return _RecordedBinding(self.real.io_binding())

        def _run_with_iobinding(self, binding, options=None):
            self.real.run_with_iobinding(binding.real, options)
            if self.core_ml:
                self.core_ml.check(binding.feeds)

        def _run(self, names, feeds, options=None):
            values = self.real.run(names, feeds, options)
            if self.core_ml:
                self.core_ml.check(feeds)
            return (
                list(map(machine.distort, names, values)) if machine.distort and self.name != CPU else values
            )

    def value(array, *device):
        machine.devices += [device] if device else []
        return real_value(array)

    monkeypatch.setattr(ort, "get_available_providers", lambda: machine.providers)
    monkeypatch.setattr(ort, "get_ep_devices", list)
    monkeypatch.setattr(ort, "InferenceSession", FakeSession)
    monkeypatch.setattr(ort, "preload_dlls", lambda: setattr(machine, "preloads", machine.preloads + 1))
    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_numpy", value)
    return machine
