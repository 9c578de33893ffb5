"""Works out where a call writes to its state, as formulas of the inputs."""

from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.inference import slice_ranges
from mil2onnx.graph.nodes import Graph
from mil2onnx.mil.positions import Position, StateWrite, Term


def state_writes(graph: Graph) -> tuple[StateWrite, ...]:
    """The slices that move from call to call, so far as sums of the inputs' sizes and values give them."""
    terms: dict[Dim, Term] = {}
    for tensor in graph.inputs:
        for of, values in (("shape", tensor.shape), ("values", tensor.items or ())):
            for index, value in enumerate(values):
                terms.setdefault(value, Term(1, tensor.name, of, index))
    found: dict[StateWrite, None] = {}
    for state, last in graph.states.items():
        if widening := last.made_by("Cast"):  # `io_type` adds one.
            last = widening[0]
        while write := last.made_by("SliceUpdate"):
            for axis, (start, end, step) in slice_ranges(write).items():
                first = _position(start, terms)
                after = _position(start + write[5].shape[axis], terms) or _position(end, terms)
                if step == 1 and first and after and (first.terms or after.terms):
                    found[StateWrite(state.name, axis, first, after)] = None
            last = write[0]
    return tuple(found)


def _position(size: Dim, known: dict[Dim, Term]) -> Position | None:
    if isinstance(size, int):
        return Position(size, ())
    constant, terms = 0, []
    for monomial, factor in size.terms:
        if not monomial:
            constant = factor
        elif len(monomial) == 1 and (term := known.get(dims.of_atom(monomial[0]))):
            terms.append(Term(factor, term.input, term.of, term.index))
        else:
            return None
    return Position(constant, tuple(terms))
