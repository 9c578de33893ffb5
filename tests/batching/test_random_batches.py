from tests.batching.random_batches import BatchingWorker, random_batch_case
from tests.differential.checking import fault_of
from tests.differential.worker import Worker


def test_each_sample_of_a_random_program_gets_its_own_result():
    """To see one that fails, run `python -m tests.batching --count 1 --seed SEED`."""
    with Worker() as plain:
        worker = BatchingWorker(plain)
        faults = {seed: fault for seed in range(40) if (fault := fault_of(random_batch_case(seed), worker))}
    assert not faults
