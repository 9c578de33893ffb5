"""Turns the random programs of `tests.differential` into batches of samples that differ."""

import random
from collections import defaultdict
from dataclasses import replace

import numpy as np

from mil2onnx.mil.program import Literal, Operation, Variable
from mil2onnx.mil.types import DType, TensorType
from tests.differential.case import Feed
from tests.differential.families import FAMILIES
from tests.differential.generation import random_case
from tests.differential.reference import InvalidError
from tests.differential.worker import Fault

_FIRST_AXIS = Literal(TensorType(DType.int32, (1,)), np.zeros(1, np.int32))
_VARIED_RUNS = (0, 0, 1)  # Each gives one more sample of its shapes, so the batches are of 3, 2 and 1.


def random_batch_case(seed):
    """A stateless case. One input has a first size of 1, so no flexible size is taken for the batch."""
    chance = random.Random(seed)
    case = random_case(seed, FAMILIES["mixed"], "plain")
    while not case.feeds or any(feed.is_state for feed in case.feeds):
        case = random_case(chance.getrandbits(60), FAMILIES["mixed"], "plain")
    if not any(_starts_with_one(feed.arrays) for feed in case.feeds):
        case = _behind_new_axis(case, chance.choice(case.feeds))
    for run in _VARIED_RUNS:
        case = _with_sample_like(case, run, chance)
    return replace(case, options=case.options | {"batch": chance.choice(["any"] * 6 + [1, 2, 3, 3])})


def _starts_with_one(arrays):
    return all(array.shape[:1] == (1,) for array in arrays)


def _behind_new_axis(case, feed):
    outer = Variable(f"{feed.variable.name}_row", feed.variable.type)
    squeeze = Operation("squeeze", {"x": (outer.name,), "axes": (_FIRST_AXIS,)}, [feed.variable])
    feeds = [Feed(outer, [x[None] for x in feed.arrays]) if each is feed else each for each in case.feeds]
    return replace(case, feeds=feeds, body=replace(case.body, operations=[squeeze, *case.body.operations]))


def _with_sample_like(case, run, chance):
    """One more run, with other values in as many of the inputs as leave the program valid."""
    for share in (1, 0.7, 0.5, 0.3, 0):
        feeds = []
        for feed in case.feeds:
            changes = chance.random() < share
            array = _other_values(feed.arrays[run], chance) if changes else feed.arrays[run]
            feeds.append(replace(feed, arrays=[*feed.arrays, array]))
        longer = replace(case, feeds=feeds, runs=(*case.runs, len(case.runs)))
        try:
            if longer.exact:
                return longer
        except InvalidError:
            continue
    raise AssertionError("a copy of a valid run is valid")


def _other_values(array, chance):
    numbers = np.random.default_rng(chance.getrandbits(32))
    values = numbers.permutation(array.ravel())
    if array.dtype.kind == "f":
        values = values * chance.choice([0.5, 0.75, 1.5, -1])
    elif array.size == 1 or chance.random() < 0.3:
        values = ~values if array.dtype == bool else values + chance.choice([-1, 1])
    return values.astype(array.dtype).reshape(array.shape)


class BatchingWorker:
    """Looks like a `Worker` that runs each sample alone, but joins those that can share a call."""

    def __init__(self, worker):
        self._worker = worker

    def run(self, files, options, feeds, engine):
        size = options["batch"]
        alone = self._worker.run(files, options | {"batch": None}, feeds, engine)
        joins = {
            name: np.concatenate if _starts_with_one(each[name] for each in feeds) else np.stack
            for name in feeds[0]
        }
        if isinstance(alone, Fault) or np.concatenate not in joins.values():
            return Fault("fault without a batch", getattr(alone, "detail", "no input starts with 1"))
        calls = _calls(feeds, size)
        joined = [
            {name: join([feeds[i][name] for i in call]) for name, join in joins.items()} for call in calls
        ]
        batches = self._worker.run(files, options, joined, engine)
        if isinstance(batches, Fault):
            return batches
        results = {}
        for call, outputs in zip(calls, batches):
            if any(len(y) != len(call) for y in outputs):
                return Fault("wrong value", f"{len(call)} samples give {[y.shape for y in outputs]}")
            for row, index in enumerate(call):
                results[index] = [_sample(y, row, like) for y, like in zip(outputs, alone[index])]
        return [results[index] for index in range(len(feeds))]


def _calls(feeds, size):
    """Lists of indices. Samples share a call if they agree in their shapes."""
    groups = defaultdict(list)
    for index, each in enumerate(feeds):
        groups[tuple(x.shape for x in each.values())].append(index)
    if size == "any":
        return list(groups.values())
    return [
        [group[(start + row) % len(group)] for row in range(size)]
        for group in groups.values()
        for start in range(0, len(group), size)
    ]


def _sample(batch, row, like):
    """One row, less any zeros that pad it beyond the shape of `like`."""
    result = batch[row : row + 1] if batch.ndim == like.ndim else batch[row, ...]
    if result.ndim != like.ndim or result.shape == like.shape:
        return result
    cropped = result[tuple(map(slice, like.shape))]
    return cropped if np.count_nonzero(cropped) == np.count_nonzero(result) else result
