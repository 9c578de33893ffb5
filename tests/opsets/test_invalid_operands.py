"""Operands that break an op's rules get an error with the op, its place and the reason."""

import random
from itertools import islice

import numpy as np
import pytest

import mil2onnx
from scripts import fuzz_lowerings
from tests.programs import Input, normal, program, run_op, write_program

X, INTEGERS, NONE = Input(normal(2, 3)), Input(np.ones((2, 3), np.int32)), np.zeros(0, np.int32)
LSTM = {"x": Input(normal(2, 1, 1)), "weight_ih": normal(4, 1), "weight_hh": normal(4, 1), "clip": 1.0}


@pytest.mark.parametrize(
    ("op", "arguments", "reason"),
    [
        ("softplus", {"x": INTEGERS}, r"Softplus, which cannot take an operand of int32\[2, 3\]"),
        ("split", {"x": X, "axis": 0, "split_sizes": NONE}, "split_sizes has 0 entries"),
        ("gelu", {"x": INTEGERS}, "Gelu, which cannot take"),
        ("sign", {"x": ["a"]}, r"cannot take an operand of string\[1\]"),
        ("inverse", {"x": ["a"]}, "strings and numbers cannot be mixed"),
        ("thresholded_relu", {"x": INTEGERS, "alpha": np.inf}, "it takes floats"),
        ("list_gather", {"ls": X, "indices": [True]}, "must be integers, not bool"),
        ("list_length", {"ls": 1.0}, "it takes a list"),
        ("list_scatter", {"ls": X, "indices": np.uint8([0, 1]), "value": X}, "does not fit an operand"),
        ("one_hot", {"indices": INTEGERS, "one_hot_vector_size": NONE}, "cannot reshape"),
        ("constexpr_lut_to_dense", {"indices": np.uint8([0]), "lut": 1.0}, "two more axes"),
        ("scaled_dot_product_attention", {"query": 1.0, "key": X, "value": X}, "a rank of at least 2"),
        ("slice_update", {"x": X, "update": [1.0], "begin": [0, 0], "end": [1, 1]}, "the rank of the slice"),
        ("range_1d", {"start": 0.0, "end": 1.0, "step": ""}, "must be numbers"),
        ("rnn", {"x": LSTM["x"], "initial_h": X, "weight_ih": X, "weight_hh": 1.0}, "must be a matrix"),
        ("gather_along_axis", {"x": [1.0], "indices": [5]}, "out of bounds"),
        ("conv_transpose", {"x": Input(normal(1, 1, 3)), "weight": Input(normal(1, 1, 0))}, "is empty"),
        (
            "conv_transpose",
            {"x": Input(normal(1, 2, 3)), "weight": Input(normal(3, 1, 1)), "groups": 3},
            "channels of .* cannot be divided into 3 groups",
        ),
        ("lstm", {**LSTM, "initial_h": [[1]], "initial_c": [[1]]}, "must have the type of x"),
        (
            "reshape_like",
            {"x": X, "ref_tensors": [X], "begins": [0, 0], "ends": [2], "end_masks": [False]},
            "one entry for each",
        ),
    ],
)
def test_refused(op, arguments, reason):
    with pytest.raises(
        mil2onnx.Mil2OnnxError, match=rf"{op} \(1 time, 'out0' at model.mil:\d+\): .*{reason}"
    ):
        run_op(op, [normal(2, 3)], **arguments)


def test_mutated_programs_convert_or_are_refused(tmp_path):
    source = program(
        "x[1, 2, 4], i:int32[2]",
        "y",
        "p[1, 2, 2] = max_pool(x=x, kernel_sizes=[2], strides=[2], pad_type='valid')",
        "g[1, 2, 2] = gather(x=p, indices=i, axis=1)",
        "s[1, 2, 1] = slice_by_size(x=g, begin=[0, 0, 1], size=[1, 2, 1])",
        "y[1, 2, 1] = layer_norm(x=s, axes=[1])",
    )
    write_program(tmp_path, source)
    rng = random.Random(0)
    seeds = fuzz_lowerings.load_seeds([tmp_path], rng)
    assert len(seeds) == 4
    assert not any(islice(fuzz_lowerings.crashes(seeds, rng), 200))
