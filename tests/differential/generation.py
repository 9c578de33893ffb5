"""Makes the case for a seed: a few moves, each of which adds one op or a pattern of them."""

import random

from mil2onnx.mil.program import Block
from mil2onnx.options import TARGETS
from tests.differential.case import FLEXIBILITIES
from tests.differential.families import FAMILIES
from tests.differential.moves import attempt
from tests.differential.operands import Generator
from tests.differential.reference import InvalidError
from tests.differential.shrinking import names_read

# The other engines run the files of every target.
_OWN_TARGETS = {
    "cuda": ["cuda", "cuda", "portable"],
    "genai": ["genai"],
    "session": ["cpu", "cpu", "cpu", "portable"],
    "webgpu": ["webgpu"],
}


def family_of(seed):
    shares = [family.share for family in FAMILIES.values()]
    return random.Random(f"family {seed}").choices(list(FAMILIES), shares)[0]


def _options(g, engine):
    return {
        "target": g.choice(*_OWN_TARGETS.get(engine, TARGETS)),
        "precision": "fp32" if engine == "genai" else g.choice("fp32", "source"),
        "expand_weights": g.chance(0.15),
        "arch": g.choice("x86", "x86", "arm"),
    }


def _outputs(g, engine):
    """The values that nothing reads, and now and then one from the middle, which a fusion must keep."""
    read = names_read(g.operations)
    computed = {variable.name for operation in g.operations for variable in operation.outputs}
    names = [x.name for x in g.pool if x.name in computed]
    return names[-1:] if engine == "genai" else [name for name in names if name not in read or g.chance(0.03)]


def random_case(seed, family, engine=None):
    engine = engine or random.Random(f"engine {seed}").choice(family.engines)
    while True:
        g = Generator(seed, family.ranges, family.form)
        for _ in range(g.integer(1, family.most_moves)):
            attempt(g, family.moves)
        case = family.form(
            feeds=g.feeds,
            body=Block([], g.operations, _outputs(g, engine)),
            runs=(0, 1, 2),
            options=_options(g, engine),
            flexibility=g.choice(*FLEXIBILITIES),
            declares_sizes=g.chance(0.85),
            ranges=family.ranges,
            engine=engine,
            keeps_state=engine == "genai" or g.chance(0.7),
        )
        try:
            if case.body.outputs and case.is_valid():
                return case
        except InvalidError:  # Blocks that were tried out have written to a state, or an earlier call has.
            pass
        seed = g.integer(2**32, 2**62)
