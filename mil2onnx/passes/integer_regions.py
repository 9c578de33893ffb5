"""Finds the convolutions of a finished graph that can run on bytes, and the ops between them that can too."""

from collections.abc import Collection, Mapping

from mil2onnx.graph import dims, folding, inference
from mil2onnx.graph.nodes import F32, Graph, Node, Tensor
from mil2onnx.graph.rewrite import users_in
from mil2onnx.passes.grids import Grid, Tally, Weights
from mil2onnx.passes.matching import clip_bounds

MOVES = ("MaxPool", "Pad", "Resize", "Slice", "Split")  # These give their operand's values, or zeros.
GATES = ("HardSigmoid", "Sigmoid")  # These give values from 0 to 1.
_ARITHMETIC = ("Add", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "ReduceMean")
_CHOICES = ("ArgMax", "ArgMin", "Loop", "Multinomial", "NonMaxSuppression", "NonZero", "TopK")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "DynamicQuantizeMatMul", "MatMulNBits")


def data_of(node: Node) -> list[Tensor]:
    """The operands that are bytes when the node runs on bytes."""
    return node.operands if node.op in ("Add", "Concat", "Mul") else node.operands[:1]


def is_layer(node: Node) -> bool:
    """Whether the node multiplies a run-time value by weights."""
    return node.op.rpartition(".")[2] in _LAYERS and node[0].is_constant != node[1].is_constant


def _has_byte_kernel(node: Node) -> bool:
    if node.op not in ("Conv", *_ARITHMETIC, *GATES, *MOVES):
        return False
    if any(x.dtype != F32 or x.is_constant or x.rank < 3 for x in (*data_of(node), *node.outputs)):
        return False
    match node.op:
        case "Conv":
            return all(x.load or folding.steps_to(x) for x in node.operands[1:])
        case "HardSigmoid":
            return bool(node.attributes["alpha"] > 0 and node.attributes["beta"] > 0)
        case "MaxPool":
            return node[0].rank == 4 and len(node.outputs) == 1
        case "Pad":
            return node.optional(2) is None or node[2].scalar() == 0
        case "Resize":
            crops = node.attributes["coordinate_transformation_mode"] == "tf_crop_and_resize"
            return node.attributes["mode"] == "nearest" and not crops
        case "ReduceMean":
            is_global = sorted(inference.reduced_axes(node)) == list(range(2, node[0].rank))
            return is_global and bool(node.attributes["keepdims"])
    return True


def _is_saturation(node: Node) -> bool:
    """Whether the node only bounds its operand, as the ends of its result's grid do by themselves."""
    bounds = clip_bounds(node)
    return node.op == "Relu" or (bounds is not None and bounds[0] <= 0 <= bounds[1])


class Regions:
    """A graph's `steps`, which are its nodes that have a kernel for bytes, and what they are rounded to."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.users = graph, users_in(graph)
        self._saturations = set(filter(_is_saturation, graph.nodes))
        self.steps = list(filter(_has_byte_kernel, graph.nodes))
        self.steps = self.around(self.layers)
        self.grids: dict[Tensor, Grid] = {}
        self._tallies: Mapping[Tensor, Tally] = {}
        self._weights: dict[tuple[Node, Grid], Weights] = {}

    @property
    def layers(self) -> list[Node]:
        return [node for node in self.steps if node.op == "Conv"]

    @property
    def values(self) -> list[Tensor]:
        """The values that need a grid."""
        return list(dict.fromkeys(x for node in self.steps for x in (*data_of(node), self.result(node))))

    def result(self, node: Node) -> Tensor:
        """A step's result, after any ReLU and Clip that its grid stands in for."""
        result = node.output
        while node.op in ("Add", "Conv") and len(self.users[result]) == 1:
            if (user := self.users[result][0]) is None or user not in self._saturations:
                break
            result = user.output
        return result

    def calibrate(self, tallies: Mapping[Tensor, Tally]) -> None:
        """Chooses the grid of each of `values`. A step that lacks one is a step no more."""
        self._tallies = tallies
        self.grids = {x: grid for x, tally in tallies.items() if (grid := tally.grid(self._floor(x)))}
        self.steps = [x for x in self.steps if self.grids.keys() >= {*data_of(x), self.result(x)}]

    def weights(self, layer: Node, grid: Grid) -> Weights:
        """A layer's weights for an input on this grid."""
        if (layer, grid) not in self._weights:
            self._weights[layer, grid] = Weights.of(layer, grid, self._tallies[layer[0]].channel_means)
        return self._weights[layer, grid]

    def around(self, layers: Collection[Node]) -> list[Node]:
        """These layers, and the steps that lead from one of them to another, in the graph's order."""
        chosen = set(layers)
        leading, wanted = [], set[Tensor]()
        for node in reversed(self.steps):
            is_wanted = not wanted.isdisjoint([*node.outputs, self.result(node)])
            if node in chosen or (is_wanted and node.op != "Conv"):
                leading.append(node)
                wanted.update(data_of(node))
        found, rounded = [], set[Tensor]()
        for node in reversed(leading):
            floats = [x for x in data_of(node) if x not in rounded]
            is_gated = node.op == "Mul" and len(floats) == 1 and floats[0].made_by(*GATES)
            if node in chosen or not floats or is_gated:
                found.append(node)
                rounded.update([*data_of(node), *node.outputs, self.result(node)])
        return found

    def judged_values(self) -> list[Tensor]:
        """The values whose error is the model's: its float outputs, and the results of its last layers.

        Outputs that follow from a choice, such as of boxes, are left out: a near tie can change them wholly.
        """
        chosen = set[Tensor]()
        for node in self.graph.nodes:
            if node.op in _CHOICES or node.op.startswith("Random") or not chosen.isdisjoint(node.operands):
                chosen.update(node.outputs)
        outputs = self.graph.returned
        return list(dict.fromkeys([*self._ends(), *(x for x in outputs if x.is_float and x not in chosen)]))

    def _ends(self) -> list[Tensor]:
        """The results of the layers that no other layer follows."""
        ends, feeds_a_layer = [], set[Tensor]()
        for node in reversed(self.graph.nodes):
            is_inner = not feeds_a_layer.isdisjoint(node.outputs)
            if is_layer(node) and not is_inner:
                ends.append(self.result(node))
            if is_layer(node) or is_inner:
                feeds_a_layer.update(node.operands)
        return ends

    def _floor(self, x: Tensor) -> float:
        """The value below which nothing depends on `x`, as is so where only a hardswish reads it."""
        match self.users[x]:
            case [Node(op="HardSigmoid") as gate, Node(op="Mul") as product] if gate in self.steps:
                if gate.output in product.operands:
                    return float(-gate.attributes["beta"] / gate.attributes["alpha"])
        return -float("inf")


def products_in(layer: Node) -> float:
    """The multiplications of a convolution, at the least size of its input."""
    return float(max(dims.low(layer.output.size), 1) * dims.low(dims.product(layer[1].shape[1:])))
