"""RNN, GRU and LSTM, with the activations and directions that `onnx.reference` leaves out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mil2onnx.mil.types import Array

Activation = Callable[[Array], Any]

_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _activation(name: str, parameters: Iterator[tuple[float, float]]) -> Activation:
    plain: dict[str, Activation] = {"Sigmoid": sigmoid, "Tanh": np.tanh, "Relu": lambda x: np.maximum(x, 0)}
    if name in plain:
        return plain[name]
    alpha, beta = next(parameters)
    scaled: dict[str, Activation] = {
        "Affine": lambda x: alpha * x + beta,
        "HardSigmoid": lambda x: np.clip(alpha * x + beta, 0, 1),
        "ScaledTanh": lambda x: alpha * np.tanh(beta * x),
    }
    return scaled[name]


def layer(
    op: str,
    x: Array,
    weights: Array,
    recurrences: Array,
    biases: Array | None,
    lengths: Array | None,
    *first_states: Array,
    hidden_size: int,
    direction: str = "forward",
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    linear_before_reset: int = 0,
) -> tuple[Array, ...]:
    """Every step's output, and the last states."""
    if lengths is not None or len(first_states) != 1 + (op == "LSTM"):
        raise NotImplementedError(f"its {op} has lengths or peepholes, or lacks a first state")
    count, parameters = len(weights), zip(activation_alpha, activation_beta)
    functions = [_activation(name, parameters) for name in activations or _DEFAULT_ACTIVATIONS[op] * count]
    biases = np.zeros((count, 2 * weights.shape[1])) if biases is None else biases
    outputs, last_states = np.zeros((len(x), count, x.shape[1], hidden_size)), []
    for side in range(count):
        own = functions[side * len(functions) // count :]
        input_bias, bias = np.split(biases[side], 2)
        inputs, states = x @ weights[side].T + input_bias, [state[side] for state in first_states]
        for step in range(len(x))[:: -1 if side or direction == "reverse" else 1]:
            if op == "GRU":
                states = _gru_step(inputs[step], states[0], recurrences[side], bias, own, linear_before_reset)
            else:
                gates = inputs[step] + states[0] @ recurrences[side].T + bias
                states = _lstm_step(gates, states[1], own) if op == "LSTM" else [own[0](gates)]
            outputs[step, side] = states[0]
        last_states.append(states)
    return outputs, *map(np.stack, zip(*last_states))


def _lstm_step(gates: Array, cell: Array, functions: Sequence[Activation]) -> list[Array]:
    gate, candidate, squash = functions[:3]
    taken, shown, kept, new = np.split(gates, 4, -1)
    cell = gate(kept) * cell + gate(taken) * candidate(new)
    return [gate(shown) * squash(cell), cell]


def _gru_step(
    inputs: Array,
    hidden: Array,
    recurrence: Array,
    bias: Array,
    functions: Sequence[Activation],
    resets_last: int,
) -> list[Array]:
    (gate, candidate), size = functions[:2], hidden.shape[-1]
    recurrent = hidden @ recurrence.T + bias
    kept, reset = np.split(gate((inputs + recurrent)[:, :-size]), 2, -1)
    past = (
        reset * recurrent[:, -size:]
        if resets_last
        else (reset * hidden) @ recurrence[-size:].T + bias[-size:]
    )
    return [(1 - kept) * candidate(inputs[:, -size:] + past) + kept * hidden]
