"""One-block decoders with each usual layout of cache, and the same in NumPy. Queries and keys are inputs."""

import numpy as np

from tests.programs import normal, program

LAYERS, HEADS, GROUPS, WIDTH = 2, 4, 2, 8


def with_states(text, **shapes):
    """`program` has no way to declare a state."""
    states = "".join(f", state<tensor<fp32, {list(shape)}>> {name}" for name, shape in shapes.items())
    text = text.replace(")  {\n", f"{states})  {{\n", 1)
    return text.replace("tensor<fp32, []> written = write_state", "write_state")


def _attention(i, count, rows):
    lines = []
    for x in "kv":
        lines += [
            f"{x}u{i}[1, {GROUPS}, 1, {rows}, {WIDTH}] = expand_dims(x={x}r{i}, axes=[2])",
            f"{x}t{i}[1, {GROUPS}, 2, {rows}, {WIDTH}] = tile(x={x}u{i}, reps=[1, 1, 2, 1, 1])",
            f"{x}h{i}[1, {HEADS}, {rows}, {WIDTH}] = reshape(x={x}t{i}, shape=[1, {HEADS}, -1, {WIDTH}])",
        ]
    call = f"scaled_dot_product_attention(query=q{i}, key=kh{i}, value=vh{i}, attn_mask=mask)"
    return [*lines, f"q{i + 1}[1, {HEADS}, {count}, {WIDTH}] = {call}"]


def _inputs(count, rows):
    new = f"[1, {GROUPS}, {count}, {WIDTH}]"
    return f"q0[1, {HEADS}, {count}, {WIDTH}], k{new}, v{new}, mask[1, 1, {count}, {rows}]"


def _write(x, i, count, rows):
    """Layer i scales the new keys and values by i + 1, so that the layers differ."""
    cache = f"[{LAYERS}, {GROUPS}, {rows}, {WIDTH}]"
    return [
        f"{x}n{i}[1, {GROUPS}, {count}, {WIDTH}] = mul(x={x}, y={i + 1.0})",
        f"{x}c{i}{cache} = read_state(input={x}_cache)",
        f"{x}w{i}{cache} = slice_update(x={x}c{i}, update={x}n{i}, begin=from{i}, end=to{i})",
        f"written[] = write_state(input={x}_cache, data={x}w{i})",
    ]


def _bounds(i):
    return [
        f"from{i}:int32[4] = concat(values=(int32({i}), int32(0), start, int32(0)), axis=0)",
        f"to{i}:int32[4] = concat(values=(int32({i + 1}), int32({GROUPS}), end, int32({WIDTH})), axis=0)",
    ]


def _cache_shapes(rows):
    return {f"{x}_cache": (LAYERS, GROUPS, rows, WIDTH) for x in "kv"}


def _read_at_once(x, i, rows):
    return [f"{x}r{i}[1, {GROUPS}, ?, {WIDTH}] = slice_by_index(x={x}w{i}, begin=[{i}, 0, 0, 0], end=to{i})"]


def read_in_steps(x, i, rows):
    """As coremltools writes `cache[i][:, None, :end]`."""
    layer = f"begin=[{i}, 0, 0, 0], size=[1, {GROUPS}, {rows}, {WIDTH}]"
    return [
        f"{x}l{i}[1, {GROUPS}, {rows}, {WIDTH}] = slice_by_size(x={x}w{i}, {layer})",
        f"{x}s{i}[{GROUPS}, {rows}, {WIDTH}] = squeeze(x={x}l{i}, axes=[0])",
        f"{x}e{i}[{GROUPS}, 1, {rows}, {WIDTH}] = expand_dims(x={x}s{i}, axes=[1])",
        f"{x}to{i}:int32[4] = concat(values=(int32({GROUPS}), int32(1), end, int32({WIDTH})), axis=0)",
        f"{x}p{i}[{GROUPS}, 1, ?, {WIDTH}] = slice_by_index(x={x}e{i}, begin=[0, 0, 0, 0], end={x}to{i})",
        f"{x}r{i}[1, {GROUPS}, ?, {WIDTH}] = reshape(x={x}p{i}, shape=[1, {GROUPS}, -1, {WIDTH}])",
    ]


