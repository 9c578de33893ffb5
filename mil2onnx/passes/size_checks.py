"""Makes a file fail on sizes that its model does not take, as Core ML does.

The graph was simplified on the strength of the declared sizes, and would give wrong numbers for others.
"""

from mil2onnx import limits
from mil2onnx.graph import dims
from mil2onnx.graph.assertions import unless
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import Graph, Node, Origin, Tensor
from mil2onnx.interface import Interface

SIZE_CHECK = "size check"  # What these nodes have in place of a MIL op.


def with_size_checks(graph: Graph, interface: Interface) -> Graph:
    """Checks each flexible size against its bounds, and against those that it must equal."""
    read = {x for node in graph.walk() for x in node.operands}
    flexible = [x for x in graph.inputs if dims.static(x.shape) is None]
    # The check must lie on the way to an output, or a runtime may skip it.
    carrier = next((x for x in flexible if x in read and x not in graph.outputs), None)
    if carrier is None:
        return graph

    b = GraphBuilder()
    b.origin = Origin("input_sizes", SIZE_CHECK)
    # With their own sizes, the builder would know the outcome of each test.
    unchecked = {x: b.input(x.dtype, tuple(map(_unbounded, x.shape))) for x in flexible}
    pairs = [
        pair for x in flexible for pair in zip(x.shape, unchecked[x].shape) if not isinstance(pair[0], int)
    ]
    first_given = dict(reversed(pairs))
    bounded = [(size, given) for size, given in pairs if _is_bounded(size) or given != first_given[size]]
    if not bounded:
        return graph
    given = b.ints([each for _, each in bounded])
    least, most = (
        [int(min(bound(size), limits.DIMENSION)) for size, _ in bounded] for bound in (dims.low, dims.high)
    )
    allowed = b.Min(b.Max(b.ints([first_given[size] for size, _ in bounded]), least), most)
    is_wrong = b.Not(b.Equal(given, allowed))
    shape = unless(b, is_wrong, _complaint(graph, interface), b.Shape(unchecked[carrier]))
    nodes = b.finish(list(unchecked.values()), [shape]).nodes

    # The carrier becomes the result of a reshape, and a new input takes its place.
    inputs = {x: x for x in graph.inputs} | {carrier: Tensor(carrier.dtype, carrier.shape)}
    real = {stand_in: inputs[x] for x, stand_in in unchecked.items()}
    for node in nodes:
        node.inputs = [x and real.get(x, x) for x in node.inputs]
    carrier.node = Node("Reshape", [inputs[carrier], shape], {}, b.origin, [carrier])
    carrier.name = ""
    return Graph(
        list(inputs.values()), [*nodes, carrier.node, *graph.nodes], graph.outputs, graph.state_count
    )


def _unbounded(size: Dim) -> Dim:
    return size if isinstance(size, int) else dims.unknown(kind="input")


def _is_bounded(size: Dim) -> bool:
    return dims.low(size) > 0 or dims.high(size) < limits.DIMENSION


def _complaint(graph: Graph, interface: Interface) -> str:
    def sizes(size: Dim) -> str:
        most = dims.high(size)
        return (
            str(size)
            if isinstance(size, int)
            else f"{dims.low(size)}..{most if most < limits.DIMENSION else ''}"
        )

    shapes = (
        f"{port.name} [{', '.join(map(sizes, x.shape))}]"
        for port, x in zip(interface.inputs, graph.inputs)
        if dims.static(x.shape) is None
    )
    return f"the model does not take these sizes, but only {', '.join(shapes)}"
