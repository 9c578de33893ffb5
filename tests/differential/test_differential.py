import sys
from dataclasses import replace

import numpy as np
import pytest

from mil2onnx.mil.program import Block
from mil2onnx.mil.types import DType
from tests.differential.case import Case
from tests.differential.checking import fault_of
from tests.differential.comparison import wrong_value
from tests.differential.generation import MOVES, random_case
from tests.differential.operands import Generator
from tests.differential.shrinking import shrink
from tests.differential.worker import Fault, Worker

OPTIONS = {"target": "portable", "precision": "source", "expand_weights": False, "arch": "arm"}


@pytest.fixture(scope="module")
def worker():
    with Worker() as started:
        yield started


def test_random_programs(worker):
    """To see one that fails, run `python -m tests.differential --count 1 --seed SEED`."""
    faults = {seed: fault for seed in range(300) if (fault := fault_of(random_case(seed), worker))}
    assert not faults


def test_a_seed_gives_one_program():
    assert random_case(7).files() == random_case(7).files() != random_case(8).files()


@pytest.mark.parametrize("move", dict.fromkeys(MOVES), ids=lambda move: move.__name__)
def test_each_move_can_make_a_program(move):
    assert random_case(0, [move]).body.operations


def case_of(function, values, dtype):
    g = Generator(0)
    result = function(g, g.feed([values] * 3, dtype))
    return Case(g.feeds, Block([], g.operations, [result.name]), (0,), OPTIONS)


@pytest.mark.parametrize(("dtype", "error"), [(DType.fp32, 1e-4), (DType.fp16, 2e-2)])
def test_a_small_error_in_a_small_element_is_wrong(dtype, error):
    values = np.array([-5, 0, 5], dtype.numpy)
    case = case_of(lambda g, x: g.exp(x), values, dtype)
    assert wrong_value(case, 0, [np.exp(values)]) is None
    assert wrong_value(case, 0, [np.exp(values) * np.array([1 + error, 1, 1], dtype.numpy)])
    assert wrong_value(case, 0, [np.exp(values) * np.array([np.nan, 1, 1], dtype.numpy)])


@pytest.mark.parametrize(
    ("result", "is_right"),
    [([2, 3, 3], True), ([3, 3, 3], True), ([3, 2, 3], False), ([3, 3, 4], False), ([3, 3], False)],
)
def test_only_an_inexact_tie_may_fall_either_way(result, is_right):
    """The products are just over 3, exactly 3, and about 3.3."""
    factors = np.array([0.1, 0.5, 0.1])
    case = case_of(lambda g, x: g.floor(g.mul(x, y=factors)), [30, 6, 33], DType.fp32)
    assert (wrong_value(case, 0, [np.array(result, np.float32)]) is None) == is_right


class EndsItsProcess:
    def __reduce__(self):
        return sys.exit, (3,)


def test_a_crash_is_a_fault_and_the_next_program_runs(worker):
    assert worker.run(EndsItsProcess(), OPTIONS, []) == Fault("crash", "exit code 3")
    assert fault_of(random_case(0), worker) is None


def test_shrinking_keeps_only_the_op_at_fault(worker):
    class RefusesTanh:
        def run(self, files, *job):
            return Fault("refusal", "") if "tanh(" in files[0] else worker.run(files, *job)

    case = case_of(lambda g, x: g.exp(g.tanh(g.abs(x) + x)), [1, 2], DType.fp32)
    case = replace(case, options=OPTIONS | {"target": "cuda"})
    shrunk, _ = shrink(case, Fault("refusal", ""), RefusesTanh())
    assert [operation.kind for operation in shrunk.body.operations] == ["tanh"]
    assert shrunk.options["target"] == "portable"
