"""Small jobs that are sites, and the one job in the simulator that they should equal."""

import contextlib
import functools
import threading
from concurrent.futures import wait
from datetime import timedelta

import torch
from torch import nn
from torch.testing import assert_close

import hsgd
from hsgd.comm.background import started
from tests.helpers import flat

_seeding = threading.Lock()


def network(seed=0, width=12):
    with _seeding:
        torch.manual_seed(seed)
        layers = nn.Linear(6, width), nn.BatchNorm1d(width), nn.Linear(width, 10), nn.Tanh()
        return nn.Sequential(*layers, nn.Linear(10, 9), nn.Tanh(), nn.Linear(9, 2)).double()


def batch(worker, step):
    generator = torch.Generator().manual_seed(1000 * worker + step)
    inputs = torch.randn(8, 6, generator=generator, dtype=torch.float64)
    return inputs, inputs[:, :2] * (1 + worker / 4)


def inner(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.5)


def join(store, name, levels, model, quorum=2, grace=30, timeout=40, sites=None, **options):
    sites = hsgd.Sites(store, name, quorum=quorum, grace=timedelta(seconds=grace), **sites or {})
    given = {"model": model, "sites": sites, "timeout": timedelta(seconds=timeout)}
    return hsgd.HSGD(inner(model.parameters()), levels, **given | options)


def train(model, optimizer, worker, steps):
    for _ in range(steps):
        inputs, targets = batch(worker, optimizer.steps)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()


def values(model):
    return flat(each.double() for each in model.state_dict().values())


def close(ours, theirs):
    assert_close(ours, theirs, rtol=0, atol=1e-9)


def at_once(*jobs):
    """Each in a thread, as sites with no process group."""
    futures = [started(job, "site", daemon=True)[1] for job in jobs]
    wait(futures, timeout=200)
    return [each.result(timeout=0) for each in futures]


class Job:
    def __init__(self, store, name, levels, worker=0, seed=0, **options):
        self.model, self.worker = network(seed), worker
        self.optimizer = join(store, name, levels, self.model, **options)

    def train(self, steps):
        train(self.model, self.optimizer, self.worker, steps)
        return values(self.model)

    def finish(self, steps=0):
        self.train(steps)
        self.optimizer.finish()
        return values(self.model)


@contextlib.contextmanager
def jobs(store, count, levels, **options):
    running = []
    try:
        for at in range(count):
            own = {"weight": 1 + at, "seed": at, "quorum": count} | options
            running.append(Job(store, "abcdefgh"[at], levels, at, **own))
        yield running
    finally:
        for each in running:
            each.optimizer.close()


def all_train(running, steps):
    return at_once(*(functools.partial(each.train, steps) for each in running))


def all_finish(running, steps=0):
    return at_once(*(functools.partial(each.finish, steps) for each in running))


def one_job(levels, weights, steps, make=network):
    sim = hsgd.Simulator(make(), nn.functional.mse_loss, inner, levels, len(weights), weights)
    for step in range(steps):
        batches = (batch(worker, step) for worker in range(len(weights)))
        sim.step(*map(torch.stack, zip(*batches, strict=True)))
    return sim
