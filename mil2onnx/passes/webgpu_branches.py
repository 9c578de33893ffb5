"""Keeps branches right on WebGPU, whose If mishandles the values that cross between it and the CPU.

A CPU node in a branch reads a value from outside before the GPU has computed it, and a result that the CPU
computed is lost. So such values go through a Where that changes nothing, which the GPU runs. Loops in place
of the branches would do too, but OpenVINO gets those wrong.
"""

from mil2onnx.graph.folding import MOST_ITEMS, evaluate
from mil2onnx.graph.nodes import BOOL, F16, F32, I32, I64, ElementType, Graph, Node, Origin, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.graph.simplify import RESHAPES

# WebGPU has kernels for these on floats, and no optimiser removes them.
_KERNELS = """Abs Concat Conv Exp Gemm InstanceNormalization LayerNormalization Log MatMul Pad ReduceL1
    ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Sigmoid Softmax Sqrt Tanh"""
_ON_THE_GPU = frozenset(_KERNELS.split())
_ARITHMETIC = ("Add", "Div", "Mul", "Sub")  # These are removed if their constant changes nothing.
_MOVES = ("Cast", "Expand", "Slice", "Transpose", *RESHAPES)
_GPU_TYPES = (F16, F32, I32)


def _is_on_the_gpu(node: Node) -> bool:
    data = [x for x in node.operands if x.dtype != I64]
    does_work = node.op in _ARITHMETIC and all(x.scalar() not in (0, 1) for x in node.operands)
    return (node.op in _ON_THE_GPU or does_work) and all(x.dtype in (F16, F32) for x in (*data, node.output))


def _type_on_the_gpu(x: Tensor) -> ElementType | None:
    if x.dtype in _GPU_TYPES:
        return x.dtype
    return I32 if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else None


def _is_move(node: Node) -> bool:
    """Whether the GPU runs it, unless an optimiser removes it."""
    return node.op in _MOVES and node[0].dtype in (F16, F32) and node.output.dtype in (F16, F32)


class _Branch:
    """Rebuilds a branch. Its nodes are added as they are written, as a Where of equal values would vanish."""

    def __init__(self, branch: Graph, test: Tensor, origin: Origin) -> None:
        self._test, self._origin, self._outermost = test, origin, set(branch.nodes)
        self._own = {y for node in branch.walk() for y in node.outputs}
        self._own.update(x for node in branch.walk() for inner in node.subgraphs for x in inner.inputs)
        self._copies: dict[Tensor, Tensor] = {}
        self.nodes: list[Node] = []

    def add(self, node: Node) -> None:
        graphs = [inner for each in Graph([], [node], []).walk() for inner in each.subgraphs]
        may_be_on_the_cpu = not (node.op == "Shape" or _is_move(node) or _is_on_the_gpu(node))
        for reader in [node] * may_be_on_the_cpu + [each for graph in graphs for each in graph.nodes]:
            reader.inputs = [x and self._read(x) for x in reader.inputs]
        for graph in graphs:
            graph.outputs = list(map(self._read, graph.outputs))
        self.nodes.append(node)

    def result(self, y: Tensor) -> Tensor:
        source = self._source(y)
        is_safe = source in self._own and source.node is not None and _is_on_the_gpu(source.node)
        return y if is_safe or _type_on_the_gpu(y) is None else self._through_the_gpu(y)

    def _source(self, x: Tensor) -> Tensor:
        while x.node in self._outermost and x.node and _is_move(x.node):
            x = x.node[0]
        return x

    def _read(self, x: Tensor) -> Tensor:
        """What a node that may run on the CPU can safely read in place of `x`."""
        may_be_late = (
            self._source(x) not in self._own and not x.is_constant and x.dtype in (*_GPU_TYPES, BOOL)
        )
        if may_be_late and x not in self._copies:
            self._copies[x] = self._cast(self._through_the_gpu(x), x.dtype)
        return self._copies.get(x, x)

    def _through_the_gpu(self, x: Tensor) -> Tensor:
        wide = self._cast(x, _type_on_the_gpu(x) or x.dtype)
        return self._added(Node("Where", [self._test, wide, wide], {}, self._origin), wide.dtype, x)

    def _cast(self, x: Tensor, dtype: ElementType) -> Tensor:
        return (
            x if x.dtype == dtype else self._added(Node("Cast", [x], {"to": dtype}, self._origin), dtype, x)
        )

    def _added(self, node: Node, dtype: ElementType, like: Tensor) -> Tensor:
        node.outputs = [Tensor(dtype, like.shape)]
        node.output.node, node.output.items = node, like.items
        self.nodes.append(node)
        return node.output


@rule("If")
def branch_ends_on_the_gpu(b: Rewriter, node: Node) -> list[Tensor]:
    """Passes what enters and leaves a branch through a Where, as WebGPU's If loses the CPU's values."""
    for graph in node.subgraphs:
        branch = _Branch(graph, b.reshape(node[0], []), node.origin)
        for each in graph.nodes:
            branch.add(each)
        graph.outputs, graph.nodes = list(map(branch.result, graph.outputs)), branch.nodes
    types = [(_type_on_the_gpu(y) or y.dtype, y.shape) for y in node.outputs]
    results = b.emit("If", node.inputs, node.attributes, types)
    return [b.cast(result, y.dtype) for result, y in zip(results, node.outputs)]


@rule("If", "Loop")
def unshared_constants(b: Rewriter, node: Node) -> list[Tensor]:
    """Gives loops and branches their own constants, as WebGPU fails on one that the CPU reads too."""
    for inner in (each for subgraph in node.subgraphs for each in subgraph.nodes):
        inner.inputs = [
            b.stored(x.dtype, x.shape, x.load) if x and x.load and x.has_at_most(MOST_ITEMS) else x
            for x in inner.inputs
        ]
    read_inside = {x for subgraph in node.subgraphs for each in subgraph.walk() for x in each.operands}
    for index, x in enumerate(node.inputs):  # A loop's first values are on the CPU.
        if x and x.is_constant and x in read_inside and (value := evaluate(x)) is not None:
            node.inputs[index] = b.stored(x.dtype, x.shape, value.view)
    return b.keep(node)
