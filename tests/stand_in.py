"""A stand-in for ONNX Runtime, which has any provider and computes on the CPU."""

from pathlib import Path
from types import SimpleNamespace

import onnxruntime as ort
import pytest

CPU, CUDA, COREML = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "CoreML"))
UNOPTIMIZED = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # As the first-run check loads its reference.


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
            if not isinstance(path, bytes) and options.graph_optimization_level != UNOPTIMIZED:
                machine.loads.append(SimpleNamespace(path=Path(path), provider=self.name, options=settings))
            if self.fault == "load":
                raise RuntimeError("out of resources")
            self.real = real_session(path, options, providers=[CPU], **others)

        def get_providers(self):
            return [CPU] if self.fault == "libraries" else [self.name, CPU]

        def get_provider_graph_assignment_info(self):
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
            return self._distorted_run if name == "run" else getattr(self.real, name)

        def _distorted_run(self, names, feeds, options=None):
            values = self.real.run(names, feeds, options)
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
