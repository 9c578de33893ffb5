"""A two-layer decoder in Apple's layout, with quantised projections and a rotation, and the same in NumPy."""

import numpy as np

from mil2onnx.mil.types import DType
from models.printer import WeightWriter
from tests.decoders import with_states
from tests.programs import normal, program, stored, with_ranges, write_program

LAYERS, WIDTH, ROWS = 2, 16, 96
HEADS = {"q": 4, "k": 2, "v": 2}
HIDDEN = HEADS["q"] * WIDTH
RATES = (100.0 ** -np.linspace(0, 1, WIDTH // 2)).astype(np.float32)


class RotaryDecoder:
    """`forms` has the type of the query's, key's and value's integers, and whether each has offsets.

    `rotation` is "table", "shifted table" (whose rows are one ahead of the cache's), "computed" or None.
    """

    def __init__(self, forms=(("int4", False),) * 3, rotation="table", has_bias=False):
        self._rotation, self._has_bias = rotation, has_bias
        self._weights, self._blobs, self._layers = WeightWriter(), [], {}
        self._rng = np.random.default_rng(0)
        self.caches = {f"{x}_cache": np.zeros((LAYERS, HEADS[x], ROWS, WIDTH)) for x in "kv"}
        lines = [
            "sizes:int32[4] = shape(x=mask)",
            "end:int32[] = gather(x=sizes, indices=3)",
            "own:int32[3] = shape(x=x0)",
            "count:int32[] = gather(x=own, indices=1)",
            "start:int32[] = sub(x=end, y=count)",
            *self._angles(),
        ]
        for i in range(LAYERS):
            for x, form in zip("qkv", forms):
                lines += self._projection(x, i, *form)
            lines += self._attention(i)
        text = program(f"x0[1, ?, {HIDDEN}], mask[1, 1, ?, ?]", f"x{LAYERS}", *lines)
        text = with_states(text, **{name: cache.shape for name, cache in self.caches.items()})
        one, some = [1, 1], [1, ROWS]
        text = with_ranges(text, x0=[one, some, [HIDDEN, HIDDEN]], mask=[one, one, some, some])
        for index, blob in enumerate(self._blobs):
            text = text.replace(f"BLOB{index}_", blob)
        self._text = text

    def write(self, folder):
        return write_program(folder, self._text, self._weights)

    def _blob(self, array, dtype="fp32"):
        self._blobs.append(stored(self._weights, array.astype(DType[dtype].numpy), dtype))
        return f"BLOB{len(self._blobs) - 1}_"

    def _angles(self):
        if self._rotation == "computed":
            return [
                "places:int32[?] = range_1d(start=start, end=end, step=1)",
                "column:int32[?, 1] = expand_dims(x=places, axes=[1])",
                "floats[?, 1] = cast(x=column, dtype='fp32')",
                f"half[?, {WIDTH // 2}] = mul(x=floats, y={self._blob(RATES)})",
                f"angles[?, {WIDTH}] = concat(values=(half, half), axis=-1)",
                *(f"{name}[?, {WIDTH}] = {name}(x=angles)" for name in ("cos", "sin")),
            ]
        angles = np.tile(np.arange(ROWS + 1)[:, None] * RATES, 2)
        lines = [
            f"first:int32[] = add(x=start, y={self._shift})",
            f"last:int32[] = add(x=end, y={self._shift})",
            "top:int32[2] = concat(values=(first, int32(0)), axis=0)",
            f"bottom:int32[2] = concat(values=(last, int32({WIDTH})), axis=0)",
        ]
        return lines + [
            f"{name}[?, {WIDTH}] = slice_by_index(x={self._blob(table)}, begin=top, end=bottom)"
            for name, table in (("cos", np.cos(angles)), ("sin", np.sin(angles)))
        ]

    @property
    def _shift(self):
        return int(self._rotation == "shifted table")

    def _projection(self, x, i, dtype, has_offsets):
        (low, high), heads, name = DType[dtype].bounds(), HEADS[x], f"{x}{i}"
        outputs = heads * WIDTH
        data, offsets = (self._rng.integers(low, high + 1, (outputs, n)) for n in (HIDDEN, 2))
        scales = (self._rng.uniform(0.1, 0.2, (outputs, 2)) / high).astype(np.float32)
        bias = normal(outputs, seed=len(self._layers)) * self._has_bias
        weight = (data - has_offsets * offsets.repeat(HIDDEN // 2, 1)) * scales.repeat(HIDDEN // 2, 1)
        self._layers[name] = weight, bias
        arguments = f"data={self._blob(data, dtype)}, scale={self._blob(scales)}"
        arguments += f", offset={self._blob(offsets, dtype)}" * has_offsets
        biased = f", bias={self._blob(bias)}" * self._has_bias
        whole, half = (f"[1, {heads}, ?, {width}]" for width in (WIDTH, WIDTH // 2))
        lines = [
            f"{name}w[{outputs}, {HIDDEN}] = constexpr_blockwise_shift_scale({arguments})",
            f"{name}l[1, ?, {outputs}] = linear(x=x{i}, weight={name}w{biased})",
            f"{name}p[1, ?, {heads}, {WIDTH}] = reshape(x={name}l, shape=[1, -1, {heads}, {WIDTH}])",
            f"{name}t{whole} = transpose(x={name}p, perm=[0, 2, 1, 3])",
        ]
        if x == "v" or not self._rotation:
            return [*lines, f"{name}{whole} = identity(x={name}t)"]
        return [
            *lines,
            f"{name}a{half}, {name}b{half} = split(x={name}t, num_splits=2, axis=-1)",
            f"{name}n{half} = mul(x={name}b, y=-1.0)",
            f"{name}u{whole} = concat(values=({name}n, {name}a), axis=-1)",
            f"{name}c{whole} = mul(x={name}t, y=cos)",
            f"{name}s{whole} = mul(x={name}u, y=sin)",
            f"{name}{whole} = add(x={name}c, y={name}s)",
        ]

    def _attention(self, i):
        heads, groups = HEADS["q"], HEADS["k"]
        cache, by_head = [LAYERS, groups, ROWS, WIDTH], f"[1, {heads}, ?, {WIDTH}]"
        lines = [
            f"from{i}:int32[4] = concat(values=(int32({i}), int32(0), start, int32(0)), axis=0)",
            f"to{i}:int32[4] = concat(values=(int32({i + 1}), int32({groups}), end, int32({WIDTH})), axis=0)",
        ]
        for x in "kv":
            name = f"{x}{i}"
            lines += [
                f"{name}old{cache} = read_state(input={x}_cache)",
                f"{name}new{cache} = slice_update(x={name}old, update={name}, begin=from{i}, end=to{i})",
                f"written[] = write_state(input={x}_cache, data={name}new)",
                f"{name}r[1, {groups}, ?, {WIDTH}] = "
                f"slice_by_index(x={name}new, begin=[{i}, 0, 0, 0], end=to{i})",
                f"{name}e[1, {groups}, 1, ?, {WIDTH}] = expand_dims(x={name}r, axes=[2])",
                f"{name}g[1, {groups}, 2, ?, {WIDTH}] = tile(x={name}e, reps=[1, 1, 2, 1, 1])",
                f"{name}h{by_head} = reshape(x={name}g, shape=[1, {heads}, -1, {WIDTH}])",
            ]
        return [
            *lines,
            f"a{i}{by_head} = "
            f"scaled_dot_product_attention(query=q{i}, key=k{i}h, value=v{i}h, attn_mask=mask)",
            f"t{i}[1, ?, {heads}, {WIDTH}] = transpose(x=a{i}, perm=[0, 2, 1, 3])",
            f"j{i}[1, ?, {HIDDEN}] = reshape(x=t{i}, shape=[1, -1, {HIDDEN}])",
            f"x{i + 1}[1, ?, {HIDDEN}] = add(x=x{i}, y=j{i})",
        ]

    def step(self, x0, mask):
        """What the program gives. It updates `caches`."""
        x, end = x0[0].astype(float), mask.shape[-1]
        start = end - len(x)
        angles = np.tile((np.arange(start, end) + self._shift)[:, None] * RATES, 2)

        def projected(name):
            weight, bias = self._layers[name]
            y = (x @ weight.T + bias).reshape(len(x), -1, WIDTH).swapaxes(0, 1)
            if name[0] == "v" or not self._rotation:
                return y
            front, back = np.split(y, 2, -1)
            return y * np.cos(angles) + np.concatenate([-back, front], -1) * np.sin(angles)

        for i in range(LAYERS):
            for kind in "kv":
                self.caches[f"{kind}_cache"][i, :, start:end] = projected(f"{kind}{i}")
            keys, values = (cache[i, :, :end].repeat(2, 0) for cache in self.caches.values())
            scores = projected(f"q{i}") @ keys.swapaxes(1, 2) / np.sqrt(WIDTH) + mask[0]
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            x = x + (shares / shares.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(x.shape)
        return x[None]
