"""Short runs of one job and of sites, through the public interface alone."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn, optim

import hsgd
from hsgd import FlatSpectrum, Level, TopK
from tests.helpers import TIMEOUT, subgroup

FOLDER = Path(__file__).parent / "f4563e5"
#: When the runs are saved, they are in mid-period, and overlapping levels have rounds in flight.
SAVED_AT, LAST, RECORDED = 25, 34, (25, 28, 34)
#: The entries of a history that come after the save.
LATER = slice(RECORDED.index(SAVED_AT) + 1, None)
#: A run that has finished trains on until this step.
PROLONGED = 40
_MOMENTUM = functools.partial(optim.SGD, lr=0.05, momentum=0.5)
_NESTEROV = functools.partial(optim.SGD, lr=0.7, momentum=0.5, nesterov=True)
#: As "auto" chooses for a slow link and a model with BatchNorm.
_ONE_BIT = Level(
    6,
    compress="sign",
    outer_optimizer=FlatSpectrum(lr=0.5),
    fragments=2,
    overlap_steps=2,
    eager=True,
    residual_in_model=True,
)
_NETWORK = hsgd.Network.regular([2, 2], [1e9, 1e3])
_TRANSPORT = hsgd.TransportOptions(host="a-host")


class Job(NamedTuple):
    workers: int
    levels: list | hsgd.Auto
    frozen: bool = False
    #: What ``set_levels`` is given after the sixth step.
    then: list | None = None
    inner: Callable = _MOMENTUM


class Across(NamedTuple):
    #: Each site's workers. Sites of one worker are threads, with no process group.
    sizes: tuple
    levels: list
    #: Chosen so that the save comes a few rounds after a snapshot.
    snapshot_after: float
    frozen: bool = False


_DRIFT = {"correct_drift": True, "overlap_steps": 2}
JOBS = {
    "in_flight": Job(
        4,
        [
            Level(4, group_size=2, compress="int8", outer_optimizer=_NESTEROV, **_DRIFT),
            Level(8, compress="int4", outer_optimizer="flat", fragments=2, **_DRIFT),
        ],
        frozen=True,
    ),
    "one_bit": Job(3, [_ONE_BIT]),
    "set_levels": Job(
        2, [Level(2)], then=[Level(3, compress=TopK(0.3), overlap_steps=2, adaptive_rate=True)]
    ),
    "auto": Job(
        4,
        hsgd.Auto(longest=24, network=_NETWORK, step_seconds=0.01),
        inner=functools.partial(optim.AdamW, lr=0.01),
    ),
}
SITES = {
    "plain": Across((1, 1), [Level(3)], 11),
    "one_bit": Across((1, 1), [_ONE_BIT], 3.8),
    "three": Across(
        (1, 1, 1), [Level(3, compress="int4", outer_optimizer=_NESTEROV)], 2.8, frozen=True
    ),
    "ranks": Across(
        (2, 1), [Level(1), Level(3, compress="int8", outer_optimizer="flat", overlap_steps=2)], 5.9
    ),
}


def new_model(frozen=False, seed=0):
    # A bias before BatchNorm would get only rounding errors, whose signs no machine repeats.
    first = nn.Linear(6, 12, bias=False), nn.BatchNorm1d(12), nn.Tanh()
    hidden = nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 5), nn.Tanh()
    model, random = nn.Sequential(*first, *hidden, nn.Linear(5, 3)), np.random.default_rng(seed)
    for each in model.double().parameters():
        each.data.copy_(torch.from_numpy(random.normal(size=each.shape) / 3))
    model[0].requires_grad_(not frozen)
    return model


def batch(worker, step):
    values = np.random.default_rng([worker, step]).normal(worker / 4, size=(16, 9))
    return torch.from_numpy(values).split([6, 3], dim=1)


def values_of(state):
    """By name, since a store gives its tensors in an order of its own."""
    return torch.cat([state[name].flatten().double() for name in sorted(state)]).numpy()


def wrapped(model, levels, worker, inner=_MOMENTUM, **options):
    options |= {"model": model, "weight": 1 + worker, "timeout": TIMEOUT, "transport": _TRANSPORT}
    return hsgd.HSGD(inner(model.parameters()), levels, **options)


def train(model, optimizer, worker, until, then=None):
    """The model at each recorded step on the way."""
    history = []
    while optimizer.steps < until:
        inputs, targets = batch(worker, optimizer.steps)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        if then and optimizer.steps == 6:
            optimizer.set_levels(then)
        history += [values_of(model.state_dict())] * (optimizer.steps in RECORDED)
    return history


def finish(model, optimizer, worker, until=LAST, then=None):
    """The recorded models, and then the one that all end with."""
    history = train(model, optimizer, worker, until, then)
    optimizer.finish()
    assert optimizer.steps == until
    return [*history, values_of(model.state_dict())]


@contextlib.contextmanager
def job(group, name, seed=0):
    case = JOBS[name]
    model = new_model(case.frozen, seed)
    optimizer = wrapped(model, case.levels, group.rank(), case.inner, process_group=group)
    with contextlib.closing(optimizer):
        yield model, optimizer, group.rank()


def job_from_the_start(group, name):
    with job(group, name) as running:
        return finish(*running, then=JOBS[name].then)


def new_simulator(name, seed=0):
    case = JOBS[name]
    weights = [1 + worker for worker in range(case.workers)]
    setting = nn.MSELoss(), case.inner, case.levels, case.workers, weights
    return hsgd.Simulator(new_model(case.frozen, seed), *setting)


def simulate(sim, name, until):
    """By worker, the model at each recorded step on the way."""
    history, workers = [], range(JOBS[name].workers)
    while sim.steps < until:
        batches = zip(*(batch(worker, sim.steps) for worker in workers), strict=True)
        sim.step(*map(torch.stack, batches))
        if sim.steps in RECORDED:
            history.append([values_of(sim.worker_model(each).state_dict()) for each in workers])
    return np.swapaxes(history, 0, 1)


class Seat(NamedTuple):
    """One worker of a run across sites."""

    case: Across
    site: str
    #: Counted over all sites.
    worker: int
    group: object = None

    @contextlib.contextmanager
    def joined(self, store, seed):
        """A seed other than the founder's shows that the weights come from the store."""
        model, case = new_model(self.case.frozen, seed), self.case
        terms = {"quorum": len(case.sizes), "grace": TIMEOUT, "snapshot_after": case.snapshot_after}
        # The store then keeps few rounds, so that even these short runs have had some removed.
        sites = hsgd.Sites(store, self.site, stale_after=0, **terms)
        optimizer = wrapped(model, case.levels, self.worker, process_group=self.group, sites=sites)
        with contextlib.closing(optimizer):
            yield model, optimizer, self.worker


