"""Recurrent layers. With the direction `reverse`, the output starts with the last step of the input."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import BOOL, I64, Tensor

from .activations import scaled_tanh
from .builder import Builder
from .rearranging import reverse
from .registry import lowers

_ACTIVATIONS = {
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "scaled_tanh": "Tanh",
    "relu": "Relu",
    "hard_sigmoid": "HardSigmoid",
    "sigmoid_hard": "HardSigmoid",
    "linear": "Affine",
}
ALPHA_AND_BETA = {"HardSigmoid": (0.2, 0.5), "Affine": (1.0, 0.0), "ScaledTanh": (1.7159, 2 / 3)}
# Where MIL has each of ONNX's gates. MIL's are r, o, z in a GRU, and i, f, o, z in an LSTM.
_GATES = {"RNN": (0,), "GRU": (2, 0, 1), "LSTM": (0, 2, 1, 3)}
_PEEPHOLES = 3
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_LIMITS = "`scaled_tanh` is tanh and the hard sigmoid is 0.2x + 0.5, as Apple's tests of `lstm` expect"


class Weights(NamedTuple):
    """The weights of one direction."""

    input: Tensor
    hidden: Tensor
    bias: Tensor | None
    input_bias: Tensor | None = None
    peephole: Tensor | None = None


def _activations(*names: str) -> list[str]:
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise Mil2OnnxError(f"unknown activation '{printable(name)}' (known: {listing(_ACTIVATIONS)})")
    return [_ACTIVATIONS[name.lower()] for name in names]


def _in_order(b: Builder, x: Tensor, direction: str, *others: str) -> Tensor:
    """The steps of `x` in the order of the first direction. `others` are more directions that the op has."""
    if direction not in (known := ("forward", "reverse", *others)):
        raise Mil2OnnxError(f"unknown direction '{printable(direction)}' (known: {listing(known)})")
    if x.rank != 3:
        raise Mil2OnnxError(f"the input must have rank 3, not {x.rank}")
    return reverse(b, x, [0]) if direction == "reverse" else x


def _hidden_size(op: str, x: Tensor, states: Sequence[Tensor], directions: Sequence[Weights]) -> int:
    """The size of the hidden state. Checks the types and shapes of all weights and states against it."""
    hidden = directions[0].hidden
    size = hidden.shape[1] if hidden.rank == 2 else None
    if not isinstance(size, int):
        raise Mil2OnnxError(f"weight_hh must be a matrix of a fixed shape, and is {hidden}")
    rows = len(_GATES[op]) * size
    shapes = [(rows, x.shape[2]), (rows, size), (rows,), (rows,), (_PEEPHOLES * size,)]
    wanted = [pair for weights in directions for pair in zip(weights, shapes)]
    wanted += [(state, (x.shape[1], len(directions) * size)) for state in states]
    for tensor, shape in wanted:
        if tensor is not None:
            if tensor.dtype != x.dtype:
                raise Mil2OnnxError(f"the weights and states must have the type of x, and one is {tensor}")
            what = f"the sizes of {tensor} and of the {list(shape)} that it should be"
            dims.same(tensor.rank, len(shape), what)
            for given, needed in zip(tensor.shape, shape):
                dims.same(given, needed, what)
    return size


def native(
    b: Builder,
    op: str,
    x: Tensor,
    states: Sequence[Tensor],
    directions: Sequence[Weights],
    activations: list[str],
    **attributes: Any,
) -> list[Tensor]:
    """Every step's output and the final states, from ONNX's op, with the directions side by side."""
    size, count, (steps, batch, _) = _hidden_size(op, x, states, directions), len(directions), x.shape

    def stacked(parts: Sequence[Tensor | None]) -> Tensor:
        order = _GATES[op]
        filled = [part or b.full([len(order) * size], 0, x.dtype) for part in parts]
        rest = filled[0].shape[1:]
        gates = b.reshape(b.Concat(*filled, axis=0), [count, len(order), size, *rest])
        gates = b.Gather(gates, list(order), axis=1) if len(order) > 1 else gates
        return b.reshape(gates, [count, len(order) * size, *rest])

    def apart(state: Tensor) -> Tensor:
        if count == 1:
            return b.Unsqueeze(state, [0])
        return b.transpose(b.reshape(state, [state.shape[0], count, size]), [1, 0, 2])

    def side_by_side(y: Tensor) -> Tensor:
        if count == 1:
            return b.Squeeze(y, [-3])
        return b.reshape(b.move_axis(y, -3, -2), [*y.shape[:-3], batch, count * size])

    inputs, hiddens, biases, input_biases, _ = zip(*directions)
    bias = b.Concat(stacked(input_biases), stacked(biases), axis=1) if any(biases + input_biases) else None
    parameters = [ALPHA_AND_BETA[name] for name in activations * count if name in ALPHA_AND_BETA]
    attributes |= {
        "hidden_size": size,
        "direction": "forward" if count == 1 else "bidirectional",
        # OpenCV refuses a list for two directions, even if it is the default.
        "activations": None if activations == _DEFAULT_ACTIVATIONS[op] else activations * count,
        "activation_alpha": [alpha for alpha, _ in parameters] or None,
        "activation_beta": [beta for _, beta in parameters] or None,
    }
    operands = [x, stacked(inputs), stacked(hiddens), bias, None, *map(apart, states)]
    results = [(x.dtype, (steps, count, batch, size)), *[(x.dtype, (count, batch, size))] * len(states)]
    return [side_by_side(y) for y in b.emit(op, operands, attributes, results)]


def _looped_pass(
    b: Builder,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Weights,
    activations: list[str],
    clip: float,
    gate_clip: float,
) -> list[Tensor]:
    """One direction of an LSTM as a loop.

    The `clip` of ONNX's op bounds the gates and not the cell state, and OpenVINO ignores its peepholes.
    """

    def activate(index: int, y: Tensor) -> Tensor:
        if activations[index] == "ScaledTanh":
            return scaled_tanh(b, y, *ALPHA_AND_BETA["ScaledTanh"])
        return y if activations[index] == "Affine" else b.emit(activations[index], [y])[0]

    def clipped(y: Tensor, bound: float) -> Tensor:
        return y if bound == math.inf else b.Clip(y, -bound, bound)

    def gate(index: int, y: Tensor, cell: Tensor) -> Tensor:
        if weights.peephole:
            y = b.Add(y, b.Mul(cell, b.slice(weights.peephole, 0, index * size, (index + 1) * size)))
        return activate(0, clipped(y, gate_clip))

    size, (steps, batch, _) = weights.hidden.shape[1], x.shape
    projected = b.Linear(x, weights.input, weights.bias)
    with b.subgraph() as body:
        body.inputs = [
            b.input(I64, ()),
            b.input(BOOL, ()),
            *(b.input(x.dtype, (batch, size)) for _ in states),
        ]
        step, goes_on, hidden, cell = body.inputs
        i, f, o, z = b.split(
            b.Add(b.Gather(projected, step), b.Linear(hidden, weights.hidden)), [size] * 4, 1
        )
        kept, added = (
            b.Mul(gate(1, f, cell), cell),
            b.Mul(gate(0, i, cell), activate(1, clipped(z, gate_clip))),
        )
        cell = clipped(b.Add(kept, added), clip)
        hidden = b.Mul(gate(2, o, cell), activate(2, cell))
        body.outputs = [goes_on, hidden, cell, hidden]
    results = [(x.dtype, (batch, size)), (x.dtype, (batch, size)), (x.dtype, (steps, batch, size))]
    hidden, cell, sequence = b.emit("Loop", [steps, True, *states], {"body": body}, results)
    return [sequence, hidden, cell]


def looped_lstm(
    b: Builder,
    x: Tensor,
    states: Sequence[Tensor],
    directions: Sequence[Weights],
    activations: list[str],
    clip: float,
    gate_clip: float = math.inf,
) -> list[Tensor]:
    """An LSTM as a loop. `clip` bounds the cell state, and `gate_clip` the gates' activations' inputs."""
    size = _hidden_size("LSTM", x, states, directions)
    if len(directions) == 1:
        return _looped_pass(b, x, states, directions[0], activations, clip, gate_clip)
    first, second = zip(*(b.split(state, [size, size], 1) for state in states))
    forward = _looped_pass(b, x, first, directions[0], activations, clip, gate_clip)
    backward = _looped_pass(b, reverse(b, x, [0]), second, directions[1], activations, clip, gate_clip)
    backward[0] = reverse(b, backward[0], [0])
    return [b.Concat(*pair, axis=-1) for pair in zip(forward, backward)]


def _outputs(b: Builder, results: list[Tensor], output_sequence: bool) -> list[Tensor]:
    sequence, *states = results
    return [sequence if output_sequence else b.Unsqueeze(states[0], [0]), *states]


@lowers("rnn", limits=f"{_LIMITS}.")
def rnn(
    b: Builder,
    x: Tensor,
    initial_h: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    activation: str = "tanh",
) -> list[Tensor]:
    x, weights = _in_order(b, x, direction), Weights(weight_ih, weight_hh, bias)
    return _outputs(b, native(b, "RNN", x, [initial_h], [weights], _activations(activation)), output_sequence)


@lowers(
    "gru",
    limits=f"{_LIMITS}. With `reset_after`, it computes PyTorch's GRU. Apple's test of the op expects that, "
    "though Apple's documentation gives another formula.",
)
def gru(
    b: Builder,
    x: Tensor,
    initial_h: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    activation: str = "tanh",
    reset_after: bool = False,
    input_bias: Tensor | None = None,
) -> list[Tensor]:
    x, weights = _in_order(b, x, direction), Weights(weight_ih, weight_hh, bias, input_bias)
    activations = _activations(recurrent_activation, activation)
    results = native(b, "GRU", x, [initial_h], [weights], activations, linear_before_reset=reset_after)
    return _outputs(b, results, output_sequence)


@lowers("lstm", limits=f"{_LIMITS}; `clip` must be positive; it or a peephole makes the layer a slower Loop.")
def lstm(
    b: Builder,
    x: Tensor,
    initial_h: Tensor,
    initial_c: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    peephole: Tensor | None = None,
    weight_ih_back: Tensor | None = None,
    weight_hh_back: Tensor | None = None,
    bias_back: Tensor | None = None,
    peephole_back: Tensor | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: float = math.inf,
) -> list[Tensor]:
    if not clip > 0:
        raise Mil2OnnxError(f"clip must be positive, not {clip}")
    x, states = _in_order(b, x, direction, "bidirectional"), [initial_h, initial_c]
    directions = [Weights(weight_ih, weight_hh, bias, peephole=peephole)]
    if direction == "bidirectional":
        if weight_ih_back is None or weight_hh_back is None:
            raise Mil2OnnxError("a bidirectional LSTM needs weight_ih_back and weight_hh_back")
        directions.append(Weights(weight_ih_back, weight_hh_back, bias_back, peephole=peephole_back))
    activations = _activations(recurrent_activation, cell_activation, activation)
    if clip == math.inf and not any(weights.peephole for weights in directions):
        return _outputs(b, native(b, "LSTM", x, states, directions, activations), output_sequence)
    return _outputs(b, looped_lstm(b, x, states, directions, activations, clip), output_sequence)
