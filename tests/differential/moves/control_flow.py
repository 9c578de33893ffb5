"""Branches, loops and state."""

from tests.differential.draft import per_run
from tests.differential.moves import attempt, elements, images, layout, products, transformers
from tests.differential.reference import require

_INNER_MOVES = [
    move for family in (elements, images, layout, products, transformers) for move in family.MOVES
]


def _result_like(g, x):
    """Adds some moves to a block, and gives its latest value with the type and rank of x."""
    if g.chance(0.9):
        g.identity(x)
        for _ in range(g.integer(1, 2)):
            attempt(g, [branch, loop] if g.chance(0.05) else _INNER_MOVES)
    fitting = [y for y in g.pool if (y.dtype, y.rank) == (x.dtype, x.rank)]
    return fitting[-1] if fitting else x


def _predicate(g):
    match g.integer(0, 3):
        case 0:
            return g.greater(layout.computed_size(g), y=g.integer(0, 4))
        case 1:
            return g.less(g.reduce_sum(g.pick()), y=0.0)
    return g.greater(g.between(0, 1, run_time=0.9), y=0)


def branch(g):
    predicate, x, blocks = _predicate(g), g.pick("fi"), []
    for _ in range(2):
        with g.block() as (block, _):
            block.outputs = [_result_like(g, x).name]
        blocks.append(block)
    g.apply("cond", blocks, [x.dtype], pred=predicate)


def _repeat(g, x, turn):
    """A loop of up to three turns, each of which replaces x with `turn(counter, x)`."""
    count, carried = g.between(0, 3, run_time=0.7), [g.const(val=0), x]
    with g.block(carried) as (condition, (counter, _)):
        condition.outputs = [g.less(counter, y=count).name]
    with g.block(carried) as (body, (counter, current)):
        body.outputs = [turn(counter, current).name]
        body.outputs.insert(0, (counter + 1).name)
    g.apply("while_loop", [condition, body], [each.dtype for each in carried], loop_vars=carried)


def loop(g):
    _repeat(g, g.pick("fi"), lambda _, x: _result_like(g, x))


def _write(g, state, data):
    g.apply("write_state", input=state, data=data)


def accumulator(g):
    """A state that is written plainly, in a branch or in a loop."""
    x = g.pick(ranks=[2], fixed=[0, 1])
    state = g.input(x.shape, is_state=True)

    def add(value):
        old = g.apply("read_state", input=state)
        _write(g, state, old * 0.5 + value)
        return old

    match g.integer(0, 2):
        case 0:
            add(x)
        case 1:
            _repeat(g, x, lambda _, value: add(value))
        case _:
            predicate = _predicate(g)
            with g.block() as (writes, _):
                writes.outputs = [add(x).name]
            with g.block() as (skips, _):
                skips.outputs = [x.name]
            g.apply("cond", g.shuffled([writes, skips]), [x.dtype], pred=predicate)
    g.apply("read_state", input=state)


def _read_layer(g, cache, layer, span):
    if g.chance():
        return g.slice_by_index(cache, **g.region(4, {0: (layer, layer + 1), 2: span}))
    if g.chance():
        return g.slice(g.slice(cache, 0, layer, layer + 1), 2, *span)
    whole = g.slice_by_index(cache, squeeze_mask=[True, False, False, False], **g.region(4, {0: (layer, 0)}))
    return g.slice(whole, 1, *span)


def key_value_cache(g):
    """Each layer writes its new rows and reads back all so far. Near misses overlap, or read elsewhere."""
    layers, heads, room, width = g.integer(1, 3), g.choice(1, 2), 10, g.choice(1, 3)
    is_state, length = g.chance(0.7), g.size(0.8)
    state = g.input([layers, heads, room, width], is_state=is_state)
    cache, rows = state, g.tensor([1, heads, length, width], constant=0)
    start = g.between(0, room - per_run(length), run_time=0.7)
    end = start + g.size_of(rows, 2)
    for index in range(g.usually(layers, layers + 1)):
        layer = g.usually(index % layers, 0)
        span = g.usually((start, end), (0, g.size_of(rows, 2)), (start - room, None))
        cache = g.apply("read_state", input=state) if is_state else cache
        rows = g.tensor(rows.shape) if g.chance() else g.tanh(rows)
        cache = g.slice_update(cache, update=rows, **g.region(4, {0: (layer, layer + 1), 2: span}))
        if is_state:
            _write(g, state, cache)
            cache = g.apply("read_state", input=state)
        span = g.usually((0, end), (None, None), (1, end), (start, end), (0, end + 1), (0, -1))
        require(_read_layer(g, cache, g.usually(layer, 0, layers - 1), span).arrays[0].size)


MOVES = [branch, branch, loop, loop, accumulator, key_value_cache, key_value_cache]
