"""Writes a calibrated graph with ONNX Runtime's kernels for bytes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from mil2onnx.graph.nodes import F32, U8, Graph, Node, Origin, Tensor
from mil2onnx.mil.types import Array
from mil2onnx.passes.grids import STEPS, Grid
from mil2onnx.passes.integer_regions import GATES, MOVES, Regions, data_of

_CHANNEL_STEP = 4  # The fastest kernel takes only multiples of this many input channels.
_UNIT = Grid.between(0, 1)
_SAFE_READERS = ("Add", "Div", "Mul", "ReduceMean", "Sub", *GATES)


def in_integers(regions: Regions, layers: Collection[Node], outputs: Sequence[Tensor] = ()) -> Graph:
    """The graph with these layers on bytes. With `outputs`, it gives those in place of its own."""
    writer, steps = _Writer(regions), set(regions.around(layers))
    for node in regions.graph.nodes:
        if node in steps:
            writer.step(node)
        elif node.output not in writer.replaced:
            writer.nodes.append(node)
    return with_outputs(regions.graph, outputs, writer.nodes)


def with_switches(regions: Regions, switches: Mapping[Node, Tensor], outputs: Sequence[Tensor]) -> Graph:
    """A graph with each layer both ways. Its first inputs are the switches, which choose bytes if true."""
    nodes, makers = [], {regions.result(layer): layer for layer in switches}
    for node in regions.graph.nodes:
        if (layer := makers.get(node.output)) is None:
            nodes.append(node)
            continue
        writer, exact, rounded = _Writer(regions), *(Tensor(F32, node.output.shape) for _ in range(2))
        writer.origin = layer.origin
        writer.dequantize(*writer.convolution(layer), rounded)
        nodes += [*writer.nodes, Node(node.op, node.inputs, node.attributes, node.origin, [exact])]
        nodes.append(Node("Where", [switches[layer], rounded, exact], {}, node.origin, [node.output]))
    return with_outputs(regions.graph, outputs, nodes, list(dict.fromkeys(switches.values())))


def with_outputs(
    graph: Graph, outputs: Sequence[Tensor], nodes: Sequence[Node] = (), more_inputs: Sequence[Tensor] = ()
) -> Graph:
    """A copy of the graph that gives these values, and its states."""
    results = [*outputs, *graph.states.values()] if outputs else graph.outputs
    copy = Graph([*more_inputs, *graph.inputs], list(nodes or graph.nodes), results, graph.state_count).copy()
    copy.prune()
    return copy


def _stored(array: Array) -> Tensor:
    return Tensor(array.dtype, array.shape, load=lambda: array)


class _Writer:
    """Adds nodes as they are given. The graph is finished, so nothing may simplify it."""

    def __init__(self, regions: Regions) -> None:
        self._regions, self.origin = regions, Origin()
        self.nodes: list[Node] = []
        self.replaced: set[Tensor] = set()
        self._bytes: dict[Tensor, tuple[Tensor, Grid]] = {}
        self._constants: dict[Grid, list[Tensor]] = {}

    def step(self, node: Node) -> None:
        """Adds a node's form for bytes, and its results in floats too, for whatever still reads those."""
        self.origin = node.origin
        if node.op in MOVES:
            x, grid = self._in_bytes(node[0])
            results = {y: (Tensor(U8, y.shape), grid) for y in node.outputs}
            moved = [codes for codes, _ in results.values()]
            inputs = [x, *node.inputs[1:]]
            if node.op == "Pad":
                inputs[2:3] = [self._of(grid)[1]]
            self.nodes.append(Node(node.op, inputs, node.attributes, node.origin, moved))
        else:
            made = self.convolution(node) if node.op == "Conv" else self._arithmetic(node)
            results = {self._regions.result(node): made}
        for result, (codes, grid) in results.items():
            self._bytes[result] = codes, grid
            self.replaced.add(result)
            self.dequantize(codes, grid, result)

    def convolution(self, node: Node) -> tuple[Tensor, Grid]:
        (x, grid), result = self._in_bytes(node[0]), self._regions.grids[self._regions.result(node)]
        weights = self._regions.weights(node, grid)
        codes, missing = weights.codes, -weights.codes.shape[1] % _CHANNEL_STEP
        if missing and node.attributes["group"] == 1:
            pads = np.zeros((2, x.rank), np.int64)
            pads[1, 1] = missing
            codes, shape = np.pad(codes, pads.T), (x.shape[0], x.shape[1] + missing, *x.shape[2:])
            x = self._add("Pad", [x, _stored(pads.ravel())], Tensor(U8, shape))
        inputs = [x, *self._of(grid), _stored(codes), _stored(weights.scales), _stored(np.zeros((), np.int8))]
        inputs += [*self._of(result), _stored(weights.bias)]
        return self._add("QLinearConv", inputs, Tensor(U8, node.output.shape), **node.attributes), result

    def dequantize(self, codes: Tensor, grid: Grid, result: Tensor) -> None:
        inputs = [codes, *self._of(grid)]
        if all(user is None or user.op in _SAFE_READERS for user in self._regions.users[result]):
            self._add("DequantizeLinear", inputs, result)
        else:
            # As it loads a file, ONNX Runtime rounds the weights of a float layer that is between a
            # DequantizeLinear and a QuantizeLinear. A sum of one operand keeps it from that.
            self._add("Sum", [self._add("DequantizeLinear", inputs, Tensor(F32, result.shape))], result)

    def _arithmetic(self, node: Node) -> tuple[Tensor, Grid]:
        operands = [x for codes, grid in map(self._in_bytes, data_of(node)) for x in (codes, *self._of(grid))]
        grid = _UNIT if node.op in GATES else self._regions.grids[self._regions.result(node)]
        op, inputs, attributes = node.op, [*operands, *self._of(grid)], dict(node.attributes)
        if op == "Concat":
            inputs = [*self._of(grid), *operands]
        elif op in ("GlobalAveragePool", "ReduceMean"):
            op, attributes = "GlobalAveragePool", {"channels_last": 0}
        elif op == "HardSigmoid":  # It is x + beta / alpha, on a grid that ends at 0 and at 1 / alpha.
            alpha, beta = node.attributes["alpha"], node.attributes["beta"]
            shift = [_stored(np.ones((), U8)), *self._of(Grid(beta / alpha, 0))]
            op, inputs, attributes = "Add", [*operands, *shift, *self._of(Grid(1 / alpha / STEPS, 0))], {}
        result = Tensor(U8, node.output.shape)
        return self._add(f"com.microsoft.QLinear{op}", inputs, result, **attributes), grid

    def _in_bytes(self, x: Tensor) -> tuple[Tensor, Grid]:
        if x not in self._bytes:
            grid = self._regions.grids[x]
            self._bytes[x] = self._add("QuantizeLinear", [x, *self._of(grid)], Tensor(U8, x.shape)), grid
        return self._bytes[x]

    def _of(self, grid: Grid) -> list[Tensor]:
        if grid not in self._constants:
            self._constants[grid] = [_stored(np.array(grid.scale, F32)), _stored(np.array(grid.zero, U8))]
        return self._constants[grid]

    def _add(self, op: str, inputs: Sequence[Tensor], result: Tensor, **attributes: Any) -> Tensor:
        self.nodes.append(Node(op, list(inputs), attributes, self.origin, [result]))
        return result
