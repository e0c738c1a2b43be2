"""Faults among three real sites, and the check that they still share one history."""

from __future__ import annotations

import functools
import os
import random
import signal
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

import hsgd
from experiments.common.fleet import Fleet
from hsgd.comm.store.bucket import ObjectBucket, Unreachable
from hsgd.replica.tensors import checksum_of

NAMES, GRACE = "abc", 0.6
#: Those that strike inside a site: the request, part of its key, and whether it goes through.
_AT_A_REQUEST = {
    "kill before its upload": ("put", "change.0", False),
    "kill between its upload and its offer": ("put", "change.0", True),
    "kill between its offer and the record": ("put", "change.json", True),
    "kill of the closer before its record": ("create", "record", False),
    "kill of the closer after its record": ("create", "record", True),
    "kill in a snapshot": ("put", "state.0", True),
    "lost reply": ("create", "record", True),
    "slow upload": ("put", "change.0", True),
}
KINDS = (*_AT_A_REQUEST, "kill", "freeze", "store away", "kill of all")


@dataclass
class Trial:
    """Sites take their orders from files in ``folder``."""

    fleet: Fleet
    folder: Path
    store: str
    options: dict[str, Any] = field(default_factory=dict)

    def start(self, name: str) -> None:
        self.fleet.start(name, functools.partial(_site, self.store, self.options, self.folder))

    def begin(self) -> None:
        for name in NAMES:
            self.start(name)
        self.recover()

    def recover(self) -> None:
        """Until all three have been in one round."""
        since = time.monotonic()

        def whole() -> bool:
            rounds = self.fleet.events("round", after=since)
            return len({each["site"] for each in rounds if each["sites"] == NAMES}) == 3

        self.fleet.wait(whole)

    def strike(self, kind: str, chance: random.Random, seconds: float = 0.0) -> None:
        """And restart whom it kills. A fault lasts ``seconds``, or a random time."""
        fleet, since = self.fleet, time.monotonic()
        victim = NAMES[0] if "closer" in kind or "reply" in kind else chance.choice(NAMES)
        victims = NAMES if kind == "kill of all" else victim
        seconds = seconds or chance.choice([0.2, 1, 3]) * GRACE
        time.sleep(chance.uniform(0, 0.1))
        if kind in _AT_A_REQUEST:
            (self.folder / f"{victim}.new").write_text(kind)
            (self.folder / f"{victim}.new").rename(self.folder / victim)
            fleet.wait(lambda: fleet.events("struck", victim, since))
        elif kind == "freeze":
            fleet.signal(victim, signal.SIGSTOP)
            time.sleep(seconds)
            fleet.signal(victim, signal.SIGCONT)
        elif kind == "store away":
            (self.folder / "away").touch()
            time.sleep(seconds)
            (self.folder / "away").unlink()
        for name in victims * kind.startswith("kill"):
            fleet.kill(name)
        for name in victims * kind.startswith("kill"):
            self.start(name)
        self.recover()

    def verdict(self) -> Counter[str]:
        """A lost round would be held again, with another outcome, or set a new site back."""
        states, found = defaultdict(set), Counter[str]()
        reports = self.fleet.events("round")
        for each in reports:
            states[each["round"]].add((each["sites"], each["checksum"]))
        found["rounds"], found["diverging"] = len(states), sum(len(e) > 1 for e in states.values())
        for each in self.fleet.events("joined"):
            before = (e["round"] for e in reports if e["time"] < each["began"])
            found["lost"] += max(before, default=-1) >= each["rounds"]
        return found


def _site(
    store: str, options: dict[str, Any], folder: Path, name: str, log: Callable[..., None]
) -> None:
    torch.set_num_threads(1)
    began, offset, clock = time.monotonic(), 3600.0 * NAMES.index(name), time.time
    time.time = lambda: clock() + offset
    _obey(folder, name, log)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    outer = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.5, nesterov=True)
    sites = hsgd.Sites(store, name, quorum=2, grace=timedelta(seconds=GRACE), store_options=options)
    optimizer = hsgd.HSGD(
        torch.optim.SGD(model.parameters(), 0.01),
        [hsgd.Level(1, compress="int8", outer_optimizer=outer)],
        model=model,
        sites=sites,
        timeout=timedelta(seconds=80),
    )
    site = optimizer.run.context.elastic  # type: ignore[attr-defined]
    log("joined", rounds=site.position.round, began=began)
    torch.manual_seed(zlib.crc32(f"{name}{began}".encode()))
    while True:
        time.sleep(0.1)
        optimizer.zero_grad()
        (model(inputs := torch.randn(8, 8)) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
        checksum = functools.reduce(lambda c, e: checksum_of(e.values, c), site.shared.items(), 0)
        log("round", round=site.last.round, sites="".join(site.last.lateness), checksum=checksum)


def _obey(folder: Path, name: str, log: Callable[..., None]) -> None:
    def wrapped(request: str) -> Callable[..., Any]:
        real = getattr(ObjectBucket, request)

        def call(bucket: ObjectBucket, key: str, *arguments: Any) -> Any:
            if (folder / "away").exists():
                raise Unreachable("the link is down")
            kind = (folder / name).read_text() if (folder / name).exists() else ""
            wanted, part, goes_through = _AT_A_REQUEST.get(kind, ("", "", True))
            if request != wanted or part not in key:
                return real(bucket, key, *arguments)
            (folder / name).unlink()
            time.sleep(3 * GRACE * (kind == "slow upload"))
            result = real(bucket, key, *arguments) if goes_through else None
            log("struck", key=key)
            if kind.startswith("kill"):
                os.kill(os.getpid(), signal.SIGKILL)
            if kind == "lost reply":
                raise Unreachable("no reply")
            return result

        return call

    for each in ("put", "create", "get", "keys", "size"):
        setattr(ObjectBucket, each, wrapped(each))
