"""One side of a comparison: a file, on a provider."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from mil2onnx.interface import STATE_SUFFIX
from mil2onnx.mil.types import Array
from mil2onnx.options import ProviderOptions
from mil2onnx.placement.views import NodeView, ValueView, running_nodes
from mil2onnx.runtime import providers
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.feeds import fit_all
from mil2onnx.runtime.onnx_file import OnnxFile, read_onnx
from mil2onnx.runtime.providers import Provider
from mil2onnx.runtime.state_buffers import StateBuffers


@dataclass(frozen=True)
class Side:
    file: OnnxFile
    provider: Provider
    settings: ProviderOptions
    state: Mapping[str, Array] = field(default_factory=dict)  # What every call starts from. Empty for zeros.
    given: Mapping[str, Array] = field(default_factory=dict)  # Values of the graph that it does not compute.
    engine: Engine | None = None  # An engine that has the file loaded already.

    @classmethod
    def reference(cls, file: OnnxFile, threads: int | None = None) -> "Side":
        """A side on the CPU with the optimiser off, so that it shares no rewrite with the other side."""
        cpu = providers.find("cpu")
        return cls(file, cpu, ProviderOptions(threads=threads, optimizes=False))

    def giving(self, values: Mapping[str, Array]) -> "Side":
        """This side, with these values of its graph given instead of computed."""
        if not values:
            return self
        types = {value.name: value.dtype for node in self.makers.values() for value in node.outputs}
        typed = {
            name: array if types[name] == ValueView.dtype else array.astype(types[name])
            for name, array in values.items()
        }
        return replace(self, given={**self.given, **typed})

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Makes one call, and returns the outputs and the new state."""
        state = self._first_state()
        return with_state(self._outputs(self.file, feeds, state), state)

    def probe(self, feeds: Mapping[str, Array], names: Sequence[str]) -> dict[str, Array]:
        """Makes one call, and returns these values of the graph."""
        state = self._first_state()
        if self.engine and not self.given and (loaded := self.engine.giving(names)):
            values = loaded.run(fit_all(self.file.interface, feeds), state)
        else:
            values = self._outputs(self.file.probed(names), feeds, state)
        # A new state among them would otherwise be a view of buffers that are about to be freed.
        return values | {name: array for name, array in with_state({}, state).items() if name in values}

    def _first_state(self) -> StateBuffers:
        state = StateBuffers(self.file.interface.states)
        if self.state:
            state.restore(self.state)
        return state

    def _outputs(self, file: OnnxFile, feeds: Mapping[str, Array], state: StateBuffers) -> dict[str, Array]:
        engine = Engine(file.taking(self.given) if self.given else file, self.provider, self.settings)
        return engine.run({**fit_all(file.interface, feeds), **self.given}, state)

    @cached_property
    def nodes(self) -> list[NodeView]:
        """The nodes that run on every call."""
        return running_nodes(read_onnx(self.file.path).graph)

    @cached_property
    def makers(self) -> dict[str, NodeView]:
        """The node that gives each run-time value, in the graph's order."""
        return {value.name: node for node in self.nodes for value in node.outputs}

    def values_shared_with(self, other: "Side") -> list[str]:
        """The MIL values that both sides have. An op's inner steps, named with a slash, may differ."""
        return [name for name in self.makers if "/" not in name and name in other.makers]

    def drawn_values(self, other: "Side") -> list[str]:
        """The first values after each random node that both sides have."""
        return self.first_after(lambda node: node.is_random, set(self.values_shared_with(other)))

    def first_after(self, is_chosen: Callable[[NodeView], bool], shared: Collection[str]) -> list[str]:
        """The first `shared` values that follow from each chosen node."""
        unshared: set[str] = set()
        found = []
        for name, node in self.makers.items():
            if is_chosen(node) or not unshared.isdisjoint(node.reads):
                if name in shared:
                    found.append(name)
                else:
                    unshared.add(name)
        return found

    def steps_to(self, names: Iterable[str], shared: Collection[str]) -> tuple[list[NodeView], list[str]]:
        """The nodes that give `names` from the last `shared` values before them, and those values."""
        steps = set(names)
        waiting = [read for name in steps for read in self.makers[name].reads]
        sources = set()
        while waiting:
            name = waiting.pop()
            if name in shared:
                sources.add(name)
            elif name in self.makers and name not in steps:
                steps.add(name)
                waiting += self.makers[name].reads
        nodes = [node for name, node in self.makers.items() if name in steps]
        return nodes, [name for name in self.makers if name in sources]

    def following(self, name: str) -> set[str]:
        """A value, and all that are computed from it."""
        found = {name}
        for later, node in self.makers.items():
            if not found.isdisjoint(node.reads):
                found.add(later)
        return found


def with_state(outputs: Mapping[str, Array], state: StateBuffers) -> dict[str, Array]:
    return {**outputs, **{name + STATE_SUFFIX: array for name, array in state.arrays().items()}}
