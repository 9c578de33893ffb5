"""Decoders that keep their keys and values in states, in each usual layout. The runs are successive calls."""

import math

import numpy as np

from mil2onnx.mil.types import DType
from tests.differential.draft import RUNS, size_from
from tests.differential.engines import VOCABULARY
from tests.differential.moves.products import projected
from tests.differential.moves.transformers import lowest, repeated_heads, weighed


class _Decoder:
    """The sizes, the calls and the layers. A subclass has the layout of the cache.

    With `is_causal`, the calls follow one another from position 0, and each token sees all before it.
    """

    def __init__(self, g, counts, is_causal=False):
        self.g, self._is_causal = g, is_causal
        self.layers, self.groups, self._repeats = g.choice(1, 1, 2), g.choice(1, 2), g.choice(1, 2)
        self.width, self.rows = g.choice(8, 8, 16), g.choice(16, 128, 128, 131)
        self.hidden = self.groups * self._repeats * self.width
        self.counts, self.starts = np.array(counts), np.cumsum([0, *counts[:-1]])
        if not is_causal and g.chance(0.4):  # Up to the cache's last row, or back and forth.
            scattered = [g.integer(0, self.rows - count) for count in counts]
            self.starts = g.choice(self.starts + self.rows - sum(counts), np.array(scattered))
        self._integers = g.choice(None, None, DType.int4, DType.uint4, DType.int8)
        self._rotates, self._rotates_halves = g.chance(0.4), g.chance(0.3)

    def states(self, shape):
        """For keys and for values. Rows that no call has written may hold anything."""
        scale = 0 if self._is_causal else self.g.usually(self.g.choice(0, 1), 1e4)
        arrays = [self.g.normal(*shape) * scale for _ in range(2)]
        return [self.g.feed([array] * RUNS, self.g.float_type, is_state=True) for array in arrays]

    def mask(self, lengths):
        g, depth, arrays = self.g, -math.inf if self._is_causal else lowest(self.g), []
        for start, count, length in zip(self.starts, self.counts, lengths):
            ahead = np.arange(length) - np.arange(start, start + count)[:, None]
            holes = (g.numbers.random(ahead.shape) < 0.3) & (ahead != 0)
            odd = (ahead > 0) | holes, (ahead > 0) | (ahead < -2), ahead > 1, holes
            hidden = ahead > 0 if self._is_causal or g.chance(0.7) else g.choice(*odd)
            bias = 0 if self._is_causal else g.usually(0, g.normal(*ahead.shape))
            arrays.append(np.where(hidden, depth, bias)[None, None])
        return g.feed(arrays, g.float_type)

    def input(self):
        return self.g.input([1, size_from(self.counts), self.hidden])

    def decoded(self, x, mask, start, end):
        g = self.g
        angles = np.tile(g.normal(self.rows, self.width // 2), 2)
        functions = (np.cos, np.sin) if self._rotates else ()
        tables = [
            g.slice(g.constant(function(angles), g.float_type), 0, start, end) for function in functions
        ]
        for layer in range(self.layers):
            query, key = (
                self._heads(x, count, tables) for count in (self.groups * self._repeats, self.groups)
            )
            news = key, self._heads(x, self.groups)
            key, value = (self.cached(layer, index, new, start, end) for index, new in enumerate(news))
            mixed = g.swapped(self._attended(query, key, value, mask), 1, 2)
            x = x + g.reshape(mixed, shape=[1, -1, self.hidden])
        return x

    def _heads(self, x, count, tables=()):
        g, size = self.g, count * self.width
        if self._integers:
            x = g.linear(x, weight=g.quantised((size, self.hidden), self._integers))
        else:
            x = projected(g, x, size)
        x = g.swapped(g.reshape(x, shape=[1, -1, count, self.width]), 1, 2)
        if not tables:
            return x
        front, back = g.split(x, num_splits=2, axis=-1)
        if self._rotates_halves:
            cosines, sines = (g.slice(table, 1, 0, self.width // 2) for table in tables)
            first, second = front * cosines - back * sines, back * cosines + g.usually(front, back) * sines
            return g.concat(values=g.usually([first, second], [second, first]), axis=-1)
        return x * tables[0] + g.concat(values=[back * -1.0, front], axis=-1) * tables[1]

    def _attended(self, query, key, value, mask):
        g = self.g
        if self._repeats > 1:
            key, value = (repeated_heads(g, x, self._repeats) for x in (key, value))
        if g.chance(0.6):
            return g.scaled_dot_product_attention(query=query, key=key, value=value, attn_mask=mask)
        scores = g.matmul(query, y=key, transpose_y=True) * g.usually(1 / math.sqrt(self.width), 1.0, -0.5)
        return weighed(g, scores + mask, value, axis=-1)


class _Sliced(_Decoder):
    """One state has every layer's keys, and another their values. A layer reads up to `end`, or all rows."""

    def __init__(self, g, counts, reads_all=False, is_causal=False):
        super().__init__(g, counts, is_causal)
        self._states, self._reads_all = (
            self.states([self.layers, self.groups, self.rows, self.width]),
            reads_all,
        )

    def cached(self, layer, index, new, start, end):
        g, state = self.g, self._states[index]
        where = g.region(4, {0: (layer, layer + 1), 2: (start, end)})
        old = g.apply("read_state", input=state)
        written = g.slice_update(old, update=new, **where)
        g.apply("write_state", input=state, data=written)
        cache = g.usually(g.apply("read_state", input=state) if g.chance() else written, written, old)
        layer, rows = g.usually(layer, layer, 0), (None, None) if self._reads_all else (0, end)
        if g.chance(0.7):
            return g.slice_by_index(cache, **g.region(4, {0: (layer, layer + 1), 2: rows}))
        return g.slice(g.slice(cache, 0, layer, layer + 1), 2, *rows)

    def decoded_by_mask(self, x, count):
        """In Apple's layout, the mask's length says where the new rows go."""
        mask = self.mask(self.starts + self.counts)
        end = self.g.size_of(mask, 3)
        return self.decoded(x, mask, end - count, end)


class _Blended(_Decoder):
    """Each layer has its own states, and an input of weights says which rows take the one new row."""

    def __init__(self, g):
        super().__init__(g, [1] * RUNS)
        self._states = [self.states([1, self.groups, self.rows, self.width]) for _ in range(self.layers)]
        rows = np.arange(self.rows)[None, None, :, None]
        weights = [
            g.choice(*[rows == start] * 4, (rows == start) * 0.25, abs(rows - start) < 2, rows < 0)
            for start in self.starts
        ]
        self._chosen = g.feed(weights, g.choice(g.float_type, g.float_type, DType.bool))

    def cached(self, layer, index, new, start, end):
        g, state, chosen = self.g, self._states[layer][index], self._chosen
        old = g.apply("read_state", input=state)
        if g.chance(0.2):  # Only a run shows that this is one row.
            new = new + g.slice(g.input([self.rows, self.width]), 0, start, end)
        elif g.chance(0.2):
            new = g.tile(new, reps=[1, 1, self.rows, 1])
        if chosen.kind == "b":
            cache = g.select(cond=chosen, a=new, b=old)
        else:
            cache = old * (g.usually(1.0, 0.5) - chosen) + new * chosen
        g.apply("write_state", input=state, data=cache)
        return cache


def _counts(g):
    """A prompt and then single tokens, or a prompt in parts."""
    return [g.integer(2, 5), 1, g.choice(1, 1, 2, 3)]


def growing_mask(g):
    decoder = _Sliced(g, g.usually(_counts(g), [1, 1, 1], [1, 4, 2]))
    x = decoder.input()
    decoder.decoded_by_mask(x, g.size_of(x, 1))


def whole_cache(g):
    """An input says where the new rows go, and the mask hides the rest of the cache."""
    decoder = _Sliced(g, g.choice([1] * RUNS, [3] * RUNS, _counts(g)), reads_all=True)
    x, start = decoder.input(), g.at_run_time(decoder.starts)
    decoder.decoded(x, decoder.mask([decoder.rows] * RUNS), start, start + g.size_of(x, 1))


def blended_cache(g):
    decoder = _Blended(g)
    start = g.at_run_time(decoder.starts)
    decoder.decoded(decoder.input(), decoder.mask([decoder.rows] * RUNS), start, start + 1)


class _Given(_Decoder):
    """Each layer's caches are inputs, into which the new row is blended."""

    def __init__(self, g):
        super().__init__(g, [1] * RUNS)
        rows = np.arange(self.rows)[None, None, :, None]
        self._chosen = g.feed(
            [rows == g.usually(start, self.rows - 1) for start in self.starts], g.float_type
        )

    def cached(self, layer, index, new, start, end):
        g, old = self.g, self.g.input([1, self.groups, self.rows, self.width])
        old = g.usually(old, g.reverse(old, axes=[2]), old - g.reduce_mean(old, axes=[2], keep_dims=True))
        return old * (1.0 - self._chosen) + new * self._chosen


def given_cache(g):
    decoder = _Given(g)
    start = g.at_run_time(decoder.starts)
    decoder.decoded(decoder.input(), decoder.mask([decoder.rows] * RUNS), start, start + 1)


def language_model(g):
    """From token ids to logits, as the genai target takes it. That refuses most near misses."""
    if g.chance(0.8):
        g.keep_to_patterns()
    decoder = _Sliced(g, _counts(g), is_causal=True)
    tokens = g.feed([g.numbers.integers(0, VOCABULARY, (1, count)) for count in decoder.counts], DType.int32)
    x = g.gather(g.weight(VOCABULARY, decoder.hidden), indices=tokens, axis=0)
    x = decoder.decoded_by_mask(x, g.size_of(tokens, 1))
    logits = projected(g, g.slice(x, 1, -1, None) if g.chance(0.2) else x, VOCABULARY)
    g.cast(logits, dtype="fp32")


MOVES = [growing_mask, whole_cache, blended_cache, given_cache]
