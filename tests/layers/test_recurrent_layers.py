"""Recurrent layers, against the specification's equations in NumPy."""

import numpy as np
import onnx
import pytest

from mil2onnx import Mil2OnnxError, Session
from tests.networks import (
    array,
    assert_close,
    check,
    converted,
    floats,
    layer,
    network,
    random,
    runner,
    saved,
)

INPUTS, SIZE = 3, 4
X = random(5, 2, INPUTS)
ACTIVATIONS = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "ReLU": lambda x: x.clip(0),
    "linear": lambda x: x,
    "scaledTanh": lambda x: 1.7159 * np.tanh(2 * x / 3),
    "sigmoidHard": lambda x: (0.2 * x + 0.5).clip(0, 1),
}
LSTM_GATES = ("inputGate", "forgetGate", "blockInput", "outputGate")
USUAL = ("sigmoid", "tanh", "tanh")


def blob(x):
    return x.reshape((1,) * (3 - x.ndim) + x.shape + (1, 1))


def gate_weights(gates, seed=0, peepholes=False):
    shapes = {"WeightMatrix": (SIZE, INPUTS), "RecursionMatrix": (SIZE, SIZE), "BiasVector": (SIZE,)}
    names = [(gate + part, shape) for gate in gates for part, shape in shapes.items()]
    names += [(f"{gate}PeepholeVector", (SIZE,)) for gate in gates if peepholes and gate != "blockInput"]
    return {name: random(*shape, seed=100 * seed + index) for index, (name, shape) in enumerate(names)}


def stored(weights):
    return {name: floats(value) for name, value in weights.items()}


def gate(weights, name, activation, x, h, c=0):
    total = x @ weights[f"{name}WeightMatrix"].T + h @ weights[f"{name}RecursionMatrix"].T
    total = total + weights[f"{name}BiasVector"] + weights.get(f"{name}PeepholeVector", 0) * c
    return ACTIVATIONS[activation](total.clip(-50, 50))


def lstm(weights, steps, h, c, activations=USUAL, clip=50, coupled=False):
    f, g, last = activations
    outputs = []
    for x in steps:
        enter = gate(weights, "inputGate", f, x, h, c)
        keep = 1 - enter if coupled else gate(weights, "forgetGate", f, x, h, c)
        c = (keep * c + enter * gate(weights, "blockInput", g, x, h)).clip(-clip, clip)
        h = gate(weights, "outputGate", f, x, h, c) * ACTIVATIONS[last](c)
        outputs.append(h)
    return np.stack(outputs), h, c


def recurrent(kind, inputs, outputs, **fields):
    return layer(kind, inputs, outputs, inputVectorSize=INPUTS, outputVectorSize=SIZE, **fields)


def named(activations):
    return [{name: {}} for name in activations]


@pytest.mark.parametrize("activation", ["scaledTanh", "linear", "sigmoidHard"])
def test_simple_recurrent_in_reverse(activation):
    weights, h, outputs = gate_weights([""]), np.zeros((2, SIZE)), []
    steps = X * 20  # Large enough for the clip at 50 to matter.
    for x in steps[::-1]:
        outputs.append(h := gate(weights, "", activation, x, h))
    fields = {name[0].lower() + name[1:]: value for name, value in stored(weights).items()}
    fields |= {
        "activation": {activation: {}},
        "hasBiasVector": True,
        "sequenceOutput": True,
        "reverseInput": True,
    }
    check(recurrent("simpleRecurrent", "x", "y", **fields), blob(np.stack(outputs)), x=blob(steps))


@pytest.mark.parametrize("activations", [("sigmoidHard", "scaledTanh"), ("sigmoid", "ReLU")])
def test_gru(activations):
    weights, (f, g) = gate_weights(["updateGate", "resetGate", "outputGate"]), activations
    h = first = random(2, SIZE)
    for x in X * 20:
        update, reset = gate(weights, "updateGate", f, x, h), gate(weights, "resetGate", f, x, h)
        h = (1 - update) * gate(weights, "outputGate", g, x, reset * h) + update * h
    gru = recurrent(
        "gru", "x h", "y last", activations=named(activations), hasBiasVectors=True, **stored(weights)
    )
    check(gru, {"y": blob(h), "last": blob(h)}, x=blob(X * 20), h=blob(first))


