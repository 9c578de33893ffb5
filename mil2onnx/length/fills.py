"""Finds what to pad each input with, so that the model's masks hide the padding."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from mil2onnx.graph import dims
from mil2onnx.graph.nodes import Graph, Node, Tensor
from mil2onnx.length.probe import Probe
from mil2onnx.mil.types import Array
from mil2onnx.passes.flow import reached
from mil2onnx.passes.hidden_keys import masks_of
from mil2onnx.passes.token_axes import Axes

_MOST_TRIALS = 200


class Fill(NamedTuple):
    """The values that an input has for a token of the text, and for padding."""

    text: float
    padding: float


def _candidates(x: Tensor, compared: list[float]) -> Iterator[Fill]:
    """Fills to try: a mask of ones, a mask that is added, an id that marks padding, a mask of zeros."""
    yield Fill(1, 0)
    if x.is_float:
        yield from (Fill(0, -math.inf), Fill(0, float(np.finfo(x.dtype).min)))
    if x.dtype.kind != "b":
        most = np.finfo(x.dtype).max if x.is_float else np.iinfo(x.dtype).max
        yield from (Fill(number + 1, number) for number in compared if 0 <= number < most)
    yield Fill(0, 1)


def _filled(x: Tensor, key_axis: int, count: int, fill: Fill) -> Array:
    values = np.full(dims.static(x.shape) or (), fill.text, x.dtype)
    np.moveaxis(values, key_axis, 0)[count:] = fill.padding
    return values


def probes(fills: Mapping[Tensor, Fill], token_axes: Mapping[Tensor, Axes], length: int) -> list[Probe]:
    """The shortest text, a middling one, and the longest that has padding."""
    return [
        Probe(count, {x: _filled(x, token_axes[x][-1], count, fill) for x, fill in fills.items()})
        for count in dict.fromkeys((1, length // 2, length - 1))
    ]


def hiding_fills(
    graph: Graph, masked: list[Node], token_axes: Mapping[Tensor, Axes], length: int
) -> dict[Tensor, Fill]:
    """The fills that hide the padding, for the inputs that masks are made from. Empty if none do."""
    sources: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in graph.nodes:
        sources |= dict.fromkeys(node.outputs, node.operands)
    for node in masked:
        before = reached(masks_of(node), sources)
        if inputs := [x for x in token_axes if x in before]:
            tests = (each for each in graph.nodes if each.op == "Equal" and each.output in before)
            numbers = sorted({n for test in tests for x in test.operands if (n := x.scalar()) is not None})
            for trial in islice(product(*(_candidates(x, numbers) for x in inputs)), _MOST_TRIALS):
                fills = dict(zip(inputs, trial))
                if all(probe.hides_padding(node) for probe in probes(fills, token_axes, length)):
                    return fills
            break
    return {}
