"""The composites that are pure mathematics, in onnxscript. Called with arrays, they compute their result.

The order of the operations matters: these are the arrangements that ONNX Runtime fuses into one kernel.
onnxscript is slow to import, so conversions read formulas.binpb: python -m scripts.compile_formulas
"""

# onnxscript reads a parameter without an annotation as a tensor of any type.
# mypy: ignore-errors

import math

from onnxscript import FLOAT, script
from onnxscript import opset18 as op

ROOT_OF_TWO = math.sqrt(2)
ROOT_OF_TWO_OVER_PI = math.sqrt(2 / math.pi)
FP32 = int(FLOAT.dtype)


@script(default_opset=op)
def attention_scores(query, transposed_key, scale: float):
    # Scaling the query is less work than scaling the scores, and keeps fp16 scores from overflowing.
    if scale != 1.0:
        query = query * scale
    return query @ transposed_key


@script()
def attention(query, transposed_key, value, scale: float):
    scores = attention_scores(query, transposed_key, scale=scale)
    return op.Softmax(scores, axis=-1) @ value


@script()
def masked_attention(query, transposed_key, value, mask, scale: float):
    scores = attention_scores(query, transposed_key, scale=scale)
    return op.Softmax(scores + mask, axis=-1) @ value


@script()
def gelu(x):
    return x * (op.Erf(x / ROOT_OF_TWO) + 1.0) * 0.5


@script()
def tanh_gelu(x):
    inner = (x + op.Pow(x, op.CastLike(3.0, x)) * 0.044715) * ROOT_OF_TWO_OVER_PI
    return x * 0.5 * (op.Tanh(inner) + 1.0)


@script()
def rms_norm(x, scale, epsilon: float):
    """RMS norm over the last axis. In fp32, as squares overflow fp16."""
    wide = op.Cast(x, to=FP32)
    root = op.Sqrt(op.ReduceMean(op.Pow(wide, 2.0), [-1]) + epsilon)
    return op.CastLike(wide / root, x) * scale


@script()
def adaptive_instance_norm(x, style, weight, bias, epsilon: float = 1e-5):
    """StyleTTS 2's AdaIN of x, [batch, channels, time]: a linear layer makes its scale and shift of a style.

    Models spell this out in MIL ops. It is the reference for the rule that folds those into one norm.
    """
    projected = op.Unsqueeze(op.Gemm(style, weight, bias, transB=1), [2])
    gamma, beta = op.Split(projected, axis=1, num_outputs=2)
    centred = x - op.ReduceMean(x, [2])
    variance = op.ReduceMean(centred * centred, [2])
    return (1.0 + gamma) * (centred / op.Sqrt(variance + epsilon)) + beta