@pytest.mark.parametrize(
    ("activations", "options", "cell_scale"),
    [
        (USUAL, {"forgetBias": True}, 1),
        (USUAL, {}, 200),
        (USUAL, {"cellClipThreshold": 0.3}, 1),
        (("sigmoidHard", "scaledTanh", "linear"), {"coupledInputAndForgetGate": True}, 1),
        (
            ("sigmoid", "ReLU", "scaledTanh"),
            {"coupledInputAndForgetGate": True, "hasPeepholeVectors": True},
            1,
        ),
    ],
)
def test_lstm(activations, options, cell_scale):
    weights = gate_weights(LSTM_GATES, peepholes="hasPeepholeVectors" in options)
    h, c = random(2, SIZE), random(2, SIZE, seed=1) * cell_scale
    clip, coupled = options.get("cellClipThreshold", 50), "coupledInputAndForgetGate" in options
    expected = dict(zip(["y", "h2", "c2"], map(blob, lstm(weights, X, h, c, activations, clip, coupled))))
    params = options | {"hasBiasVectors": True, "sequenceOutput": True}
    fields = {"activations": named(activations), "params": params, "weightParams": stored(weights)}
    check(
        recurrent("uniDirectionalLSTM", "x h c", "y h2 c2", **fields),
        expected,
        x=blob(X),
        h=blob(h),
        c=blob(c),
    )


@pytest.mark.parametrize("all_steps", [False, True])
def test_bidirectional_lstm_without_state_needs_no_loop(all_steps):
    weights, zeros = [gate_weights(LSTM_GATES, seed) for seed in (0, 1)], np.zeros((2, SIZE))
    ahead, h, c = lstm(weights[0], X, zeros, zeros)
    back, back_h, back_c = lstm(weights[1], X[::-1], zeros, zeros)
    y = np.concatenate([ahead, back[::-1]] if all_steps else [h, back_h], -1)
    both = recurrent(
        "biDirectionalLSTM",
        "x",
        "y h c back_h back_c",
        activationsForwardLSTM=named(USUAL),
        activationsBackwardLSTM=named(USUAL),
        params={"hasBiasVectors": True, "sequenceOutput": all_steps},
        weightParams=list(map(stored, weights)),
    )
    check(both, dict(zip(both.output, map(blob, (y, h, c, back_h, back_c)))), x=blob(X))
    graph = onnx.load_from_string(converted(network([both], {"x": array(*blob(X).shape)}))).graph
    assert {"LSTM"} == {node.op_type for node in graph.node} & {"LSTM", "Loop", "If"}


def keras_style(**params):
    """It declares one step, and has optional state."""
    weights = gate_weights(LSTM_GATES)
    fields = {"activations": named(USUAL), "params": params, "weightParams": stored(weights)}
    inputs = {"x": array(INPUTS), "h": array(SIZE, optional=True), "c": array(SIZE, optional=True)}
    outputs = dict.fromkeys(["y", "h2", "c2"], array(SIZE))
    layers = [recurrent("uniDirectionalLSTM", "x h c", "y h2 c2", **fields)]
    return weights, network(layers, inputs, outputs, rank5=True)


def test_steps_one_by_one_and_as_a_sequence():
    weights, model = keras_style(hasBiasVectors=True, sequenceOutput=True)
    expected, _, _ = lstm(weights, X, np.zeros(SIZE), np.zeros(SIZE))
    step, state = runner(model), {}
    for x, y in zip(X[:, 0], expected[:, 0]):
        outputs = step(x=x, **state)
        assert_close(outputs["y"], y)
        state = {"h": outputs["h2"], "c": outputs["c2"]}
    assert_close(runner(model, shapes={"x": X.shape})(x=X)["y"], blob(expected))


def test_one_file_takes_any_number_of_steps():
    weights, model = keras_style(hasBiasVectors=True, sequenceOutput=True)
    run = runner(model)
    for count in (1, 5, 70):  # The longest could reach the cell's clip.
        x = random(count, INPUTS)
        expected, h, c = lstm(weights, x, np.zeros(SIZE), np.zeros(SIZE))
        outputs = run(x=x.ravel())
        for name, value in {"y": expected.ravel(), "h2": h, "c2": c}.items():
            assert_close(outputs[name], value)
    with pytest.raises(Exception, match="[Rr]eshape"):
        run(x=np.zeros(INPUTS + 1))


