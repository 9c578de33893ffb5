"""Finds the ranges of a graph's values on samples, and the convolutions that must stay in floats."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from mil2onnx.evaluation.samples import Calls, replayed, spread
from mil2onnx.graph.nodes import BOOL, Graph, Node, Tensor
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.types import Array
from mil2onnx.options import Progress
from mil2onnx.passes import integer_graph
from mil2onnx.passes.grids import Tally
from mil2onnx.passes.integer_regions import Regions, products_in
from mil2onnx.runtime.engine import Engine

Loader: TypeAlias = Callable[[Graph, Interface], Engine]

WANTED_DB = 18.0  # Of each judged value. It is 3 dB over what `verify` asks of a quantised model.
_JUDGING_SAMPLES, _RANKING_SAMPLES = 8, 2
_MOST_CALLS = 32  # Of each such sample, in a model with state.
_MOST_GROUPS = 64  # Each costs a run of the ranking samples, so a deeper model's layers are ranked in groups.


class Calibration:
    def __init__(
        self,
        regions: Regions,
        interface: Interface,
        samples: Sequence[Calls],
        load: Loader,
        progress: Progress,
    ) -> None:
        self._regions, self._interface, self._samples = regions, interface, samples
        self._load, self._progress, self._judged = load, progress, regions.judged_values()

    def measure_ranges(self) -> None:
        tallies = {value: Tally() for value in self._regions.values}
        engine = self._engine(integer_graph.with_outputs(self._regions.graph, list(tallies)))
        for done, calls in enumerate(self._samples):
            self._progress("Calibrating", done, len(self._samples))
            for arrays in replayed(engine, [calls]):
                for tally, array in zip(tallies.values(), arrays.values(), strict=True):
                    tally.add(array)
        self._regions.calibrate(tallies)

    def worst_layers(self) -> list[Node]:
        """The fewest layers that must stay in floats for the model to reach `WANTED_DB`."""
        layers, samples = self._regions.layers, self._some_samples(_JUDGING_SAMPLES)

        def results(floats: Sequence[Node]) -> list[dict[str, Array]]:
            chosen = [layer for layer in layers if layer not in floats]
            engine = self._engine(integer_graph.in_integers(self._regions, chosen, self._judged))
            return list(replayed(engine, samples))

        exact = results(layers)

        def is_enough(floats: Sequence[Node]) -> bool:
            return max(_noise(results(floats), exact)) <= 10 ** (-WANTED_DB / 10)

        if not layers or is_enough([]):
            return []
        ranked = self._ranked()
        too_few, enough = 0, len(ranked)
        while enough - too_few > 1:
            self._progress("Choosing layers", len(ranked) - (enough - too_few), len(ranked))
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if is_enough(ranked[:middle]) else (middle, enough)
        return ranked[:enough]

    def _ranked(self) -> list[Node]:
        """The layers by the error that each causes alone, for the work that it does, the worst first."""
        layers, samples = self._regions.layers, self._some_samples(_RANKING_SAMPLES)
        size = math.ceil(len(layers) / _MOST_GROUPS)
        groups = {f"switch/{at}": layers[at : at + size] for at in range(0, len(layers), size)}
        switches: dict[Node, Tensor] = {}
        for group in groups.values():
            switches |= dict.fromkeys(group, Tensor(BOOL, (1,)))
        engine = self._engine(
            integer_graph.with_switches(self._regions, switches, self._judged), list(groups)
        )

        def results(on: str | None) -> list[dict[str, Array]]:
            return list(replayed(engine, samples, **{name: np.array([name == on]) for name in groups}))

        exact, harm = results(None), {}
        # Even a layer with few products takes time to read and write its values.
        least_work = sum(map(products_in, layers)) / len(groups)
        for done, (name, group) in enumerate(groups.items()):
            self._progress("Ranking layers", done, len(groups))
            harm[name] = sum(_noise(results(name), exact)) / (least_work + sum(map(products_in, group)))
        return [layer for name in sorted(groups, key=lambda name: -harm[name]) for layer in groups[name]]

    def _some_samples(self, count: int) -> list[Calls]:
        return [calls[:_MOST_CALLS] for calls in spread(self._samples, count)]

    def _engine(self, graph: Graph, switches: Iterable[str] = ()) -> Engine:
        """Loads a graph that has the model's inputs, and other outputs."""
        outputs = (
            Port(name=f"probe/{i}", dtype=x.dtype.name, shape=tuple(f"probe/{i}/{n}" for n in range(x.rank)))
            for i, x in enumerate(graph.returned)
        )
        inputs = (*(Port(name=name, dtype="bool", shape=(1,)) for name in switches), *self._interface.inputs)
        return self._load(graph, replace(self._interface, inputs=inputs, outputs=tuple(outputs)))


def _noise(actual: Sequence[Mapping[str, Array]], exact: Sequence[Mapping[str, Array]]) -> Iterator[float]:
    """For each output, the power of its error over all calls, as a share of the signal's."""
    for name in exact[0]:
        noise = signal = 0.0
        for got, want in ((a[name], b[name].astype(np.float64)) for a, b in zip(actual, exact)):
            is_finite = np.isfinite(want)
            noise += (
                np.square(got[is_finite] - want[is_finite]).sum() if got.shape == want.shape else math.inf
            )
            signal += np.square(want[is_finite]).sum()
        yield math.inf if math.isnan(noise) else noise / (signal or 1)
