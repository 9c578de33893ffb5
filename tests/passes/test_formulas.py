"""The formulas agree with PyTorch, the conversions agree with the formulas, and the runtime fuses them."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch.nn import functional as F

from mil2onnx.opsets import formulas
from mil2onnx.opsets.onnx_scripts import COMPILED_FORMULAS
from scripts import compile_formulas
from tests.programs import Converted, Input, assert_close, normal, program, run_op

T = torch.tensor
X = normal(2, 3, 8)


def fused_ops(converted, folder):
    """The nodes that are left once ONNX Runtime has optimised the model."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "fused.onnx")
    ort.InferenceSession(converted.model.SerializeToString(), options, ["CPUExecutionProvider"])
    return [node.op_type for node in onnx.load(folder / "fused.onnx").graph.node]


@pytest.mark.parametrize(
    ("formula", "mode", "approximate", "kernel"),
    [
        (formulas.gelu, "EXACT", "none", "Gelu"),
        (formulas.tanh_gelu, "TANH_APPROXIMATION", "tanh", "FastGelu"),
    ],
)
def test_gelu(formula, mode, approximate, kernel, tmp_path):
    assert_close(formula(X), F.gelu(T(X), approximate=approximate).numpy())
    # The runtime does not fuse a FastGelu that would be a model's output, so another op follows.
    lines = f"g[2, 3, 8] = gelu(x=x, mode='{mode}')", "y[2, 3, 8] = sin(x=g)"
    converted = Converted(program("x[2, 3, 8]", "y", *lines))
    assert_close(converted.run(x=X)[0], np.sin(formula(X)))
    assert fused_ops(converted, tmp_path) == [kernel, "Sin"]


@pytest.mark.parametrize("mask", [None, normal(3, 5)])
def test_attention(mask, tmp_path):
    key, value, scale = normal(2, 5, 8), normal(2, 5, 8, seed=1), 8**-0.5
    if mask is None:
        expected = formulas.attention(X, key.swapaxes(1, 2), value, scale=scale)
    else:
        expected = formulas.masked_attention(X, key.swapaxes(1, 2), value, mask, scale=scale)
    in_torch = F.scaled_dot_product_attention(T(X), T(key), T(value), None if mask is None else T(mask))
    assert_close(expected, in_torch.numpy())
    operands = {"query": Input(X), "key": Input(key), "value": Input(value), "attn_mask": mask}
    (y,), converted = run_op("scaled_dot_product_attention", [X], **operands)
    assert_close(y, expected)
    assert not {"Mul", "Transpose"} & set(fused_ops(converted, tmp_path))


def test_rms_norm(tmp_path):
    scale = normal(8)
    expected = formulas.rms_norm(X, scale, epsilon=0.25)
    assert_close(expected, F.rms_norm(T(X), [8], T(scale), 0.25).numpy())
    source = program(
        "x[2, 3, 8]",
        "y",
        "s[2, 3, 8] = mul(x=x, y=x)",
        "m[2, 3, 1] = reduce_mean(x=s, axes=[-1], keep_dims=true)",
        "r[2, 3, 1] = rsqrt(x=m, epsilon=0.25)",
        "n[2, 3, 8] = mul(x=x, y=r)",
        f"y[2, 3, 8] = mul(x=n, y={scale.tolist()})",
    )
    converted = Converted(source)
    assert_close(converted.run(x=X)[0], expected)
    assert fused_ops(converted, tmp_path) == ["SimplifiedLayerNormalization"]


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(("batch", "products"), [(1, 0), (2, 1)])
def test_the_adain_rule_keeps_to_the_formula(target, batch, products):
    """ONNX's norm has one scale for the whole batch, so only a batch of one is folded."""
    x, style, weight, bias = X[:batch], normal(batch, 4), normal(6, 4), normal(6)
    expected = formulas.adaptive_instance_norm(x, style, weight, bias)
    gamma, beta = np.split((style @ weight.T + bias)[..., None], 2, axis=1)
    assert_close(expected, (1 + gamma) * F.instance_norm(T(x)).numpy() + beta)
    source = program(
        f"x[{batch}, 3, ?], style[{batch}, 4], weight[6, 4], bias[6]",
        "y",
        f"h[{batch}, 6] = linear(x=style, weight=weight, bias=bias)",
        f"c[{batch}, 6, 1] = reshape(x=h, shape=[{batch}, 6, 1])",
        f"gamma[{batch}, 3, 1], beta[{batch}, 3, 1] = split(x=c, num_splits=2, axis=1)",
        f"scale[{batch}, 3, 1] = add(x=gamma, y=1.0)",
        f"n[{batch}, 3, ?] = instance_norm(x=x)",
        f"s[{batch}, 3, ?] = mul(x=scale, y=n)",
        f"y[{batch}, 3, ?] = add(x=s, y=beta)",
    )
    converted = Converted(source, target=target)
    assert_close(converted.run(x=x, style=style, weight=weight, bias=bias)[0], expected)
    assert converted.ops()["Mul"] == products


def test_the_compiled_formulas_are_current():
    compiled = onnx.ModelProto.FromString(COMPILED_FORMULAS.read_bytes())
    assert compiled.doc_string == compile_formulas.source_digest(), "run: python -m scripts.compile_formulas"
