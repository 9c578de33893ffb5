"""Finds the first MIL op whose result differs between two conversions, by the names that both keep."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mil2onnx.evaluation.comparison import Comparison, compare
from mil2onnx.interface import STATE_SUFFIX, Port
from mil2onnx.mil.types import Array
from mil2onnx.passes.masks import MASKED_IN_FP16
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.onnx_file import interface_of, read_onnx
from mil2onnx.runtime.providers import RunSettings
from mil2onnx.runtime.state import State
from mil2onnx.targets.nodes import running_nodes

_VALUES_AT_ONCE = 256  # Each batch costs a load, and all of a large model's would not fit in memory.


@dataclass(frozen=True)
class Divergence:
    op: str
    name: str
    place: str
    comparison: Comparison


@dataclass(frozen=True)
class Side:
    path: Path  # In a folder that we may write to.
    ep: str
    settings: RunSettings

    def run(self, feeds: Mapping[str, Array], probes: list[str] | None = None) -> dict[str, Array]:
        """One call from a fresh state. Gives the outputs, or else the `probes`, and the new state."""
        model, path = read_onnx(self.path), self.path
        interface = interface_of(model)
        if probes:
            model.graph.output.extend(value for value in model.graph.value_info if value.name in probes)
            path = path.with_name("probed.onnx")
            path.write_bytes(model.SerializeToString())
            interface = replace(interface, outputs=tuple(Port(name, "", ()) for name in probes))
        state = State(interface.states)
        outputs = Engine(path, interface, self.ep, self.settings).run(feeds, state)
        return outputs | {name + STATE_SUFFIX: array for name, array in state.arrays().items()}

    def values(self) -> list[str]:
        return [value.name for node in running_nodes(read_onnx(self.path).graph) for value in node.outputs]


def first_divergence(
    ours: Side, plain: Side, feeds: Mapping[str, Array], ops: Mapping[str, tuple[str, str]], min_snr: float
) -> Divergence | None:
    """`ops` has the kind and place of the op that gives each MIL value, in the program's order."""
    shared = set(ours.values()) & set(plain.values())
    names = [name for name in ops if name in shared]
    for start in range(0, len(names), _VALUES_AT_ONCE):
        batch = names[start : start + _VALUES_AT_ONCE]
        actual, expected = ours.run(feeds, batch), plain.run(feeds, batch)
        for name in batch:
            got, want = actual[name], expected[name]
            if got.dtype.kind == "f" and got.shape == want.shape:  # We raise masks on purpose.
                is_masked = (got <= MASKED_IN_FP16 / 2) & (want <= MASKED_IN_FP16 / 2)
                got, want = np.where(is_masked, 0, got), np.where(is_masked, 0, want)
            if not (comparison := compare(name, got, want, min_snr)).passed:
                return Divergence(ops[name][0], name, ops[name][1], comparison)
    return None
