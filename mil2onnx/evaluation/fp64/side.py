"""A side of a comparison that NumPy computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mil2onnx.evaluation.fp64.budget import require_affordable
from mil2onnx.evaluation.fp64.evaluator import Evaluator
from mil2onnx.evaluation.sides import Side
from mil2onnx.interface import STATE_SUFFIX
from mil2onnx.mil.types import Array
from mil2onnx.runtime.feeds import fit_all


@dataclass(frozen=True, kw_only=True)
class Fp64Side(Side):
    """A side that NumPy computes. Raises `OutOfReachError` for a model that is too large or cannot run."""

    on_runtime: Side  # The same file and given values, as ONNX Runtime computes them.
    evaluator: Evaluator
    is_noisy: bool = False

    @classmethod
    def like(cls, side: Side) -> "Fp64Side":
        require_affordable(side.nodes)
        same = side.file, side.provider, side.settings, side.state, side.given
        return cls(*same, on_runtime=side, evaluator=Evaluator(side.file.path))

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        interface = self.file.interface
        states = [port.name + STATE_SUFFIX for port in interface.states]
        return self.probe(feeds, [port.name for port in interface.outputs] + states)

    def probe(self, feeds: Mapping[str, Array], names: Sequence[str]) -> dict[str, Array]:
        known = {**fit_all(self.file.interface, feeds), **self._first_state().arrays(), **self.given}
        values = self.evaluator.values(names, known, self.is_noisy)
        return {name: array.astype(str) if array.dtype == object else array for name, array in values.items()}