def on_sites(ranks, name, function, *args):
    """By worker, what ``function(seat, *args)`` returns."""
    case = SITES[name]
    if max(case.sizes) > 1:
        # Every rank of the pool must take part in making the sites' groups.
        return ranks(ranks.size, _on_rank, name, function, args)[: sum(case.sizes)]
    seats = [Seat(case, "abc"[at], at) for at in range(len(case.sizes))]
    with ThreadPoolExecutor(len(seats)) as threads:
        return list(threads.map(lambda seat: function(seat, *args), seats))


def _on_rank(group, name, function, args):
    case, rank, seat = SITES[name], group.rank(), None
    for at, size in enumerate(case.sizes):
        members = range(sum(case.sizes[:at]), sum(case.sizes[:at]) + size)
        own = subgroup(*members)
        seat = Seat(case, "abc"[at], rank, own) if rank in members else seat
    return None if seat is None else function(seat, *args)


def sites_from_the_start(seat, store):
    with seat.joined(store, seed=0) as running:
        return finish(*running)


def sites_afresh(seat, store, until):
    """The history begins with the model that joining gives."""
    with seat.joined(store, seed=1 + seat.worker) as (model, optimizer, worker):
        return [values_of(model.state_dict()), *finish(model, optimizer, worker, until)]


def sites_resumed(seat, folder):
    with seat.joined(folder / "mid_run", seed=1 + seat.worker) as (model, optimizer, worker):
        assert hsgd.load(folder / f"checkpoint-{seat.site}", model, optimizer) == {"of": worker}
        assert optimizer.steps == SAVED_AT
        return finish(model, optimizer, worker)


def settings():
    """What a user's pickled configuration may hold."""
    return {
        "level": Level([2, 4], groups=[[0, 2], [1, 3]], compress=TopK(0.25), participation=0.5),
        "levels": JOBS["one_bit"].levels,
        "flat": FlatSpectrum(lr=0.6, momentum=0.4, matrices=["3.*"]),
        "top_k": TopK(0.1),
        "sites": hsgd.Sites("a-store", "oslo", quorum=2, grace=timedelta(seconds=7), stale_after=3),
        "auto": hsgd.Auto(options=["compress"], longest=64, network=_NETWORK),
        "transport": hsgd.TransportOptions(algorithm="tiered", bucket_bytes=600, host="a-host"),
        "timetable": timetable(),
    }


def hierarchy():
    return hsgd.Hierarchy([Level([2, 4], group_size=3), Level(8, compress="int4")], 5)


def timetable():
    def hour(at, east=0):
        return datetime(2030, 1, 1, at, tzinfo=timezone(timedelta(hours=east)))

    return hsgd.Timetable(
        {"a": [(hour(0), hour(2)), (hour(5), hour(6))], "b": [(hour(3, 2), hour(9, 2))]}
    )


def scene(task):
    """Random values for `hsgd train`'s models: (channels, frames, height, width) to forecast."""
    shape = (2, 40, 8, 8) if task == "forecast" else (3, 24, 24)
    return (280 + 5 * np.random.default_rng(0).normal(size=shape)).astype("f4")


def predictions(path, task):
    model, values = hsgd.load_model(path), scene(task)
    return (
        model.predict(values[:, -1], date="2003-04-01")
        if task == "forecast"
        else model.predict(values)
    )
