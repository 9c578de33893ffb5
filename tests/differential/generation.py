"""Makes the case for a seed: a few moves, each of which adds one op or a pattern of them."""

from mil2onnx.mil.program import Block
from tests.differential.case import FLEXIBILITIES, Case
from tests.differential.moves import attempt, control_flow, elements, images, layout, products, transformers
from tests.differential.operands import Generator
from tests.differential.reference import InvalidError
from tests.differential.shrinking import names_read

MOVES = [
    move
    for family in (control_flow, elements, images, layout, products, transformers)
    for move in family.MOVES
]


def _options(g):
    return {
        "target": g.choice("portable", "cpu", "cuda", "coreml"),
        "precision": g.choice("fp32", "source"),
        "expand_weights": g.chance(0.15),
        "arch": g.choice("x86", "x86", "arm"),
    }


def _outputs(g):
    """The values that nothing reads, and now and then one from the middle, which a fusion must keep."""
    read = names_read(g.operations)
    computed = {variable.name for operation in g.operations for variable in operation.outputs}
    names = [x.name for x in g.pool if x.name in computed]
    return [name for name in names if name not in read or g.chance(0.03)]


def random_case(seed, moves=MOVES):
    g = Generator(seed)
    while True:
        for _ in range(g.integer(1, 6)):
            attempt(g, moves)
        body = Block([], g.operations, _outputs(g))
        case = Case(g.feeds, body, (0, 1, 2), _options(g), g.choice(*FLEXIBILITIES), g.chance(0.85))
        try:
            if body.outputs and case.exact:
                return case
        except InvalidError:  # Blocks that were tried out have written to a state.
            pass
        g = Generator(g.integer(2**32, 2**62))
