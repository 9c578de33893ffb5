"""Element-wise ops, casts, reductions and rankings."""

import math

import numpy as np

from mil2onnx.mil.types import DType
from tests.differential.draft import per_run

_PLAIN = """abs atan ceil cos cosh erf exp exp2 floor identity relu relu relu6 round sigmoid sign silu sin
    sinh softplus softsign square tan tanh"""
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def activated(g, x):
    match g.integer(0, 9):
        case 0:
            return g.apply(
                g.choice("elu", "leaky_relu", "threshold", "thresholded_relu"), x=x, alpha=g.number()
            )
        case 1:
            kind = g.choice("clamped_relu", "linear_activation", "scaled_tanh", "sigmoid_hard")
            return g.apply(kind, x=x, alpha=g.number(), beta=g.number())
        case 2:
            return clipped(g, x)
        case 3:
            return g.gelu(x, mode=g.choice("EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION"))
        case 4:
            return x * g.sigmoid_hard(x, alpha=g.usually(1 / 6, 0.2), beta=g.usually(0.5, 0.25))
    return g.apply(g.choice("relu", "relu", "relu6", "sigmoid", "silu", "softplus", "softsign", "tanh"), x=x)


def clipped(g, x):
    low = g.number()
    return g.clip(x, alpha=g.usually(low, -math.inf), beta=g.usually(low + g.choice(0.5, 1, 6), math.inf))


def unary(g):
    x = g.pick("fi", range(6))
    g.apply(g.choice(*_PLAIN.split()) if x.kind == "f" else g.choice("abs", "sign", "square"), x=x)


def activation(g):
    activated(g, g.pick(ranks=range(6)))


def unary_on_its_domain(g):
    x = g.pick()
    if g.chance(0.3):
        g.apply(g.choice("acos", "asin", "atanh"), x=g.clip(x, alpha=-0.9, beta=0.9))
    elif g.chance(0.3):
        g.sqrt(g.abs(x))
    else:
        g.apply(g.choice("inverse", "log", "rsqrt"), x=g.positive(x), epsilon=g.choice(0.0, 1e-6, 1e-4, 0.5))


def _other(g, x):
    return g.partner(x) if g.chance(0.65) else g.number()


def arithmetic(g):
    x = g.pick("fi", range(6))
    kind = g.choice("add", "add", "sub", "mul", "mul", "maximum", "minimum")
    g.binary(kind, *g.shuffled([x, g.usually(_other(g, x), x)]))


def division(g):
    x = g.pick("fi", range(5))
    divisor = g.positive(g.partner(x)) * g.choice(1, -1) if g.chance() else g.choice(1, -1, 2, 3, -2, 0.5)
    g.binary(g.choice("real_div", "real_div", "floor_div", "mod"), x, divisor)


def power(g):
    x = g.pick("fi")
    if x.kind == "f" and g.chance():
        g.pow(g.positive(x), y=g.choice(0.5, -0.5, -1.0, 1.5, g.partner(x), g.partner(x)))
    else:
        x ** g.choice(0, 1, 2, 2, 3)


def condition(g, x):
    """Flags that broadcast with x."""
    if x.kind == "b" or g.chance(0.3):
        flags = g.partner(x, DType.bool)
    else:
        flags = g.binary(g.choice(*_COMPARISONS), x, _other(g, x))
    return g.logical_not(flags) if g.chance(0.35) else flags


def logic(g):
    flags = condition(g, g.pick("fib", range(5)))
    if g.chance():
        g.apply(g.choice("logical_and", "logical_or", "logical_xor"), x=flags, y=g.partner(flags))


def selection(g):
    x = g.pick("fib", range(5))
    flags = condition(g, x)
    for _ in range(g.choice(1, 1, 2)):
        first, second = g.shuffled([x, g.partner(x)])
        g.select(cond=flags, a=first, b=second)


def casts(g):
    x = g.pick("fib", range(5))
    for _ in range(g.integer(1, 3)):
        x = g.cast(
            x, dtype=g.choice("fp16", "fp32", "fp32", "int32", "bool", "int16", "int8", "uint8", "uint16")
        )
        if g.chance(0.15) and x.rank:
            x = g.shape(x) if g.chance() else g.permuted(x)
        elif g.chance(0.3) and x.kind == "f":
            x = activated(g, x) if g.chance() else x * g.number()
    if x.dtype not in (g.float_type, DType.int32, DType.bool):
        g.cast(x, dtype=g.float_type.name)


