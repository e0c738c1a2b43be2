import contextlib
import functools
import os
import warnings
from datetime import timedelta
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from hsgd import HSGD, Level
from hsgd._torch import current_dispatch_mode
from hsgd.comm.shared_memory import SharedMemory

TIMEOUT = timedelta(seconds=60)
PAIRS = [Level(2, group_size=2), Level(4)]


@functools.cache
def subgroup(*members):
    """Every rank of the pool must ask for the same groups in the same order."""
    return dist.new_group(list(members), timeout=TIMEOUT)


def run_in_group(workers, function, args):
    group = subgroup(*range(workers))
    if dist.get_rank() >= workers:
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=FutureWarning)
        warnings.filterwarnings("error", category=DeprecationWarning, module="hsgd")
        result = function(group, *args)
    require_no_dispatch_mode()
    return result


def require_no_dispatch_mode():
    """Processes are reused, so a mode that stays would trouble some later test instead."""
    assert current_dispatch_mode() is None, "close a monitor that has taken under three steps"


def wrap(group, parameters, levels=PAIRS, lr=1.0, **options):
    inner = parameters
    if not isinstance(inner[0] if isinstance(inner, list) else inner, torch.optim.Optimizer):
        inner = torch.optim.SGD(parameters, lr=lr)
    return HSGD(inner, levels, process_group=group, **{"timeout": TIMEOUT} | options)


def parameter(*values, dtype=torch.float64):
    return torch.nn.Parameter(torch.tensor(values, dtype=dtype))


def push(optimizer, tensor, amount):
    """One step of SGD at lr 1 that adds ``amount``."""
    tensor.grad = torch.full_like(tensor, -amount)
    optimizer.step()


def flat(tensors):
    """All values as one vector, with sharded tensors gathered."""
    whole = (t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors)
    return torch.cat([tensor.detach().flatten() for tensor in whole])


def showing_neighbours():
    """Let torch's profiler see this thread's messages to neighbours, which bypass gloo."""
    send = SharedMemory.send_short

    def shown(*arguments):
        with torch.profiler.record_function("neighbour"):
            send(*arguments)

    return mock.patch.object(SharedMemory, "send_short", shown)


def communication(action):
    """The names of the gloo calls that ``action`` makes, and of its messages to neighbours."""
    with showing_neighbours(), torch.autograd.profiler.profile() as profile:
        action()
    names = (event.name for event in profile.function_events)
    return [name for name in names if name.startswith(("gloo:", "neighbour"))]


def outcome(action):
    """The exception that ``action`` raises, or None."""
    try:
        action()
    except Exception as error:
        return error
    return None


def nesterov(lr=0.7, momentum=0.9):
    return functools.partial(torch.optim.SGD, lr=lr, momentum=momentum, nesterov=True)


def clipped(changes, shares):
    """An aggregate whose result depends on the weights, and on where changes are measured from."""
    lengths = changes.norm(dim=1, keepdim=True)
    return shares @ (changes * (2 / lengths).clamp(max=1))


def every_option(compress="int4"):
    """Two levels for four workers. Rounds of both are in flight at times."""
    shared = {"compress": compress, "correct_drift": True, "outer_optimizer": nesterov(0.7, 0.5)}
    inner = {"overlap_steps": 1, "participation": 0.5}
    outer = {"overlap_steps": 3, "average_state_every": 1, "fragments": 2}
    return [Level(2, group_size=2, **shared, **inner), Level(8, **shared | outer)]


def moves(worker, step, size=200):
    scales = torch.logspace(-3, 0, size, dtype=torch.float64)
    return scales * torch.from_numpy(np.random.default_rng([worker, step]).normal(size=size))


def alone(inner, **options):
    return HSGD(inner([parameter(0.0)]), [Level(2, **options)])


def rows_of(report):
    """The cells of a benchmark's tables, by each row's first."""
    rows = (line.strip("| ").split(" | ") for line in report.splitlines() if line.startswith("|"))
    return {first: rest for first, *rest in rows}


@contextlib.contextmanager
def warnings_said():
    """Afterwards, the list holds the texts of the warnings."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # The ranks are shared, so these may come from what an earlier test has dropped.
        warnings.simplefilter("ignore", ResourceWarning)
        yield texts
    texts += [str(each.message) for each in caught]


def as_under_torchrun(function, *args):
    """For the trainers, in a pool whose ranks have joined already."""
    from accelerate.state import AcceleratorState, GradientState

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, GROUP_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", TORCHELASTIC_RUN_ID="test")
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(None):
        return function(*args)
