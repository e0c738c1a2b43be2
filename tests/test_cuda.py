"""The tests that need real GPUs, and skip themselves without.

``make gpu`` runs them with no conftest.py, so they need no fixture of ours and no plugin.
"""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist

from hsgd import DivergenceTracker, Level
from hsgd.cli import devices
from hsgd.comm.collectives import Collectives
from hsgd.data.feeding import prefetched
from hsgd.launch import LocalWorkers
from tests.accelerator import cases
from tests.commands import HSGD, output_of
from tests.helpers import push, wrap

# Unlike is_available(), this leaves CUDA usable in the processes that are forked from this one.
GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def take_a_gpu(rank):
    devices.take("cuda")


@pytest.fixture(scope="module")
def on_gpus():
    """Runs a function on four ranks. With fewer GPUs they share, and collectives go over gloo."""
    pools, backend = [], devices.backend_for("cuda", cases.WORKERS)

    def run(function, *args):
        if not pools or pools[-1].closed:
            pools.append(LocalWorkers(cases.WORKERS, backend=backend, prepare=take_a_gpu))
        return pools[-1].run(function, *args, timeout=120)

    yield run
    for pool in pools:
        pool.close()


@pytest.mark.parametrize("name", cases.ONE_JOB)
def test_rounds_options_and_checkpoints_give_the_cpus_results(on_gpus, name, tmp_path):
    cases.assert_follows_the_cpu(on_gpus, cases.ONE_JOB[name], "cuda", tmp_path)


@pytest.mark.parametrize("name", cases.ACROSS_SITES)
def test_sites_give_the_cpus_results(on_gpus, name, tmp_path):
    for module in ("obstore", "msgspec"):
        pytest.importorskip(module)
    cases.assert_follows_the_cpu(on_gpus, cases.ACROSS_SITES[name], "cuda", tmp_path)


def test_the_monitor_and_the_tracker_give_the_cpus_results(on_gpus, tmp_path):
    cases.assert_is_monitored_as_the_cpu(on_gpus, "cuda", tmp_path)


def test_the_simulator_gives_the_cpus_results(on_gpus):
    got, expected = (on_gpus(cases.simulated, each)[0] for each in ("cuda", "cpu"))
    torch.testing.assert_close(got, expected)


def test_the_flat_step_keeps_its_precision_under_tf32(on_gpus):
    error, still_tf32 = on_gpus(cases.flat_step_under_tf32, "cuda")[0]
    assert error < 1e-4 and still_tf32


def prefetched_sums():
    batches = [(torch.full((2**20,), float(value)),) for value in range(8)]
    return [each.sum().item() for (each,) in prefetched(batches, devices.take("cuda"))]


def test_prefetched_batches_arrive_whole(on_gpus):
    assert on_gpus(prefetched_sums)[0] == [value * 2**20 for value in range(8)]


def through_nccl_alone():
    device = devices.take("cuda")
    collectives = Collectives("nccl", dist.HashStore(), 0, device, 60.0, Counter())
    values = torch.arange(4.0, device=device)
    for root in (None, 0):
        collectives.wait(collectives.post((0,), values, root))
    collectives.close()
    return values.tolist()


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs NCCL")
def test_our_own_nccl_communicator_can_be_built_used_and_aborted(on_gpus):
    """It has one member, which is all of NCCL that one GPU can show."""
    assert on_gpus(through_nccl_alone)[0] == [0, 1, 2, 3]


def average_on_gpu():
    rank = dist.get_rank()
    x = torch.nn.Parameter(torch.zeros(10**6, device="cuda"))
    optimizer = wrap(None, [x], [Level(1)], weight=1 + 2 * rank)
    push(optimizer, x, 4.0 * rank)
    return *x.unique().tolist(), DivergenceTracker(optimizer).measure().total / len(x)


@pytest.mark.parametrize(("backend", "gpus"), [("gloo", 1), ("nccl", 2)])
def test_cuda_tensors_are_averaged(backend, gpus):
    if gpus > GPUS:
        pytest.skip(f"needs {gpus} GPUs")
    with LocalWorkers(2, backend=backend, prepare=take_a_gpu) as pool:
        np.testing.assert_allclose(pool.run(average_on_gpu, timeout=120), [(3, 3)] * 2, rtol=1e-4)


@pytest.mark.skipif(GPUS < 2, reason="needs 2 GPUs")
def test_check_passes_over_nccl():
    assert "nccl collectives" in output_of(*HSGD, "check", "--device=cuda")
