"""Matrix products and recurrent layers, with the ops that runtimes fold into them."""

from mil2onnx.mil.types import DType
from tests.differential.draft import per_run, size_from
from tests.differential.moves.elements import activated
from tests.differential.moves.images import batch_normalized


def projected(g, x, width):
    if g.chance(0.7):
        return g.linear(x, weight=g.weight(width, x.shape[-1]), bias=g.maybe(g.normal(width)))
    product = g.matmul(x, y=g.weight(x.shape[-1], width))
    return product + g.normal(width) if g.chance(0.7) else product


def _scaled(g, x):
    factor = g.choice(0.5, 0.125, 3.0, -2.0) if x.kind == "f" else g.choice(2, 3)
    match g.integer(0, 5):
        case 0:
            return x / factor
        case 1:
            return factor / g.positive(x)
    return x * factor


def _followed(g, x):
    for _ in range(g.choice(0, 1, 1, 2, 3)):
        match g.integer(0, 6):
            case 0:
                x = _scaled(g, x)
            case 1 if x.rank > 1:
                x = g.swapped(x)
            case 2 | 3 if x.kind == "f":
                x = activated(g, x)
            case 4 if x.kind == "f" and x.rank == 2 and isinstance(x.shape[1], int):
                sequences = g.reshape(x, shape=g.usually([-1, x.shape[1], 1], [1, x.shape[1], -1]))
                x = g.reshape(batch_normalized(g, sequences), shape=[-1, x.shape[1]])
            case _:
                x = x + g.parameter(x, x.shape[-1:])
    return x


def _rearranged(g, x):
    """With the last two axes swapped, the first moved towards the end, or any other order."""
    if x.rank < 2 or g.chance(0.45):
        return x
    *middle, last = range(1, x.rank)
    perm = g.choice([*middle, 0, last], [*middle, last, 0], None, g.shuffled(range(x.rank)))
    x = g.transpose(x, perm=perm) if perm else g.swapped(x)
    return g.identity(x) if g.chance(0.9) else g.cast(g.cast(x, dtype="fp32"), dtype=x.dtype.name)


def linear(g):
    x = g.pick(ranks=(1, 2, 2, 3, 4), fixed=[-1])
    if x.rank > 1 and g.chance(0.35):
        x = _rearranged(g, g.tensor([g.fixed_size() for _ in x.shape], constant=0))
    _followed(g, projected(g, _scaled(g, x) if g.chance(0.2) else x, g.fixed_size()))


def matmul(g):
    x = _rearranged(g, g.pick("fi" if g.chance(0.2) else "f"))
    transpose_x = x.rank > 1 and g.chance(0.3)
    shape = [*g.broadcastable(x.shape[:-2]), x.shape[-2 if transpose_x else -1], g.size()]
    transpose_y = g.chance(0.3)
    if transpose_y:
        shape[-2:] = shape[-1], shape[-2]
    elif g.chance(0.12):
        shape = shape[-2:-1]
    if len(shape) > 2 and g.chance(0.3):  # The batch comes from further back.
        moved = g.tensor([shape[-2], *shape[:-2], shape[-1]], x.dtype)
        y = g.transpose(moved, perm=[*range(1, len(shape) - 1), 0, len(shape) - 1])
    else:
        y = g.tensor(shape, x.dtype)
    x, y = (_scaled(g, each) if g.chance(0.2) else each for each in (x, y))
    _followed(g, g.matmul(x, y=y, transpose_x=transpose_x, transpose_y=transpose_y))


def einsum(g):
    x = g.pick(ranks=(3, 4))
    y = g.tensor([*x.shape[:-3], x.shape[-1], x.shape[-2], g.size()])
    g.einsum(values=[x, y], equation="nchw,nwhu->nchu" if x.rank == 4 else "chw,whr->chr")


def four_bit_layer(g):
    width, filters = g.choice(16, 32, 64, 48, 24), g.fixed_size()
    dtype = g.choice(DType.int4, DType.uint4)
    if g.chance(0.7):
        x = g.input([*(g.size() for _ in range(g.integer(0, 2))), width])
        y = g.linear(x, weight=g.quantised((filters, width), dtype), bias=g.maybe(g.normal(filters)))
    else:
        x, weight = g.input([g.size(), width, 1, g.usually(1, 2)]), g.quantised((filters, width, 1, 1), dtype)
        y = g.conv(x, weight=weight, strides=[1, 1], dilations=[1, 1], groups=1, pad_type="valid")
    _followed(g, y)


def wide_layers(g):
    """Large enough to become convolutions on the CPU. They are slow, so most draws make ordinary ones."""
    if g.chance(0.7):
        return linear(g)
    rows = size_from(per_run(g.size()) * g.choice(1, 5) + g.choice(0, 31))
    x = projected(g, g.input([*g.choice([], [1], [2]), rows, 128]), g.choice(128, 130, 144))
    x = g.choice(g.relu, lambda x: g.gelu(x, mode="EXACT"), lambda x: activated(g, x))(x)
    return _followed(g, g.linear(x, weight=g.weight(128, x.shape[-1])))


def recurrent(g):
    x, width = g.pick(ranks=[3], fixed=[-1]), g.fixed_size()
    kind, gates, states = g.choice(("rnn", 1, ["initial_h"]), ("lstm", 4, ["initial_h", "initial_c"]))
    g.apply(
        kind,
        x=x,
        weight_ih=g.normal(gates * width, x.shape[-1]) / 2,
        weight_hh=g.normal(gates * width, width) / 2,
        bias=g.normal(gates * width),
        output_sequence=g.chance(),
        **{name: g.tensor([x.shape[1], width]) for name in states},
    )


MOVES = [*[linear] * 3, *[matmul] * 4, einsum, four_bit_layer, wide_layers, recurrent]
