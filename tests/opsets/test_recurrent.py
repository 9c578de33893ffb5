import numpy as np
import pytest
import torch

from mil2onnx import Mil2OnnxError
from tests.programs import Input, Weight, normal, run_and_compare, run_op, snr

STEPS, BATCH, FEATURES, HIDDEN = 4, 2, 5, 3
X = normal(STEPS, BATCH, FEATURES)
ACTIVATIONS = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "linear": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "scaled_tanh": np.tanh,
}
NAMES = list(ACTIVATIONS)


def weights(gates, seed=0):
    rows = gates * HIDDEN
    shapes = {"weight_ih": (rows, FEATURES), "weight_hh": (rows, HIDDEN), "bias": (rows,)}
    return {name: normal(*shape, seed=seed) / 2 for name, shape in shapes.items()}


def unrolled(step, x, *states):
    """The first state after each step, and all states after the last."""
    sequence = []
    for row in x:
        states = step(row, *states)
        sequence.append(states[0])
    return [np.array(each, np.float32) for each in (sequence, *states)]


def outputs(results, output_sequence):
    return results[0] if output_sequence else results[1][None], *results[1:]


@pytest.mark.parametrize("index", range(len(NAMES)))
def test_rnn(index):
    w, h, name = weights(1), normal(BATCH, HIDDEN), NAMES[index]
    direction, output_sequence = ("forward", "reverse")[index % 2], index < 4

    def step(x, h):
        return [ACTIVATIONS[name](x @ w["weight_ih"].T + h @ w["weight_hh"].T + w["bias"])]

    expected = outputs(unrolled(step, X[::-1] if direction == "reverse" else X, h), output_sequence)
    how = {"direction": direction, "output_sequence": output_sequence, "activation": name.upper()}
    run_and_compare("rnn", expected, x=Input(X), initial_h=Input(h), nodes=5, **w, **how)


@pytest.mark.parametrize("index", range(len(NAMES)))
@pytest.mark.parametrize("reset_after", [False, True])
def test_gru(index, reset_after):
    w, h, gating, name = weights(3), normal(BATCH, HIDDEN), NAMES[index], NAMES[index - 1]
    direction, output_sequence = ("forward", "reverse")[index % 2], index < 4
    w["input_bias"] = normal(3 * HIDDEN, seed=1) if index % 3 else None
    w["bias"] = w["bias"] if index > 1 else None
    bias, input_bias = (np.zeros(3 * HIDDEN) if w[key] is None else w[key] for key in ("bias", "input_bias"))

    def step(x, h):
        xr, xo, xz = np.split(x @ w["weight_ih"].T + input_bias, 3, 1)
        hr, ho, hz = np.split(h @ w["weight_hh"].T + bias, 3, 1)
        r, z = ACTIVATIONS[gating](xr + hr), ACTIVATIONS[gating](xz + hz)
        ho = r * ho if reset_after else np.split((r * h) @ w["weight_hh"].T + bias, 3, 1)[1]
        return [(1 - z) * ACTIVATIONS[name](xo + ho) + z * h]

    x = X[:2]  # Unbounded gates soon blow up.
    expected = outputs(unrolled(step, x[::-1] if direction == "reverse" else x, h), output_sequence)
    how = {"direction": direction, "output_sequence": output_sequence, "reset_after": reset_after}
    how |= {"recurrent_activation": gating, "activation": name}
    run_and_compare("gru", expected, x=Input(x), initial_h=Input(h), nodes=5, tolerance=1e-4, **w, **how)


def test_gru_with_reset_after_is_pytorchs():
    torch.manual_seed(0)
    layer = torch.nn.GRU(FEATURES, HIDDEN).requires_grad_(False)
    sequence, h = layer(torch.from_numpy(X))
    names = "weight_ih", "weight_hh", "input_bias", "bias"
    w = {
        name: Weight(torch.cat([value.chunk(3)[i] for i in (0, 2, 1)]).numpy())
        for name, value in zip(names, layer.parameters())
    }
    how = {"initial_h": np.zeros((BATCH, HIDDEN), np.float32), "reset_after": True, "output_sequence": True}
    run_and_compare("gru", (sequence.numpy(), h[0].numpy()), x=Input(X), **w, **how)


