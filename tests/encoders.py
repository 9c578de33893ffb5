"""A small text encoder with each usual pooling, and the same in PyTorch."""

import torch
from torch.nn import functional as F

from tests.programs import normal, program, with_ranges

LAYERS, HEADS, WIDTH, LENGTH = 2, 2, 4, 40
HIDDEN = HEADS * WIDTH
_WEIGHTS = {
    f"{name}{i}": normal(HIDDEN, HIDDEN, seed=4 * i + j) / 2
    for i in range(LAYERS)
    for j, name in enumerate("qkvo")
}


def _layer(i, batch, length):
    tokens, lines = f"[{batch}, {length}, {HIDDEN}]", []
    for x in "qkvo":
        values = _WEIGHTS[f"{x}{i}"].ravel().tolist()
        lines += [
            f"{x}f{i}[{len(values)}] = identity(x={values})",
            f"{x}w{i}[{HIDDEN}, {HIDDEN}] = reshape(x={x}f{i}, shape=[{HIDDEN}, {HIDDEN}])",
        ]
    for x in "qkv":
        lines += [
            f"{x}l{i}{tokens} = linear(x=x{i}, weight={x}w{i})",
            f"{x}r{i}[{batch}, {length}, {HEADS}, {WIDTH}] = "
            f"reshape(x={x}l{i}, shape=[{batch}, -1, {HEADS}, {WIDTH}])",
            f"{x}{i}[{batch}, {HEADS}, {length}, {WIDTH}] = transpose(x={x}r{i}, perm=[0, 2, 1, 3])",
        ]
    return [
        *lines,
        f"a{i}[{batch}, {HEADS}, {length}, {WIDTH}] = "
        f"scaled_dot_product_attention(query=q{i}, key=k{i}, value=v{i}, attn_mask=mask)",
        f"t{i}[{batch}, {length}, {HEADS}, {WIDTH}] = transpose(x=a{i}, perm=[0, 2, 1, 3])",
        f"j{i}{tokens} = reshape(x=t{i}, shape=[{batch}, -1, {HIDDEN}])",
        f"o{i}{tokens} = linear(x=j{i}, weight=ow{i})",
        f"g{i}{tokens} = gelu(x=o{i})",
        f"s{i}{tokens} = add(x=g{i}, y=x{i})",
        f"x{i + 1}{tokens} = layer_norm(x=s{i}, axes=[-1])",
    ]


# By name: MIL lines that make `y` from `last` and `weights`, and the same in PyTorch. B and L are sizes.
POOLINGS = {
    "weighted sum": (
        ["p[B, L, 8] = mul(x=last, y=weights)", "y[B, 8] = reduce_sum(x=p, axes=[1])"],
        lambda x, weights: (x * weights).sum(1),
    ),
    "tiled weights": (
        ["w[B, L, 8] = tile(x=weights, reps=[1, 1, 8])", "y[B, L, 8] = mul(x=w, y=last)"],
        lambda x, weights: x * weights,
    ),
    "product": (
        ["w[B, 1, L] = transpose(x=weights, perm=[0, 2, 1])", "y[B, 1, 8] = matmul(x=w, y=last)"],
        lambda x, weights: weights.mT @ x,
    ),
    "masked maximum": (
        [
            "c:bool[B, L, 1] = equal(x=weights, y=0.0)",
            "p[B, L, 8] = select(cond=c, a=-9.0, b=last)",
            "y[B, 8] = reduce_max(x=p, axes=[1])",
        ],
        lambda x, weights: x.masked_fill(weights == 0, -9).amax(1),
    ),
    "first token": (
        ["y[B, 1, 8] = slice_by_size(x=last, begin=[0, 0, 0], size=[-1, 1, -1])"],
        lambda x, _: x[:, :1],
    ),
    "chosen tokens": (["y[B, 2, 8] = gather(x=last, indices=[-1, 2], axis=1)"], lambda x, _: x[:, [-1, 2]]),
    "none": (["y[B, L, 8] = identity(x=last)"], lambda x, _: x),
    "padding through a sum": (
        [
            "m[B, 1, 8] = reduce_mean(x=last, axes=[1], keep_dims=true)",
            "c[B, L, 8] = sub(x=last, y=m)",
            "y[B, L, 8] = mul(x=c, y=weights)",
        ],
        lambda x, weights: (x - x.mean(1, keepdim=True)) * weights,
    ),
    "padding through a reshape": (
        [
            "t[B, 8, L] = transpose(x=last, perm=[0, 2, 1])",
            "r[B, L, 8] = reshape(x=t, shape=[B, -1, 8])",
            "y[B, L, 8] = mul(x=r, y=weights)",
        ],
        lambda x, weights: x.mT.reshape(x.shape) * weights,
    ),
}


def encoder(pooling, batch=1, mask_rows=1, is_flexible=False):
    """Takes the tokens `x0`, an additive `mask` and the pooling's `weights`, each of its own length."""
    length = "?" if is_flexible else LENGTH
    rows = 1 if mask_rows == 1 else length
    inputs = f"x0[{batch}, {length}, {HIDDEN}], mask[{batch}, 1, {rows}, {length}], "
    inputs += f"weights[{batch}, {length}, 1]"
    layers = [line for i in range(LAYERS) for line in _layer(i, batch, length)]
    ending = [
        line.replace("last", f"x{LAYERS}").replace("B", str(batch)).replace("L", str(length))
        for line in POOLINGS[pooling][0]
    ]
    text = program(inputs, "y", *layers, *ending)
    if not is_flexible:
        return text
    batches, lengths = [batch, batch], [1, LENGTH]
    return with_ranges(
        text,
        x0=[batches, lengths, [HIDDEN, HIDDEN]],
        mask=[batches, [1, 1], [1, mask_rows], lengths],
        weights=[batches, lengths, [1, 1]],
    )


def encoded(pooling, x0, mask, weights):
    x, mask = torch.tensor(x0), torch.tensor(mask)
    for i in range(LAYERS):
        q, k, v, o = (torch.tensor(_WEIGHTS[f"{name}{i}"]) for name in "qkvo")
        q, k, v = (F.linear(x, w).unflatten(2, (HEADS, WIDTH)).transpose(1, 2) for w in (q, k, v))
        mixed = (q @ k.mT / WIDTH**0.5 + mask).softmax(-1) @ v
        x = F.layer_norm(F.gelu(F.linear(mixed.transpose(1, 2).flatten(2), o)) + x, [HIDDEN])
    return POOLINGS[pooling][1](x, torch.tensor(weights)).numpy()
