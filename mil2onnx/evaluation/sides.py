"""One side of a comparison: a file, on a provider."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from mil2onnx.interface import STATE_SUFFIX
from mil2onnx.mil.types import Array
from mil2onnx.placement.views import NodeView, running_nodes
from mil2onnx.runtime import providers
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.feeds import fit_all
from mil2onnx.runtime.onnx_file import OnnxFile, read_onnx
from mil2onnx.runtime.providers import Provider, RunSettings
from mil2onnx.runtime.state_buffers import StateBuffers


@dataclass(frozen=True)
class Side:
    file: OnnxFile
    provider: Provider
    settings: RunSettings

    @classmethod
    def reference(cls, file: OnnxFile, threads: int | None = None) -> "Side":
        """On the CPU with the runtime's optimiser off, so that it shares no rewrite with the other side."""
        cpu = providers.fallback()
        return cls(file, cpu, RunSettings(ep=cpu.name, threads=threads, optimizes=False))

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """One call from a fresh state. Gives the outputs and the new state."""
        state = StateBuffers(self.file.interface.states)
        outputs = self._outputs(self.file, feeds, state)
        return outputs | {name + STATE_SUFFIX: array for name, array in state.arrays().items()}

    def probe(self, feeds: Mapping[str, Array], names: Sequence[str]) -> dict[str, Array]:
        """These values of the graph, in one call from a fresh state."""
        return self._outputs(self.file.probed(names), feeds, StateBuffers(self.file.interface.states))

    def _outputs(self, file: OnnxFile, feeds: Mapping[str, Array], state: StateBuffers) -> dict[str, Array]:
        return Engine(file, self.provider, self.settings).run(fit_all(file.interface, feeds), state)

    @cached_property
    def makers(self) -> dict[str, NodeView]:
        """The node that gives each run-time value, in the graph's order."""
        nodes = running_nodes(read_onnx(self.file.path).graph)
        return {value.name: node for node in nodes for value in node.outputs}

    def values_shared_with(self, other: "Side") -> list[str]:
        """Those that have a MIL name. The steps within an op, which have a slash in theirs, may differ."""
        return [name for name in self.makers if "/" not in name and name in other.makers]