def lstm_pass(x, h, c, w, names, clip):
    gating, cell, output = (ACTIVATIONS[name] for name in names)
    pi, pf, po = np.split(w.get("peephole", np.zeros(3)), 3)

    def step(x, h, c):
        i, f, o, z = np.split(x @ w["weight_ih"].T + h @ w["weight_hh"].T + w.get("bias", 0), 4, 1)
        c = np.clip(gating(f + pf * c) * c + gating(i + pi * c) * cell(z), -(clip or np.inf), clip)
        return gating(o + po * c) * output(c), c

    return unrolled(step, x, h, c)


@pytest.mark.parametrize("index", range(len(NAMES)))
@pytest.mark.parametrize("clip", [None, 0.4])
def test_lstm(index, clip):
    direction, output_sequence = ("forward", "bidirectional", "reverse")[index % 3], index < 3
    names, count = [NAMES[index - offset] for offset in range(3)], 1 + (direction == "bidirectional")
    x, (h, c), w, back = X[:3], normal(2, BATCH, count * HIDDEN) / 2, weights(4), weights(4, seed=1)
    if index > 3:
        w["peephole"] = normal(3 * HIDDEN) / 2
    if index == 1:
        back["peephole"] = normal(3 * HIDDEN, seed=1) / 2
        del w["bias"]
    expected = lstm_pass(
        x[::-1] if direction == "reverse" else x, h[:, :HIDDEN], c[:, :HIDDEN], w, names, clip
    )
    if count == 2:
        sequence, *states = lstm_pass(x[::-1], h[:, HIDDEN:], c[:, HIDDEN:], back, names, clip)
        expected = [np.concatenate(pair, -1) for pair in zip(expected, [sequence[::-1], *states])]
        w |= {f"{name}_back": value for name, value in back.items()}
    how = dict(zip(("recurrent_activation", "cell_activation", "activation"), names))
    how |= {"direction": direction, "output_sequence": output_sequence, "clip": clip, "tolerance": 1e-4}
    expected = outputs(expected, output_sequence)
    run_and_compare("lstm", expected, x=Input(x), initial_h=Input(h), initial_c=Input(c), **w, **how)


@pytest.mark.parametrize("has_peephole", [False, True])
def test_an_lstm_has_nothing_that_other_runtimes_ignore_or_refuse(has_peephole):
    w, (h, c) = weights(4), normal(2, BATCH, HIDDEN) / 2
    if has_peephole:
        w["peephole"] = normal(3 * HIDDEN) / 2
    expected = [
        y.astype(np.float32) for y in outputs(lstm_pass(X, h, c, w, ["sigmoid", "tanh", "tanh"], None), False)
    ]
    actual, converted = run_op("lstm", expected, x=Input(X), initial_h=Input(h), initial_c=Input(c), **w)
    assert min(map(snr, actual, expected)) > 100
    native = [node for node in converted.model.graph.node if node.op_type == "LSTM"]
    assert len(native) == (0 if has_peephole else 1)
    assert "activations" not in {attribute.name for node in native for attribute in node.attribute}


@pytest.mark.parametrize("clip", [None, np.float16(50)])
def test_an_fp16_bidirectional_lstm_is_pytorchs(clip):
    torch.manual_seed(0)
    layer = torch.nn.LSTM(FEATURES, HIDDEN, bidirectional=True, bias=False).requires_grad_(False)
    sequence, states = layer(torch.from_numpy(X))
    expected = tuple(y.half().numpy() for y in (sequence, *(torch.cat(list(state), 1) for state in states)))
    names = "weight_ih", "weight_hh", "weight_ih_back", "weight_hh_back"
    w = {
        name: Weight(torch.cat([value.chunk(4)[i] for i in (0, 1, 3, 2)]).half().numpy())
        for name, value in zip(names, layer.parameters())
    }
    w |= dict.fromkeys(("initial_h", "initial_c"), np.zeros((BATCH, 2 * HIDDEN), np.float16))
    how = {"direction": "bidirectional", "output_sequence": True, "options": {"precision": "source"}}
    run_and_compare("lstm", expected, x=Input(X.astype(np.float16)), clip=clip, **w, **how)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"direction": "sideways"}, "unknown direction"),
        ({"direction": "bidirectional"}, "needs weight_ih_back"),
        ({"activation": "gelu"}, "unknown activation"),
        ({"clip": 0.0}, "must be positive"),
        ({"peephole": normal(HIDDEN)}, "differ"),
    ],
)
def test_refusals(arguments, message):
    h = normal(BATCH, HIDDEN)
    with pytest.raises(Mil2OnnxError, match=message):
        run_and_compare(
            "lstm", (h[None], h, h), x=Input(X), initial_h=h, initial_c=h, **weights(4), **arguments
        )
