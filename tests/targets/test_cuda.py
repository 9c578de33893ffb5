"""The forms that keep clear of the CUDA provider's faults. The CPU computes them here."""

import numpy as np
import pytest
import torch

from mil2onnx.onnx_format.messages import all_nodes
from tests.examples import example
from tests.programs import Converted, Input, assert_close, forecast, normal, program, run_and_compare, run_op

CUDA = {"target": "cuda"}


def sizes_of(converted, name):
    (value,) = (each for each in converted.model.graph.value_info if each.name == name)
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]


def only(converted, op):
    (node,) = (each for each in all_nodes(converted.model.graph) if each.op_type == op)
    return node


@pytest.mark.parametrize(("queries", "keys", "padded"), [(8, 11, 16), (16, 77, 80), (1, 11, 11), (8, 24, 24)])
def test_masked_attention_gets_keys_that_the_fast_kernel_takes(queries, keys, padded):
    query, key, value = normal(1, 2, queries, 8), normal(1, 2, keys, 8), normal(1, 2, keys, 8, seed=1)
    mask = normal(1, 1, queries, keys) - 100  # So low that an added key would show.
    expected = torch.nn.functional.scaled_dot_product_attention(*map(torch.tensor, (query, key, value, mask)))
    _, converted = run_op(
        "scaled_dot_product_attention",
        [expected.numpy()],
        options=CUDA,
        query=Input(query),
        key=Input(key),
        value=Input(value),
        attn_mask=Input(mask),
    )
    assert sizes_of(converted, only(converted, "MultiHeadAttention").input[1])[1] == padded
    (actual,) = converted.run(query=query, key=key, value=value, attn_mask=mask)
    assert_close(actual, expected.numpy(), 1e-4)


@pytest.mark.parametrize(("shape", "piece"), [((3, 8, 64), 32), ((3, 7, 41), 1)])
def test_a_long_slice_is_scattered_by_many_threads(shape, piece):
    x, update = normal(*shape), normal(2, *shape[1:])
    expected = x.copy()
    expected[[2, 0]] = update
    arguments = {"data": Input(x), "indices": Input(np.int32([[-1], [0]]), False), "updates": Input(update)}
    run_and_compare("scatter_nd", expected, options=CUDA, mode="update", **arguments)
    _, converted = run_op("scatter_nd", [expected], options=CUDA, mode="update", **arguments)
    assert sizes_of(converted, only(converted, "ScatterND").input[2])[-1] == piece


@pytest.mark.parametrize("size", [6, 300])
def test_a_write_at_run_time_bounds_slices_no_range(size):
    line = f"y[{size}] = slice_update(x = x, update = u, begin = i, end = j)"
    converted = Converted(program(f"x[{size}], u[?], i:int32[1], j:int32[1]", "y", line), **CUDA)
    assert not converted.ops()["Slice"]
    for start, end in ((1, 4), (-3, -1), (2, 1000), (-1000, 2), (4, 2)):
        x, expected = normal(size), normal(size)
        expected[start:end] = update = 9 + expected[start:end]
        assert_close(converted.run(x=x, u=update, i=np.int32([start]), j=np.int32([end]))[0], expected)


def test_a_language_model_slices_no_range():
    graph = Converted(example("llm"), **CUDA).model.graph
    ranges = {node.output[0] for node in graph.node if node.op_type == "Range"}
    assert not [node.name for node in graph.node if node.op_type == "Slice" and node.input[0] in ranges]


@pytest.mark.parametrize(
    ("op", "gates", "arguments", "reason"),
    [
        ("rnn", 1, {}, None),
        ("rnn", 1, {"activation": "relu"}, "activations"),
        ("gru", 3, {"reset_after": True}, None),
        ("gru", 3, {}, "resets"),
        ("lstm", 4, {}, None),
        ("lstm", 4, {"recurrent_activation": "hard_sigmoid"}, "activations"),
    ],
)
def test_the_forecast_knows_which_recurrent_layers_cudnn_lacks(op, gates, arguments, reason):
    states = {name: Input(normal(1, 2)) for name in ("initial_h", "initial_c")[: 1 + (op == "lstm")]}
    weights = {"weight_ih": normal(2 * gates, 3), "weight_hh": normal(2 * gates, 2)}
    results = [normal(1, 1, 2), *[normal(1, 2)] * len(states)]
    _, converted = run_op(
        op, results, options=CUDA, x=Input(normal(4, 1, 3)), **states, **weights, **arguments
    )
    left = forecast(converted.model, "cuda").cpu_nodes
    assert [reason in node.reason for node in left] == ([True] if reason else [])
