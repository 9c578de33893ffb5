"""Recurrent layers. Inputs and outputs after the first are state, which starts at zero if it is not given."""

import math
from collections.abc import Sequence

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph import dims
from mil2onnx.graph.nodes import F32, Tensor
from mil2onnx.graph.simplify import RESHAPES

from ..builder import Builder
from ..rearranging import reverse
from ..recurrent import ALPHA_AND_BETA, Weights, looped_lstm, native
from .fields import Params, one_of
from .images import require_rank
from .registry import layer
from .weights import weight

_ACTIVATIONS = {
    "linear": "Affine",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "ReLU": "Relu",
    "scaledTanh": "ScaledTanh",
    "sigmoidHard": "HardSigmoid",
}
_LARGEST_RESULT = {
    "Sigmoid": 1.0,
    "HardSigmoid": 1.0,
    "Tanh": 1.0,
    "ScaledTanh": ALPHA_AND_BETA["ScaledTanh"][0],
}
_GATE_CLIP = 50.0
_DEFAULT_CELL_CLIP = 50.0
_LIMITS = "Activations have the specification's fixed constants, whatever their fields hold."
_LSTM_LIMITS = (
    f"{_LIMITS} `forgetBias` adds nothing, as Apple's tests expect, and is refused without bias vectors. "
    "Coupled gates need a sigmoid. Peepholes, or a cell that may reach its clip, take a slower Loop."
)


def _activations(given: Sequence[Params], count: int) -> list[str]:
    names = [one_of(each, "NonlinearityType") for each in given]
    if len(names) != count:
        raise Mil2OnnxError(f"it takes {count} activations, not {len(names)}")
    if unknown := [name for name in names if name not in _ACTIVATIONS]:
        raise Mil2OnnxError(f"a recurrent layer cannot have the activation {unknown[0]}")
    return [_ACTIVATIONS[name] for name in names]


def _gate_clip(activations: Sequence[str]) -> float | None:
    """The bound on what an activation is given. A bounded one is flat long before it."""
    return None if all(name in _LARGEST_RESULT for name in activations) else _GATE_CLIP


def _steps(b: Builder, params: Params, x: Tensor, is_reversed: bool = False) -> Tensor:
    """`x` as [steps, batch, features], in the order that the steps are processed in."""
    require_rank(x, 5, 5)
    x = b.reshape(x, [*x.shape[:2], params.inputVectorSize])
    return reverse(b, x, [0]) if is_reversed else x


def _state(b: Builder, params: Params, x: Tensor, given: Tensor | None) -> Tensor:
    """The initial state as [batch, features]. One given state serves a whole batch."""
    shape = [x.shape[1], params.outputVectorSize]
    if given is None:
        return b.full(shape, 0, F32)
    # For a packed sequence, coremltools fills a state of the wrong batch size, which Core ML accepts.
    source = given
    while node := source.made_by("Expand", *RESHAPES):
        source = node[0]
    if source is not given and source.scalar() is not None:
        return b.full(shape, source.scalar(), F32)
    rows = b.reshape(given, [-1, params.outputVectorSize])
    if rows.shape[0] != 1:
        dims.same(rows.shape[0], x.shape[1], "the batch sizes of the state and the input")
    return b.Expand(rows, shape)


def _weights(b: Builder, params: Params, stored: Params, gates: Sequence[str], has_bias: bool) -> Weights:
    def joined(suffix: str, *columns: int) -> Tensor:
        shape = [params.outputVectorSize, *columns]
        return b.Concat(*(weight(b, stored, gate + suffix, shape) for gate in gates), axis=0)

    return Weights(
        joined("WeightMatrix", params.inputVectorSize),
        joined("RecursionMatrix", params.outputVectorSize),
        joined("BiasVector") if has_bias else None,
    )


def _blobs(
    b: Builder, sequence: Tensor, last: Tensor, states: Sequence[Tensor], all_steps: bool
) -> list[Tensor]:
    """The output, and as many of the final states as the layer names."""
    first = sequence if all_steps else b.Unsqueeze(last, [0])
    results = [b.Unsqueeze(first, [3, 4]), *(b.Unsqueeze(state, [0, 3, 4]) for state in states)]
    return results[: len(b.operation.outputs)]


@layer("simpleRecurrent", limits=_LIMITS)
def simple_recurrent(b: Builder, params: Params, x: Tensor, h: Tensor | None = None) -> list[Tensor]:
    x, size = _steps(b, params, x, params.reverseInput), params.outputVectorSize
    weights = Weights(
        weight(b, params, "weightMatrix", [size, params.inputVectorSize]),
        weight(b, params, "recursionMatrix", [size, size]),
        weight(b, params, "biasVector", [size]) if params.hasBiasVector else None,
    )
    activations, states = _activations([params.activation], 1), [_state(b, params, x, h)]
    sequence, last = native(b, "RNN", x, states, [weights], activations, clip=_gate_clip(activations))
    return _blobs(b, sequence, last, [last], params.sequenceOutput)


@layer("gru", limits=_LIMITS)
def gru(b: Builder, params: Params, x: Tensor, h: Tensor | None = None) -> list[Tensor]:
    x = _steps(b, params, x, params.reverseInput)
    weights = _weights(b, params, params, ("resetGate", "outputGate", "updateGate"), params.hasBiasVectors)
    activations, states = _activations(params.activations, 2), [_state(b, params, x, h)]
    sequence, last = native(b, "GRU", x, states, [weights], activations, clip=_gate_clip(activations))
    return _blobs(b, sequence, last, [last], params.sequenceOutput)