def test_a_session_takes_a_sequence_in_core_mls_shapes_or_as_a_table(tmp_path):
    weights, model = keras_style(hasBiasVectors=True)
    session, x = Session(saved(model, tmp_path), "cpu"), X[:, :1]
    _, h, _ = lstm(weights, x[:, 0], np.zeros(SIZE), np.zeros(SIZE))
    np.savetxt(table := tmp_path / "steps.csv", x[:, 0], delimiter=",")
    for given in (x, blob(x), table):
        assert_close(session.run({"x": given})["y"], h)
    for batch in (X, X[0]):
        with pytest.raises(Mil2OnnxError, match=r"a sequence as \[steps, 1, 3\]"):
            session.run({"x": batch})


def test_a_frame_is_still_one_step(tmp_path):
    weights, model = keras_style(hasBiasVectors=True)
    expected, _, _ = lstm(weights, X[:, 0], np.zeros(SIZE), np.zeros(SIZE))
    session = Session(saved(model, tmp_path), "cpu", frames=True, feed_back={"h2": "h", "c2": "c"})
    assert_close(session.run({"x": X[:, 0].ravel()})["y"], expected)


def test_joined_steps_can_be_pinned():
    weights, model = keras_style(hasBiasVectors=True)
    _, h, _ = lstm(weights, X[:, 0], np.zeros(SIZE), np.zeros(SIZE))
    assert_close(runner(model, shapes={"x": [5 * INPUTS]})(x=X[:, 0].ravel())["y"], h)
    with pytest.raises(Mil2OnnxError, match=r"whole steps of \[3\]"):
        converted(model, shapes={"x": [4]})


def input_shapes(model, **options):
    graph = onnx.load_from_string(converted(model, **options)).graph
    return [[size.dim_value or None for size in x.type.tensor_type.shape.dim] for x in graph.input]


def test_state_and_a_batch_keep_their_shapes():
    _, model = keras_style(hasBiasVectors=True)
    assert input_shapes(model) == [[None], [SIZE], [SIZE]]
    assert input_shapes(model, batch=2)[0] == [2, INPUTS]


@pytest.mark.parametrize(
    ("declared", "before", "shape"),
    [
        ((INPUTS,), layer("sequenceRepeat", "x", "steps", nRepetitions=2), [INPUTS]),
        ((6,), layer("reshape", "x", "steps", targetShape=[2, INPUTS, 1, 1]), [6]),
        ((INPUTS, 1, 2), layer("permute", "x", "steps", axis=[3, 1, 2, 0]), [INPUTS, 1, 2]),
        ((1, INPUTS, 1), layer("flatten", "x", "steps"), [None, INPUTS, 1]),
    ],
)
def test_an_input_is_no_sequence_if_a_layer_makes_the_steps(declared, before, shape):
    weights = stored(gate_weights(["updateGate", "resetGate", "outputGate"]))
    gru = recurrent("gru", "steps", "y", activations=named(USUAL[:2]), **weights)
    assert input_shapes(network([before, gru], {"x": array(*declared)}, rank5=True)) == [shape]


def flattened_words(table, weights):
    layers = [
        layer("embedding", "x", "e", inputDim=6, outputChannels=3, weights=floats(table.T)),
        layer("permute", "e", "p", axis=[2, 1, 0, 3]),
        layer("flatten", "p", "f", mode="CHANNEL_LAST"),
        layer("innerProduct", "f", "y", inputChannels=12, outputChannels=1, weights=floats(weights)),
    ]
    return network(layers, {"x": array(1)}, {"y": array(1)}, rank5=True)


def test_weights_can_fix_the_number_of_steps():
    table, weights, words = random(6, 3), random(12), [4, 0, 5, 2]
    assert input_shapes(flattened_words(table, weights)) == [[4]]
    assert_close(runner(flattened_words(table, weights))(x=words)["y"], table[words].ravel() @ weights)
    with pytest.raises(Mil2OnnxError, match="a sequence of one length"):
        converted(flattened_words(table, weights[1:]))


def test_a_forget_bias_without_bias_vectors_is_refused():
    with pytest.raises(Mil2OnnxError, match="forgetBias"):
        converted(keras_style(forgetBias=True)[1])