def quantization(g):
    dtype = g.choice("int8", "uint8")
    grid = {"scale": g.choice(0.125, 0.03), "zero_point": np.array(g.choice(0, 3, 100), dtype)}
    g.dequantize(input=g.quantize(input=g.pick(), output_dtype=dtype, **grid), **grid)


def reduction(g):
    x = g.pick("fi", range(1, 6))
    kinds = ["sum", "sum", "max", "min", "prod", "l1_norm", "sum_square"]
    if x.kind == "f":
        kinds += ["mean", "mean", "l2_norm", "log_sum", "log_sum_exp"]
    kind = g.choice(*kinds)
    x = g.positive(x) if kind == "log_sum" else x
    g.apply(f"reduce_{kind}", x=x, axes=g.usually(g.axes(x.rank), None), keep_dims=g.chance())


def ranking(g):
    x = g.pick("fi")
    axis = g.axis(x.rank)
    match g.integer(0, 3):
        case 0:
            g.argsort(x, axis=axis, ascending=g.chance())
        case 1:
            g.topk(x, k=g.integer(1, per_run(x.shape[axis]).min()), axis=axis, ascending=g.chance())
        case _:
            g.apply(g.choice("reduce_argmax", "reduce_argmin"), x=x, axis=axis, keep_dims=g.chance())


def running_sum(g):
    x = g.pick("fi")
    g.cumsum(x, axis=g.axis(x.rank), exclusive=g.chance(), reverse=g.chance())


def softmax(g):
    x = g.pick()
    x = g.softmax(x + g.partner(x) if g.chance(0.3) else x, axis=g.axis(x.rank))
    if g.chance(0.4):
        g.log(x, epsilon=g.choice(0.0, 1e-45, 1e-6, 1e-3))


def reciprocal_times(g):
    x = g.pick("fi", range(5))
    one = g.usually(1, 2, np.ones(g.integers(1, 2, 2), int if x.kind == "i" else float))
    (one / g.positive(x)) * _other(g, x)


def clips_in_a_row(g):
    x = g.pick()
    for _ in range(g.integer(2, 3)):
        x = g.choice(g.relu, g.relu6, lambda x: clipped(g, x))(x)


def neutral_arithmetic(g):
    """Ops that change no value, though they may change the shape."""
    x = g.pick("fi", range(5))
    kind, neutral = g.choice(("add", 0), ("sub", 0), ("mul", 1), ("real_div", 1))
    shape = [size if isinstance(size, int) else 1 for size in g.broadcastable(x.shape)]
    other = g.constant(
        np.full(g.choice(shape, [1] * len(shape)), g.usually(neutral, neutral + 1e-3)), x.dtype
    )
    g.abs(g.binary(kind, *g.usually((x, other), (other, x))))


def written_out_gelu(g):
    x = g.pick(fixed=[-1])
    x = x + g.parameter(x, x.shape[-1:]) if g.chance(0.4) else x
    inner = x if g.chance(0.92) else g.tensor(x.shape)
    half, one = g.usually(0.5, 0.501, 1.0), g.usually(1.0, 1.002, 0.5)
    cubic, slope = g.usually(0.044715, 0.05), g.usually(math.sqrt(2 / math.pi), 0.8)
    match g.integer(0, 3):
        case 0:
            curve = g.erf(inner / g.usually(math.sqrt(2), 1.4, 1.4142))
        case 1:
            curve = g.tanh((inner + inner ** g.usually(3.0, 2.0) * cubic) * slope)
        case 2:
            curve = g.tanh((inner * cubic * x + g.usually(1.0, 2.0)) * (x * slope))
        case _:
            return x * g.sigmoid(inner * g.usually(1.702, -1.0, 0.0) if g.chance(0.7) else inner)
    first, second, third = g.shuffled([x, curve + one, half])
    return first * second * third


MOVES = [
    *[unary, activation, arithmetic] * 3,
    *[casts, reduction, written_out_gelu] * 2,
    *(unary_on_its_domain, division, power, logic, selection, quantization, ranking, running_sum, softmax),
    *(reciprocal_times, clips_in_a_row, neutral_arithmetic),
]
