import contextlib
import sys
from dataclasses import replace

import numpy as np
import pytest

from mil2onnx.mil.program import Block
from mil2onnx.mil.types import DType
from tests.differential.case import Case
from tests.differential.checking import fault_of
from tests.differential.comparison import wrong_value
from tests.differential.draft import Draft
from tests.differential.engines import SkippedError
from tests.differential.families import FAMILIES, Family
from tests.differential.generation import family_of, random_case
from tests.differential.ranges import LONG, MILD
from tests.differential.shrinking import shrink
from tests.differential.worker import Fault, Worker
from tests.examples import working_provider

OPTIONS = {"target": "portable", "precision": "source", "expand_weights": False, "arch": "arm"}
COUNTS = {
    "mixed": 220,
    "encoder": 30,
    "speech": 25,
    "extreme": 80,
    "long": 12,
    "network": 40,
    "image-network": 15,
    "decoder": 15,
    "genai": 5,
}
RANGES = {move: family.ranges for family in FAMILIES.values() for move in family.moves}


@pytest.fixture(scope="module")
def worker():
    with Worker() as started:
        yield started


def faults_in(name, count, worker, engine=None):
    """By seed, with None for a model that is right. One that is skipped is left out."""
    faults = {}
    for seed in range(count):
        case = random_case(seed, FAMILIES[name], engine)
        if engine or case.engine != "webgpu":
            with contextlib.suppress(SkippedError):
                faults[seed] = fault_of(case, worker)
    assert len(faults) > count / 2
    return {seed: fault for seed, fault in faults.items() if fault}


@pytest.mark.parametrize("name", COUNTS)
def test_random_models(name, worker):
    """To see one that fails, run `python -m tests.differential --family NAME --count 1 --seed SEED`."""
    if name == "genai":
        pytest.importorskip("onnxruntime_genai")
    assert not faults_in(name, COUNTS[name], worker)


@pytest.mark.webgpu
@pytest.mark.parametrize("name", ["mixed", "extreme", "image-network"])
def test_random_models_on_webgpu(name, worker):
    assert not faults_in(name, 12, worker, working_provider("webgpu"))


def test_a_seed_gives_one_model():
    first, again, other = (random_case(seed, FAMILIES[family_of(seed)]).files() for seed in (7, 7, 8))
    assert first == again != other


@pytest.mark.parametrize("move", RANGES, ids=lambda move: move.__name__)
def test_each_move_can_make_a_program(move):
    assert random_case(0, Family(share=1, moves=[move], most_moves=1, ranges=RANGES[move])).body.operations


def case_of(function, values, dtype, ranges=MILD):
    g = Draft(0, ranges)
    result = function(g, g.feed([values] * 3, dtype))
    return Case(g.feeds, Block([], g.operations, [result.name]), (0,), OPTIONS, ranges=ranges)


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


@pytest.mark.parametrize(
    ("function", "is_right"),
    [
        (lambda g, x: g.sigmoid(x), False),
        (lambda g, x: g.sigmoid(x) * 2.0, False),
        (lambda g, x: g.sin(g.sigmoid(x)), True),
    ],
    ids=["an output", "a scaled output", "an operand"],
)
def test_a_tail_may_be_0_only_where_that_is_harmless(function, is_right):
    case = case_of(function, [-20], DType.fp32)
    assert (wrong_value(case, 0, [np.zeros(1, np.float32)]) is None) == is_right


def test_a_long_sum_may_not_drift():
    terms = np.full(200_000, 0.1, np.float32)
    case = case_of(lambda g, x: g.reduce_sum(x, axes=[0], keep_dims=True), terms, DType.fp32, LONG)
    assert wrong_value(case, 0, [terms.sum(keepdims=True)]) is None
    assert wrong_value(case, 0, [terms.cumsum()[-1:]])


def test_a_call_goes_on_from_the_state_that_the_last_one_left():
    g = Draft(0)
    state = g.feed([[1]] * 3, DType.fp32, is_state=True)
    doubled = g.apply("read_state", input=state) * 2.0
    g.apply("write_state", input=state, data=doubled)
    case = Case(g.feeds, Block([], g.operations, [doubled.name]), (0, 1, 2), OPTIONS, keeps_state=True)
    assert [case.exact[run].values[state.name].item() for run in case.runs] == [2, 4, 8]
    assert [len(case.onnx_feeds(run)) for run in case.runs] == [1, 0, 0]


class EndsItsProcess:
    def __reduce__(self):
        return sys.exit, (3,)


def test_a_crash_is_a_fault_and_the_next_program_runs(worker):
    assert worker.run(EndsItsProcess(), OPTIONS, [], "plain") == Fault("crash", "exit code 3")
    assert fault_of(random_case(0, FAMILIES["mixed"], "plain"), worker) is None


def test_shrinking_keeps_only_the_op_at_fault(worker):
    class RefusesTanh:
        def run(self, files, *job):
            has_tanh = b"tanh(" in files["random.mlmodelc/model.mil"]
            return Fault("refusal", "") if has_tanh else worker.run(files, *job)

    case = case_of(lambda g, x: g.exp(g.tanh(g.abs(x) + x)), [1, 2], DType.fp32)
    case = replace(case, options=OPTIONS | {"target": "cuda"})
    shrunk, _ = shrink(case, Fault("refusal", ""), RefusesTanh())
    assert [operation.kind for operation in shrunk.body.operations] == ["tanh"]
    assert shrunk.options["target"] == "portable"
