"""Random operands for the moves: values that the program has already, new inputs, and constants."""

import math

import numpy as np

from mil2onnx.mil.program import Literal
from mil2onnx.mil.types import DType, TensorType
from tests.differential.draft import RUNS, Draft, Value, is_fixed, per_run, size_from

_TYPES = {"i": DType.int32, "b": DType.bool}
_ARITHMETIC = ("add", "mul", "sub", "real_div")


class Generator(Draft):
    def __init__(self, seed, *kind):
        super().__init__(seed, *kind)
        self.is_flexible = self.chance(0.65)
        self._mutation_rate = self.choice(0, 0, 0.05, 0.15)
        # A few flexible sizes recur, as a batch and a length do in a model.
        self._flexible_sizes = [self._new_flexible_size() for _ in range(2)]
        several = self.integer(2, 5)
        self._flexible_sizes.append(tuple(self.shuffled([1, several, self.choice(1, several)])))

    def keep_to_patterns(self):
        super().keep_to_patterns()
        self.keep_ops_as_given()

    def keep_ops_as_given(self):
        self._mutation_rate = 0

    def apply(self, kind, blocks=(), dtypes=None, **arguments):
        """Any pattern may get a near miss or a needless op in any place."""
        name = self.choice("x", "y")
        if isinstance(arguments.get(name), Value) and self.chance(self._mutation_rate):
            arguments[name] = self._mutated(arguments[name])
        if kind in _ARITHMETIC and self.chance(self._mutation_rate / 4):
            kind = self.choice(*_ARITHMETIC)
        return super().apply(kind, blocks, dtypes, **arguments)

    def _mutated(self, x):
        """Another value like x, or x after ops that the converter or the runtime may drop."""
        if x not in self.pool:
            return x
        match self.integer(0, 5):
            case 0 | 1:
                return self.choice(*(y for y in self.pool if (y.shape, y.dtype) == (x.shape, x.dtype)))
            case 2 if x.kind == "f":
                return self.cast(self.cast(x, dtype=self.choice("fp16", "fp32")), dtype=x.dtype.name)
            case 3 if x.dtype in (DType.fp16, DType.fp32, DType.int32):
                return x * 1 if self.chance() else x + 0
            case 4 if x.rank > 1:
                return self.swapped(self.swapped(x))
        return self.identity(x)

    def _new_flexible_size(self):
        return size_from(self.shuffled([self.choice(1, 1, 2, 3), self.integer(2, 5), self.integer(4, 8)]))

    def fixed_size(self):
        return self.choice(1, 1, 2, 2, 3, 4, 4, 5, 6, 8)

    def size(self, flexible=0.4):
        is_flexible = self.is_flexible and self.chance(flexible)
        return self.choice(*self._flexible_sizes) if is_flexible else self.fixed_size()

    def axis(self, rank):
        return self.integer(-rank, rank - 1)

    def axes(self, rank):
        chosen = sorted(self.shuffled(range(rank))[: self.integer(1, rank)])
        return [self.choice(axis, axis - rank) for axis in chosen]

    def number(self):
        return self.choice(0.0, 1.0, 1.0, -1.0, 2.0, 0.5, -0.5, 3.0, 0.125, 6.0, float(self.normal()))

    def normal(self, *shape):
        return self.numbers.standard_normal(shape)

    def _data(self, shapes, dtype):
        if dtype.numpy.kind != "f":
            low, high = (0, 2) if dtype == DType.bool else (-5, 7)
            return [self.numbers.integers(low, high, shape) for shape in shapes]
        arrays = [self.normal(*shape) for shape in shapes]
        if self.chance(0.15):  # Halves give ties and zeros.
            return [np.round(array * 2) / 2 for array in arrays]
        scale = self.usually(1, 0.01, 10, 40)
        return [array * scale for array in arrays]

    def input(self, shape, dtype=None, is_state=False):
        shapes = [[per_run(size)[run] for size in shape] for run in range(RUNS)]
        return self.feed(self._data(shapes, dtype or self.float_type), dtype or self.float_type, is_state)

    def tensor(self, shape, dtype=None, constant=0.3):
        """A value of this very shape."""
        shape, dtype = tuple(shape), dtype or self.float_type
        if is_fixed(*shape) and self.chance(constant):
            return self.constant(self._data([shape], dtype)[0], dtype)
        fitting = [x for x in self.pool if (x.shape, x.dtype) == (shape, dtype)]
        return self.choice(*fitting) if fitting and self.chance(0.4) else self.input(shape, dtype)

    def pick(self, kinds="f", ranks=(1, 2, 3, 4), fixed=()):
        """A value of one of these NumPy kinds and ranks, with fixed sizes on the axes `fixed`."""
        fitting = [
            x
            for x in self.pool
            if x.kind in kinds
            and x.dtype in (self.float_type, *_TYPES.values())
            and x.rank in ranks
            and is_fixed(*(x.shape[axis] for axis in fixed))
            and max(array.size for array in x.arrays) <= 2000
        ]
        if fitting and self.chance(0.92):
            return fitting[-1] if self.chance(0.65) else self.choice(*fitting)
        shape = [self.size() for _ in range(self.choice(*ranks))]
        for axis in fixed:
            shape[axis] = self.fixed_size()
        kind = "f" if "f" in kinds and self.chance(0.6) else self.choice(*kinds)
        return self.tensor(shape, _TYPES.get(kind), constant=0.08)

    def stretched(self, size):
        """A size that this one broadcasts to in the runs where it is 1."""
        sizes = per_run(size)
        other = sizes.max() if sizes.max() > 1 and self.chance(0.7) else per_run(self.size())
        return size_from(np.where(sizes == 1, other, sizes))

    def broadcastable(self, shape):
        """A shape that broadcasts with this one in every run, and may be larger where this one has a 1."""
        sizes = []
        for size in shape:
            larger = self.stretched(size)
            at_times_one = size_from(self.choice(each, 1) for each in per_run(size))
            sizes.append(self.choice(size, size, size, 1, 1, larger, at_times_one if self.is_flexible else 1))
        if self.chance(0.1) and len(sizes) < 4:
            return [self.choice(1, 2), *sizes]
        return sizes[self.choice(0, 0, self.integer(0, len(sizes))) :]

    def partner(self, x, dtype=None, constant=0.4):
        return self.tensor(self.broadcastable(x.shape), dtype or x.dtype, constant)

    def parameter(self, x, shape):
        """Usually a constant of this shape. A near miss only broadcasts with x, or comes at run time."""
        if self.chance(0.7):
            return self.tensor(shape, x.dtype, constant=0.9)
        return self.partner(x, constant=0.8)

    def weight(self, *shape):
        """A constant for a product over all but the first axis: dense, quantised, palettised or sparse."""
        scale, ones = 1 / math.sqrt(math.prod(shape[1:])), (1,) * (len(shape) - 2)
        form = self.choice("dense", "dense", "dense", "dense", "quantised", "palettised", "sparse")
        if form == "quantised":
            return self.quantised(shape, self.choice(DType.int8, DType.uint8, DType.int4, DType.uint4))
        if form == "palettised":
            dtype = self.choice(DType.uint1, DType.uint2, DType.uint3, DType.uint4, DType.uint6, DType.uint8)
            lut = self.normal(self.choice(1, shape[0]), 1, *ones, 2**dtype.bits, 1) * scale
            return self.constexpr_lut_to_dense(indices=self._stored_integers(shape, dtype), lut=lut)
        if form == "sparse" and (mask := self._stored_integers(shape, DType.uint1)).data.any():
            return self.constexpr_sparse_to_dense(
                nonzero_data=self.normal(mask.data.sum()) * scale, mask=mask
            )
        return self.constant(self.normal(*shape) * scale, self.float_type)

    def quantised(self, shape, dtype):
        blocks = self.choice(*(count for count in (1, 2, 4) if shape[1] % count == 0))
        groups = (self.usually(shape[0], 1), blocks, *[1] * (len(shape) - 2))
        scale = self.normal(*groups) / 2**dtype.bits / math.sqrt(math.prod(shape[1:]))
        offset = self.choice(None, self._stored_integers(groups, dtype), self.normal(*groups))
        data = self._stored_integers(shape, dtype)
        return self.constexpr_blockwise_shift_scale(data=data, scale=scale, offset=offset)

    def _stored_integers(self, shape, dtype):
        data = self.numbers.integers(*dtype.bounds(), shape, endpoint=True).astype(dtype.numpy)
        return Literal(TensorType(dtype, tuple(shape)), data)

    def positive(self, x):
        return self.abs(x) + (self.choice(0.25, 1.0) if x.kind == "f" else 1)

    def at_run_time(self, values):
        """An int32 scalar that has these values in the runs."""
        if self.chance():
            return self.feed(per_run(values), DType.int32)
        return self.squeeze(self.feed(per_run(values)[:, None], DType.int32), axes=[0])

    def between(self, low, high, run_time=0.35):
        """An integer, or a scalar that comes at run time. The bounds are included, and may differ by run."""
        if self.chance(run_time):
            return self.at_run_time([self.integer(*pair) for pair in zip(per_run(low), per_run(high))])
        return self.integer(per_run(low).max(), per_run(high).min())

    def size_of(self, x, axis):
        """An integer, or a scalar that the program reads from the shape of x."""
        if is_fixed(x.shape[axis]) and self.chance(0.85):
            return x.shape[axis]
        axis, shape = axis % x.rank, self.shape(x)
        if self.chance():
            return self.gather(shape, indices=axis, axis=0)
        return self.slice_by_index(shape, begin=[axis], end=[0], squeeze_mask=[True])

    def vector(self, items):
        """A shape or a list of bounds, from integers and scalars."""
        return self.concat(values=list(items), axis=0) if any(isinstance(x, Value) for x in items) else items

    def indices(self, shape, size):
        """Indices into an axis of this size, counted from either end."""
        signed = self.choice(0, 0, 1)
        if is_fixed(*shape) and self.chance(0.4):
            size = per_run(size).min()
            return self.constant(self.numbers.integers(-size * signed, size, shape), DType.int32)
        arrays = [
            self.numbers.integers(-count * signed, count, [per_run(each)[run] for each in shape])
            for run, count in enumerate(per_run(size))
        ]
        return self.feed(arrays, DType.int32)

    def region(self, rank, bounds):
        """The arguments of a slice that takes (begin, end) on some axes. None stands for an edge."""
        pairs = [bounds.get(axis, bounds.get(axis - rank, (None, None))) for axis in range(rank)]
        return {
            "begin": self.vector([0 if begin is None else begin for begin, _ in pairs]),
            "end": self.vector([0 if end is None else end for _, end in pairs]),
            "begin_mask": [begin is None for begin, _ in pairs],
            "end_mask": [end is None for _, end in pairs],
        }

    def slice(self, x, axis, begin, end, step=1):
        stride = [step if each == axis % x.rank else 1 for each in range(x.rank)]
        return self.slice_by_index(x, stride=stride, **self.region(x.rank, {axis: (begin, end)}))

    def permuted(self, x):
        return self.transpose(x, perm=self.shuffled(range(x.rank)))

    def swapped(self, x, first=-1, second=-2):
        perm = list(range(x.rank))
        perm[first], perm[second] = perm[second], perm[first]
        return self.transpose(x, perm=perm)
