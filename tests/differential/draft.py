"""A program under construction. Each op is computed as it is added, so later ones can be made to fit."""

import random
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from mil2onnx.mil.program import Block, Literal, Operation, Variable
from mil2onnx.mil.types import DType, TensorType
from tests.differential.case import Case, Feed
from tests.differential.interpreter import Interpreter, widened
from tests.differential.ranges import MILD
from tests.differential.reference import OPS, require
from tests.programs import type_of

RUNS = 3
_GIVE_INDICES = ("argsort", "non_zero", "reduce_argmax", "reduce_argmin", "shape")


def size_from(sizes):
    """A size is an integer, or a tuple with one for each run if they differ."""
    sizes = tuple(map(int, sizes))
    return sizes[0] if len(set(sizes)) == 1 else sizes


def per_run(size):
    return np.broadcast_to(size, RUNS)


def is_fixed(*sizes):
    return not any(isinstance(size, tuple) for size in sizes)


@dataclass(eq=False)
class Value:
    """A variable of the program. Arithmetic on it adds ops."""

    draft: "Draft"
    name: str
    dtype: DType
    arrays: list

    __array_ufunc__ = None  # Makes `array * value` call `__rmul__`.

    def __post_init__(self):
        self.shape = tuple(map(size_from, zip(*(array.shape for array in self.arrays))))
        self.rank, self.kind = len(self.shape), self.arrays[0].dtype.kind

    def __add__(self, other):
        return self.draft.binary("add", *self.draft.shuffled([self, other]))

    def __mul__(self, other):
        return self.draft.binary("mul", *self.draft.shuffled([self, other]))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other):
        return self.draft.binary("sub", self, other)

    def __rsub__(self, other):
        return self.draft.binary("sub", other, self)

    def __truediv__(self, other):
        return self.draft.binary("real_div", self, other)

    def __rtruediv__(self, other):
        return self.draft.binary("real_div", other, self)

    def __floordiv__(self, other):
        return self.draft.binary("floor_div", self, other)

    def __mod__(self, other):
        return self.draft.binary("mod", self, other)

    def __pow__(self, other):
        return self.draft.binary("pow", self, other)