def _lstm_weights(b: Builder, params: Params, stored: Params, gate_activation: str) -> Weights:
    options, size = params.params, params.outputVectorSize
    if options.forgetBias and not options.hasBiasVectors:
        raise Mil2OnnxError("what forgetBias does without bias vectors is not known")
    is_coupled = options.coupledInputAndForgetGate
    if is_coupled and gate_activation not in ("Sigmoid", "HardSigmoid"):
        raise Mil2OnnxError("coupledInputAndForgetGate needs a sigmoid for its gates")
    gates = ["inputGate", "inputGate" if is_coupled else "forgetGate", "outputGate", "blockInput"]
    weights = _weights(b, params, stored, gates, options.hasBiasVectors)
    if options.hasPeepholeVectors:
        vectors = (weight(b, stored, f"{gate}PeepholeVector", [size]) for gate in gates[:3])
        weights = weights._replace(peephole=b.Concat(*vectors, axis=0))
    if not is_coupled:
        return weights

    def with_forget_negated(x: Tensor) -> Tensor:
        """The gates' weights with the forget gate's negated, as 1 - sigmoid(y) is sigmoid(-y)."""
        before, forget, after = b.split(x, [size, size, x.shape[0] - 2 * size], 0)
        return b.Concat(before, b.Neg(forget), after, axis=0)

    return weights._replace(**{name: with_forget_negated(x) for name, x in weights._asdict().items() if x})


def _lstm(
    b: Builder,
    params: Params,
    x: Tensor,
    states: list[Tensor],
    stored: Sequence[Params],
    activations: list[str],
) -> list[Tensor]:
    """Every step's output, and the final h and c.

    ONNX's LSTM cannot clip the cell, so it serves only where the cell cannot grow as far as its clip.
    """
    directions = [_lstm_weights(b, params, each, activations[0]) for each in stored]
    clip, gate_clip = params.params.cellClipThreshold or _DEFAULT_CELL_CLIP, _gate_clip(activations[:2])
    if not clip > 0:
        raise Mil2OnnxError(f"cellClipThreshold must be positive, not {clip}")

    def fast() -> list[Tensor]:
        return native(b, "LSTM", x, states, directions, activations)

    def exact() -> list[Tensor]:
        return looped_lstm(b, x, states, directions, activations, clip, gate_clip or math.inf)

    if gate_clip or activations[0] == "ScaledTanh" or params.params.hasPeepholeVectors:
        return exact()
    growth, steps = _LARGEST_RESULT[activations[1]], x.shape[0]  # The most that a step adds to the cell.
    if growth * dims.low(steps) > clip:
        return exact()
    first_cell = b.value(states[1])
    if first_cell is not None and np.abs(first_cell).max(initial=0) + growth * dims.high(steps) <= clip:
        return fast()
    largest = b.Add(b.ReduceMax(b.Abs(states[1]), keepdims=0), b.Mul(b.tensor(steps, F32), growth))
    stays_within, branches = b.LessOrEqual(largest, clip), {}
    for name, compute in (("then_branch", fast), ("else_branch", exact)):
        with b.subgraph() as branches[name]:
            branches[name].outputs = compute()
    return b.emit("If", [stays_within], branches, [(F32, y.shape) for y in branches["then_branch"].outputs])


@layer("uniDirectionalLSTM", limits=_LSTM_LIMITS)
def unidirectional_lstm(
    b: Builder, params: Params, x: Tensor, h: Tensor | None = None, c: Tensor | None = None
) -> list[Tensor]:
    x = _steps(b, params, x, params.reverseInput)
    states = [_state(b, params, x, given) for given in (h, c)]
    sequence, h, c = _lstm(b, params, x, states, [params.weightParams], _activations(params.activations, 3))
    return _blobs(b, sequence, h, [h, c], params.params.sequenceOutput)


@layer("biDirectionalLSTM", limits=_LSTM_LIMITS)
def bidirectional_lstm(
    b: Builder,
    params: Params,
    x: Tensor,
    h: Tensor | None = None,
    c: Tensor | None = None,
    reverse_h: Tensor | None = None,
    reverse_c: Tensor | None = None,
) -> list[Tensor]:
    activations = _activations(params.activationsForwardLSTM, 3)
    if _activations(params.activationsBackwardLSTM, 3) != activations:
        raise Mil2OnnxError("activationsBackwardLSTM must be the same as activationsForwardLSTM")
    if len(params.weightParams) != 2:
        raise Mil2OnnxError(f"it takes weightParams for 2 directions, not {len(params.weightParams)}")
    x = _steps(b, params, x)
    states = [
        b.Concat(*(_state(b, params, x, given) for given in both), axis=1)
        for both in ((h, reverse_h), (c, reverse_c))
    ]
    sequence, both_h, both_c = _lstm(b, params, x, states, params.weightParams, activations)
    (h, reverse_h), (c, reverse_c) = (b.split(y, [params.outputVectorSize] * 2, 1) for y in (both_h, both_c))
    return _blobs(b, sequence, both_h, [h, c, reverse_h, reverse_c], params.params.sequenceOutput)