def sliced(rows, also=(), outputs=f"q{LAYERS}", read=_read_at_once):
    """Apple's layout: the mask's length says where the new rows go. Queries, keys and values come as one."""
    lines = [
        f"q0[1, {HEADS}, ?, {WIDTH}], k[1, {GROUPS}, ?, {WIDTH}], v[1, {GROUPS}, ?, {WIDTH}] = "
        f"split(x=qkv, split_sizes=[{HEADS}, {GROUPS}, {GROUPS}], axis=1)",
        "sizes:int32[4] = shape(x=mask)",
        "end:int32[] = gather(x=sizes, indices=3)",
        "own:int32[4] = shape(x=qkv)",
        "count:int32[] = gather(x=own, indices=2)",
        "start:int32[] = sub(x=end, y=count)",
    ]
    for i in range(LAYERS):
        lines += _bounds(i)
        for x in "kv":
            lines += [*_write(x, i, "?", rows), *read(x, i, rows)]
        lines += _attention(i, "?", "?")
    inputs = f"qkv[1, {HEADS + 2 * GROUPS}, ?, {WIDTH}], mask[1, 1, ?, ?], pick:int32[1]"
    return with_states(program(inputs, outputs, *lines, *also), **_cache_shapes(rows))


def positioned(rows, count):
    """An input says where the new rows go, and the mask covers the whole cache."""
    lines = ["start:int32[] = gather(x=position, indices=0)", f"end:int32[] = add(x=start, y={count})"]
    for i in range(LAYERS):
        lines += _bounds(i)
        for x in "kv":
            read = (
                f"slice_by_index(x={x}w{i}, begin=[{i}, 0, 0, 0], end=[{i + 1}, {GROUPS}, {rows}, {WIDTH}])"
            )
            lines += [*_write(x, i, count, rows), f"{x}r{i}[1, {GROUPS}, {rows}, {WIDTH}] = {read}"]
        lines += _attention(i, count, rows)
    text = program(f"{_inputs(count, rows)}, position:int32[1]", f"q{LAYERS}", *lines)
    return with_states(text, **_cache_shapes(rows))


def blended(rows):
    """A state for each layer, into which an input of weights blends the one new row."""
    shape = [1, GROUPS, rows, WIDTH]
    lines = [f"rest[1, 1, {rows}, 1] = sub(x=1.0, y=where)"]
    for i in range(LAYERS):
        for x in "kv":
            lines += [
                f"{x}n{i}[1, {GROUPS}, 1, {WIDTH}] = mul(x={x}, y={i + 1.0})",
                f"{x}c{i}{shape} = read_state(input={x}_cache{i})",
                f"{x}k{i}{shape} = mul(x={x}c{i}, y=rest)",
                f"{x}a{i}{shape} = mul(x={x}n{i}, y=where)",
                f"{x}r{i}{shape} = add(x={x}k{i}, y={x}a{i})",
                f"written[] = write_state(input={x}_cache{i}, data={x}r{i})",
            ]
        lines += _attention(i, 1, rows)
    text = program(f"{_inputs(1, rows)}, where[1, 1, {rows}, 1]", f"q{LAYERS}", *lines)
    return with_states(text, **{f"{x}_cache{i}": shape for x in "kv" for i in range(LAYERS)})


def new_tokens(count, seed):
    heads = {"q0": HEADS, "k": GROUPS, "v": GROUPS}
    return {name: normal(1, n, count, WIDTH, seed=3 * seed + i) for i, (name, n) in enumerate(heads.items())}


class Reference:
    def __init__(self, rows):
        self.caches = {name: np.zeros(shape) for name, shape in _cache_shapes(rows).items()}

    def step(self, tokens, mask, start=None, weights=None):
        """The new rows go at `start`, or are blended in by `weights`. The mask says how many are read."""
        query = tokens["q0"].astype(float)
        for i in range(LAYERS):
            for x in "kv":
                cache, new = self.caches[f"{x}_cache"][i], tokens[x][0] * (i + 1)
                if weights is None:
                    cache[:, start : start + new.shape[1]] = new
                else:
                    cache[...] = cache * (1 - weights[0]) + new * weights[0]
            keys, values = (self.caches[f"{x}_cache"][i, :, : mask.shape[-1]].repeat(2, 0) for x in "kv")
            scores = query @ keys.swapaxes(-1, -2) / np.sqrt(WIDTH) + mask
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            query = shares / shares.sum(-1, keepdims=True) @ values
        return query
