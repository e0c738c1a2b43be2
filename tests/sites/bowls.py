"""A site whose model is one number, so that a test can say exactly what it should hold."""

import contextlib
import json
import time
from datetime import timedelta

import torch
from torch import nn
from torch.utils.data import DataLoader

import hsgd
from hsgd.comm.background import started


class Site:
    def __init__(
        self, store, name, level=5, quorum=1, grace=30, lr=1.0, size=1, momentum=0.0, **options
    ):
        self.model = nn.Linear(size, 1, bias=False).double()
        self.x = nn.init.zeros_(self.model.weight)
        sites = hsgd.Sites(store, name, quorum=quorum, grace=timedelta(seconds=grace))
        levels = [hsgd.Level(level)] if isinstance(level, int) else level
        given = {"model": self.model, "sites": sites, "timeout": timedelta(seconds=60)} | options
        self.inner = torch.optim.SGD([self.x], lr, momentum)
        self.optimizer = hsgd.HSGD(self.inner, levels, **given)

    @property
    def value(self):
        return self.x.sum().item()

    @property
    def steps(self):
        return self.optimizer.steps

    def push(self, steps, amount=1.0, seconds=0.0):
        """Take steps that each add ``amount`` times the rate."""
        for _ in range(steps):
            time.sleep(seconds)
            self.x.grad = torch.full_like(self.x, -amount)
            self.optimizer.step()
        return self.value

    def finish(self, steps=0, **how):
        self.push(steps, **how)
        self.optimizer.finish()
        return self.value

    def mark(self, batches, stop=None, seconds=0.0, accumulate=1, **loading):
        """Train so that entry i of the model rises with each step that has sample i in it."""
        self.drawn = []
        loader = DataLoader(range(self.x.numel()), batch_sampler=batches, **loading)
        self.optimizer.zero_grad()
        for count, batch in enumerate(loader, 1):
            time.sleep(seconds)
            (-self.x[0, batch].sum()).backward()
            self.drawn += batch.tolist()
            if count % accumulate == 0:
                self.optimizer.step()
                self.optimizer.zero_grad()
            if count == stop:
                return None
        self.optimizer.finish()
        return self.x.detach().flatten()

    def die(self):
        """Fall silent, with no word to the others."""
        self.optimizer.run.context.elastic.site.store.closed = True
        self.optimizer.close()


def records(store):
    """Read the records that are still in a folder, oldest first."""
    found = []
    for each in sorted(store.glob("rounds/*/record.json")):
        with contextlib.suppress(FileNotFoundError):  # Old ones are removed in the background.
            found.append(json.loads(each.read_text()))
    return found


def until(condition, seconds=60):
    """Wait for what another thread does."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)
    return found


def beside(job, *arguments, **options):
    """Start a job in a thread, and return its future."""
    return started(lambda: job(*arguments, **options), "site", daemon=True)[1]


def in_step(sites, steps, *amounts):
    """Have each site push by its amount, and return their values."""
    pairs = zip(sites, amounts or [1.0] * len(sites), strict=True)
    futures = [beside(site.push, steps, amount) for site, amount in pairs]
    return [each.result(100) for each in futures]
