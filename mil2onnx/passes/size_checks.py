"""Makes a file fail on sizes that its model does not take, as Core ML does.

The graph was simplified on the strength of the declared sizes, and would give wrong numbers for others.
The check must lie on the way to an output, or a runtime may skip it. So it gives a tensor its own shape.
"""

from dataclasses import replace

from mil2onnx import limits
from mil2onnx.graph import dims
from mil2onnx.graph.assertions import fail_if
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import Graph, Node, Origin, Tensor
from mil2onnx.interface import Interface

SIZE_CHECK = "size check"  # What these nodes have in place of a MIL op.
_ORIGIN = Origin("input_sizes", SIZE_CHECK)


def with_size_checks(graph: Graph, interface: Interface) -> Graph:
    """Checks each flexible size against its bounds, and against those that it must equal."""
    flexible = [x for x in graph.inputs if dims.static(x.shape) is None]
    sizes = [size for x in flexible for size in x.shape if not isinstance(size, int)]
    if not any(map(_is_bounded, sizes)) and len(set(sizes)) == len(sizes):
        return graph
    complaint = _complaint(graph, interface)
    read = {x for node in graph.walk() for x in node.operands}.difference(graph.outputs)
    if x := next((each for each in flexible if each in read), None):
        # A new input takes the place of this one, which becomes the checked result.
        given, x.name = Tensor(x.dtype, x.shape), ""
        inputs = [given if each is x else each for each in graph.inputs]
        return replace(graph, inputs=inputs, nodes=[*_check(inputs, given, x, complaint), *graph.nodes])
    # An output is the second choice, as reshaping it costs a copy.
    first, *others = graph.outputs
    if any(output.name == port.name for output in interface.outputs[:1] for port in interface.inputs):
        return graph  # The file gives an input back under its own name, so no node can lie between.
    checked = Tensor(first.dtype, first.shape)
    nodes = [*graph.nodes, *_check(graph.inputs, first, checked, complaint)]
    return replace(graph, nodes=nodes, outputs=[checked, *others])


def _check(inputs: list[Tensor], x: Tensor, result: Tensor, complaint: str) -> list[Node]:
    """The nodes that make `result` of `x`, if the inputs' sizes are right."""
    b = GraphBuilder()
    b.origin = _ORIGIN
    # With the declared sizes, the builder would know the outcome of each test.
    stand_ins = {each: b.input(each.dtype, tuple(map(_unbounded, each.shape))) for each in (*inputs, x)}
    pairs = (pair for each in inputs for pair in zip(each.shape, stand_ins[each].shape))
    declared, given = zip(*(pair for pair in pairs if not isinstance(pair[0], int)))
    least, most = [int(dims.low(size)) for size in declared], [_most(size) for size in declared]
    first_alike = [given[declared.index(size)] for size in declared]
    is_wrong = b.Not(b.Equal(b.ints(given), b.Min(b.Max(b.ints(first_alike), least), most)))
    shape = fail_if(b, is_wrong, complaint, b.Shape(stand_ins[x]))
    nodes = b.finish(list(stand_ins.values()), [shape]).nodes

    real = {stand_in: each for each, stand_in in stand_ins.items()}
    for node in nodes:
        node.inputs = [each and real.get(each, each) for each in node.inputs]
    result.node = Node("Reshape", [x, shape], {}, _ORIGIN, [result])
    return [*nodes, result.node]


def _unbounded(size: Dim) -> Dim:
    return size if isinstance(size, int) else dims.unknown(kind="input")


def _most(size: Dim) -> int:
    return int(min(dims.high(size), limits.DIMENSION))


def _is_bounded(size: Dim) -> bool:
    return dims.low(size) > 0 or _most(size) < limits.DIMENSION


def _complaint(graph: Graph, interface: Interface) -> str:
    def described(size: Dim) -> str:
        if isinstance(size, int):
            return str(size)
        return f"{dims.low(size)}..{_most(size) if _most(size) < limits.DIMENSION else ''}"

    shapes = (
        f"{port.name} [{', '.join(map(described, x.shape))}]"
        for port, x in zip(interface.inputs, graph.inputs)
        if dims.static(x.shape) is None
    )
    return f"the model does not take these sizes, but only {', '.join(shapes)}"
