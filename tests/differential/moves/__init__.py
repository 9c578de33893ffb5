"""A move adds one op or a pattern of ops to a program. Each file lists its own in `MOVES`.

A pattern is one that mil2onnx or ONNX Runtime rewrites. `g.usually` chooses between its exact form and a near
miss, which must be left alone. A move need not be valid every time: one that is not is undone.
"""

from tests.differential.reference import InvalidError


def attempt(g, moves):
    """Apply one of the moves."""
    for _ in range(10):
        try:
            with g.undone_on_error():
                return g.choice(*moves)(g)
        except InvalidError:
            continue
    return None