class Chance:
    """Seeded random choices."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        # A pattern with one thing wrong tests more than one with many.
        self._near_miss_rate = self.choice(0.03, 0.08, 0.08, 0.2)

    def chance(self, probability=0.5):
        return self._random.random() < probability

    def choice(self, *options):
        return self._random.choice(options)

    def usually(self, usual, *near_misses):
        return self.choice(*near_misses) if self.chance(self._near_miss_rate) else usual

    def keep_to_patterns(self):
        self._near_miss_rate = 0

    def maybe(self, value):
        return value if self.chance() else None

    def integer(self, low, high):
        """Both bounds are included."""
        require(low <= high)
        return self._random.randint(int(low), int(high))

    def integers(self, low, high, count):
        return [self.integer(low, high) for _ in range(count)]

    def shuffled(self, items):
        return self._random.sample(list(items), len(items))


class Draft(Chance):
    """`draft.relu(x=x)` adds an op and returns its result, or raises `InvalidError`.

    An argument is a `Value`, a list of them, or a constant. Float constants take the op's float type.
    `form` is the class of the case that it is for, which may be unable to hold some ops.
    """

    def __init__(self, seed, ranges=MILD, form=Case):
        super().__init__(seed)
        self._ranges, self._form = ranges, form
        self.float_type = self.choice(*form.FLOAT_TYPES)
        self.feeds, self.operations = [], []
        self.pool = []  # The values that any op may take, oldest first.
        self._interpreters = [Interpreter(ranges) for _ in range(RUNS)]
        self._count = 0

    def __getattr__(self, kind):
        if kind not in OPS:
            raise AttributeError(kind)
        return lambda x=None, **arguments: self.apply(kind, x=x, **arguments)

    def apply(self, kind, blocks=(), dtypes=None, **arguments):
        """Returns a list if there are several results. `dtypes` are theirs, if the operands do not say."""
        given = {name: self._as_list(value) for name, value in arguments.items() if value is not None}
        types = [x.dtype for operands in given.values() for x in operands if isinstance(x, Value)]
        floats = [dtype for dtype in types if dtype.numpy.kind == "f"]
        require(len(set(floats)) < 2 or kind == "while_loop")
        float_type = floats[0] if floats else self.float_type
        operands = {name: tuple(self._operand(x, float_type) for x in xs) for name, xs in given.items()}
        operation = Operation(kind, operands, [], list(blocks))
        results = [interpreter.compute(operation) for interpreter in self._interpreters]
        dtypes = dtypes or [self._result_type(kind, arguments, x, float_type) for x in results[0]]
        operation.outputs = [self._variable(dtype) for dtype in dtypes]
        for interpreter, arrays in zip(self._interpreters, results):
            interpreter.record(operation, arrays)
        for interpreter in self._interpreters:
            self._form.require_holds(operation, interpreter)
        self.operations.append(operation)
        values = [self._value(variable, arrays) for variable, *arrays in zip(operation.outputs, *results)]
        return values[0] if len(values) == 1 else values

    def binary(self, kind, x, y):
        """A Python number takes the type of the other operand, and now and then some axes of size 1."""
        like = x if isinstance(x, Value) else y

        def operand(value):
            if not isinstance(value, int | float):
                return value
            rank = self.usually(0, 1, like.rank, like.rank, like.rank + 1) if like.rank else 0
            return np.full((1,) * rank, value, float if like.kind == "f" else like.dtype.numpy)

        return self.apply(kind, x=operand(x), y=operand(y))

    def feed(self, arrays, dtype, is_state=False):
        """A new input, with these values in the runs."""
        variable, arrays = self._variable(dtype), [np.asarray(array, dtype.numpy) for array in arrays]
        self.feeds.append(Feed(variable, arrays, is_state))
        for interpreter, array in zip(self._interpreters, arrays, strict=True):
            (interpreter.define_state if is_state else interpreter.define)(variable, widened(array))
        return self._value(variable, list(map(widened, arrays)), is_pooled=not is_state)

    def constant(self, array, dtype):
        literal = Literal(TensorType(dtype, np.shape(array)), np.asarray(array, dtype.numpy))
        return self.apply("const", dtypes=[dtype], val=literal)

    @contextmanager
    def block(self, like=()):
        """Yields a block that collects the ops added inside, and its inputs, which start out as `like`."""
        outer = self.operations, list(self.pool)
        block = Block([self._variable(x.dtype) for x in like], [], [])
        self.operations = block.operations
        try:
            for variable, x in zip(block.inputs, like):
                for interpreter, array in zip(self._interpreters, x.arrays):
                    interpreter.define(variable, array)
            yield block, [self._value(variable, x.arrays) for variable, x in zip(block.inputs, like)]
        finally:
            self.operations, self.pool = outer

    @contextmanager
    def undone_on_error(self):
        counts = len(self.feeds), len(self.operations), len(self.pool)
        try:
            yield
        except Exception:
            del self.feeds[counts[0] :], self.operations[counts[1] :], self.pool[counts[2] :]
            raise

    def _variable(self, dtype):
        self._count += 1
        return Variable(f"v{self._count}", TensorType(dtype))

    def _value(self, variable, arrays, is_pooled=True):
        value = Value(self, variable.name, variable.type.dtype, arrays)
        # Masks and empty slices are only for the move that made them.
        if is_pooled and all(array.size and not self._ranges.is_mask(array, value.dtype) for array in arrays):
            self.pool.append(value)
        return value

    @staticmethod
    def _as_list(argument):
        is_list = isinstance(argument, list) and any(isinstance(x, Value | np.ndarray) for x in argument)
        return argument if is_list else [argument]

    @staticmethod
    def _operand(argument, float_type):
        if isinstance(argument, Value | Literal):
            return argument.name if isinstance(argument, Value) else argument
        array = np.asarray(argument)
        narrow = {"float64": float_type.numpy, "int64": np.int32}.get(array.dtype.name, array.dtype)
        with np.errstate(over="ignore"):
            array = array.astype(object if array.dtype.kind == "U" else narrow)
        return Literal(type_of(array), array)

    @staticmethod
    def _result_type(kind, arguments, result, float_type):
        if name := arguments.get("dtype") or arguments.get("output_dtype"):
            return DType[name]
        if result.dtype.kind != "i":
            return DType.bool if result.dtype == bool else float_type
        data = arguments.get("x")
        keeps_type = isinstance(data, Value) and data.kind == "i" and kind not in _GIVE_INDICES
        return data.dtype if keeps_type else DType.int32
