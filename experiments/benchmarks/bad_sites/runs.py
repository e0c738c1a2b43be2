"""One short run of real sites, in threads and on a folder, of which one may be sick."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
from torch import nn

import hsgd
from experiments.benchmarks.bad_sites.margins import closest_to_the_limit
from experiments.common.tasks import TASKS, Batch, Workload
from hsgd.comm.store.documents import Record
from hsgd.comm.store.history import History
from hsgd.sites.reading import open_run

HIGH_RATE, LATE_HIGH_RATE = "100 times the rate", "the same from mid-run"
WEIGHTS, STATISTICS = "weights of 1e6", "BatchNorm statistics of 1e6"
_PERIOD, _SGD_RATE = 6, 0.03


@dataclass(frozen=True)
class Setting:
    """The last site is the one that is ``late``, ``slow`` or has the ``fault``.

    Attributes:
        streams: one bit, the flat spectrum, fragments and overlap, in place of a plain mean.
        slow: it is given shorter turns, as the pacing would give a slow site.
        guarded: if not, the owner trusts all sites.
    """

    task: str
    steps: int
    sites: int = 2
    optimizer: str = "AdamW"
    streams: bool = False
    late: bool = False
    slow: bool = False
    fault: str | None = None
    guarded: bool = True

    def alone(self) -> Setting:
        """The same run with only its sound sites."""
        return replace(self, sites=self.sites - 1, fault=None)


def outcome_of(setting: Setting) -> dict[str, Any]:
    """Return the final loss, the parts left out by site, and the closest that a part came."""
    workload, _ = _workload(setting.task, setting.steps)
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with folder as store, ThreadPoolExecutor(setting.sites) as threads:
        sites = [_Site(setting, store, at) for at in range(setting.sites - setting.late)]
        for site in () if setting.guarded else sites:
            hsgd.Run(store).trust(site.name)
        late = list[Future[None]]()

        def join_late() -> None:
            late.append(threads.submit(_Site(setting, store, setting.sites - 1).train))

        sites[0].at_half_time = join_late if setting.late else None
        for training in [threads.submit(site.train) for site in sites]:
            training.result()
        for training in late:
            training.result()
        records = _records(sites[0].sites)
    faults = [site for e in records for site, why in e.refused.items() if "out of line" in why]
    return {
        "loss": math.inf if sites[0].has_failed else workload.validation_loss(sites[0].model),
        "left out": {site: faults.count(site) for site in faults},
        "parts": sum(len(record.parts) for record in records),
        "closest": closest_to_the_limit(records),
    }


def has_statistics(task: str, steps: int) -> bool:
    """Whether the task's model has BatchNorm."""
    return any(isinstance(e, nn.BatchNorm2d) for e in _workload(task, steps)[0].model.modules())


class _Site:
    """It takes a quarter of each batch. The first two sites get the task's two kinds of data."""

    def __init__(self, setting: Setting, store: str, number: int) -> None:
        workload, batches = _workload(setting.task, setting.steps)
        self._setting, self._is_last = setting, number == setting.sites - 1
        self._batches = [
            tuple(each.chunk(4)[2 * (number % 2) + number // 2] for each in batch)
            for batch in batches
        ]
        self.name, self.model = "abc"[number], copy.deepcopy(workload.model)
        self.at_half_time: Any = None
        self.has_failed = False
        trained = [each for each in self.model.parameters() if each.requires_grad]
        inner: torch.optim.Optimizer = torch.optim.AdamW(trained, TASKS[setting.task].lr)
        if setting.optimizer == "SGD":
            inner = torch.optim.SGD(trained, _SGD_RATE, momentum=0.9)
        # No snapshot falls due, so all records stay.
        grace = timedelta(seconds=60)
        self.sites = hsgd.Sites(store, self.name, quorum=1, grace=grace, snapshot_after=1e6)
        self._optimizer = hsgd.HSGD(inner, [self._level()], model=self.model, sites=self.sites)

    def train(self) -> None:
        optimizer, setting = self._optimizer, self._setting
        fault, is_first_half = setting.fault if self._is_last else None, True
        try:
            while (step := optimizer.steps) < setting.steps:
                if is_first_half and step >= setting.steps // 2:
                    is_first_half = False
                    self._spoil(fault)
                    if self.at_half_time:
                        self.at_half_time()
                is_high = fault == HIGH_RATE or (fault == LATE_HIGH_RATE and not is_first_half)
                share = _warm_up_then_cosine(step / setting.steps) * (100 if is_high else 1)
                for group in optimizer.param_groups:
                    group["lr"] = share * optimizer.defaults["lr"]
                optimizer.zero_grad()
                self.model(self._batches[step]).backward()
                optimizer.step()
            optimizer.finish()
        except hsgd.SyncError as error:
            if setting.fault is None or "finite" not in str(error):
                raise
            self.has_failed = True
        finally:
            optimizer.close()

    def _level(self) -> hsgd.Level:
        is_slow = self._setting.slow and self._is_last
        period = _PERIOD // 3 if is_slow else _PERIOD
        if not self._setting.streams:
            return hsgd.Level(period)
        return hsgd.Level(
            period,
            compress="sign",
            outer_optimizer="flat",
            fragments=2,
            overlap_steps=0 if is_slow else 2,
        )

    def _spoil(self, fault: str | None) -> None:
        if fault == WEIGHTS:
            next(each for each in self.model.parameters() if each.requires_grad).data.fill_(1e6)
        elif fault == STATISTICS:
            next(e for name, e in self.model.named_buffers() if "running_var" in name).fill_(1e6)


def _warm_up_then_cosine(progress: float) -> float:
    return min(0.01 + progress / 0.2, (1 + math.cos(math.pi * progress)) / 2)


@functools.lru_cache(maxsize=1)
def _workload(task: str, steps: int) -> tuple[Workload, list[Batch]]:
    workload = TASKS[task].build(0)
    return workload, list(itertools.islice(workload.batches, steps))


def _records(sites: hsgd.Sites) -> list[Record]:
    history = History(*open_run(sites))
    newest = history.newest()
    return history.records(range(newest.round + 1 if newest else 0))
