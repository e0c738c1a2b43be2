"""Faults among three real sites, and the check that they still share one history."""

from __future__ import annotations

import contextlib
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
from hsgd.comm.store import drafts, slicing
from hsgd.comm.store.bucket import ObjectBucket, Unreachable
from hsgd.comm.store.documents import COMBINER
from hsgd.replica.tensors import checksum_of
from hsgd.sites import transfer, uplink
from hsgd.sites.combiner import Combiner, await_run
from hsgd.sites.settings import Address

NAMES, GRACE, _COMBINER = "abc", 0.6, "combiner"
#: Those that strike inside a site: the request, part of its key, and whether it goes through.
_AT_A_REQUEST = {
    "kill before its upload": ("put", "change.0", False),
    "kill between its upload and its offer": ("put", "change.0", True),
    "kill between its offer and the record": ("put", "change.json", True),
    "kill of the closer before its record": ("create", "record", False),
    "kill of the closer after its record": ("create", "record", True),
    "kill in a snapshot": ("put", "state.0", True),
    "kill of a holder before its slice": ("create", "safetensors", False),
    "kill of a holder after its slice": ("create", "safetensors", True),
    "lost reply": ("create", "record", True),
    "slow upload": ("put", "change.0", True),
}
_SICKNESSES = "100 times the rate", "weights of 1e6"
#: An order, with a site killed and restarted while it holds.
_ORDERS = "pause", "stop", "evict", "rewind"
ACCIDENTS = (*_AT_A_REQUEST, "kill", "freeze", "store away", "kill of all")
KINDS = (*ACCIDENTS, *_SICKNESSES, *_ORDERS)
_RATE, _MOST_SOUND = 0.01, 100.0


@dataclass
class Trial:
    """Sites take their orders from files in ``folder``."""

    fleet: Fleet
    folder: Path
    store: str
    options: dict[str, Any] = field(default_factory=dict)
    has_combiner: bool = False
    disobeyed: int = 0

    def start(self, name: str) -> None:
        job = _combiner if name == _COMBINER else _site
        self.fleet.start(name, functools.partial(job, self.store, self.options, self.folder))

    def begin(self) -> None:
        for name in [*NAMES, *[_COMBINER] * self.has_combiner]:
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
        if self.has_combiner and ("holder" in kind or (kind == "freeze" and chance.random() < 0.5)):
            victim = _COMBINER
        victims = [*NAMES] if kind == "kill of all" else [victim]
        seconds = seconds or chance.choice([0.2, 1, 3]) * GRACE
        time.sleep(chance.uniform(0, 0.1))
        if kind in _ORDERS:
            self._steer(kind, victim, seconds)
        elif kind in (*_AT_A_REQUEST, *_SICKNESSES):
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
        if kind in _SICKNESSES:
            fleet.wait(lambda: fleet.events("mended", victim, since))
        for name in victims * kind.startswith("kill"):
            fleet.kill(name)
        for name in victims * kind.startswith("kill"):
            self.start(name)
        self.recover()

    def verdict(self) -> Counter[str]:
        """A lost round would be held again, with another outcome, or set a new site back.

        A false alarm leaves a sound part out, and a round is "spoilt" if its weights are huge.
        """
        states, found = defaultdict(set), Counter[str]()
        reports = self.fleet.events("round")
        for each in reports:
            states[each["round"]].add((each["sites"], each["checksum"]))
        found["rounds"], found["diverging"] = len(states), sum(len(e) > 1 for e in states.values())
        for each in self.fleet.events("joined"):
            before = (e["round"] for e in reports if e["time"] < each["began"])
            found["lost"] += max(before, default=-1) >= each["rounds"]
        spells = [{(e["site"], at) for at in e["rounds"]} for e in self.fleet.events("mended")]
        alarms = {(site, each["round"]) for each in reports for site in each["out_of_line"]}
        found["false alarms"] = len(alarms.difference(*spells))
        found["spoilt"] = len({each["round"] for each in reports if each["largest"] > _MOST_SOUND})
        for kind in ("is_drafted", "is_combined"):
            found[kind[3:]] = len({each["round"] for each in reports if each[kind]})
        found["disobeyed"] = self.disobeyed
        return found

    def _steer(self, verb: str, victim: str, seconds: float) -> None:
        fleet, run = self.fleet, hsgd.Run(self.store, store_options=self.options)
        if verb == "rewind":
            kept = run.keep()
            self.recover()
            fleet.kill(victim)
            run.pause()
            run.rewind(kept)
            weights, wanted = run.model(), run.model(kept)
            self.disobeyed += not all(torch.equal(weights[key], wanted[key]) for key in wanted)
            self.start(victim)
            run.resume()
            return
        named = [victim] * (verb == "evict")
        getattr(run, verb)(*named)
        fleet.kill(victim)
        fleet.wait(lambda: run.history()[-1].round is not None)
        before = run.status()
        self.start(victim)
        time.sleep(seconds)
        after = run.status()
        if verb == "evict":
            self.disobeyed += after.sites[victim].steps != before.sites[victim].steps
        else:
            self.disobeyed += after.steps != before.steps
        getattr(run, {"pause": "resume", "stop": "reopen", "evict": "admit"}[verb])(*named)


def _combiner(
    store: str, options: dict[str, Any], folder: Path, name: str, log: Callable[..., None]
) -> None:
    _obey(folder, name, log)
    while True:  # It ends with a stopped run, which is then reopened.
        own = Address(store, options).open(80)
        Combiner(own, await_run(own)).serve()
        time.sleep(GRACE)


def _site(
    store: str, options: dict[str, Any], folder: Path, name: str, log: Callable[..., None]
) -> None:
    torch.set_num_threads(1)
    began, offset, clock = time.monotonic(), 3600.0 * NAMES.index(name), time.time
    time.time = lambda: clock() + offset
    _obey(folder, name, log)
    model = torch.nn.Sequential(torch.nn.Linear(8, 192), torch.nn.Tanh(), torch.nn.Linear(192, 1))
    outer = functools.partial(torch.optim.SGD, lr=0.7, momentum=0.5, nesterov=True)
    sites = hsgd.Sites(store, name, quorum=2, grace=timedelta(seconds=GRACE), store_options=options)
    level = hsgd.Level(1, compress="int8", outer_optimizer=outer)
    torch.manual_seed(zlib.crc32(f"{name}{began}".encode()))
    while True:
        try:
            optimizer = hsgd.HSGD(
                torch.optim.SGD(model.parameters(), _RATE),
                [level],
                model=model,
                sites=sites,
                timeout=timedelta(seconds=80),
            )
            with contextlib.closing(optimizer):
                _train(model, optimizer, folder / name, functools.partial(log, began=began))
        except hsgd.SyncError as error:  # A scheduler would start it again.
            if "evicted" not in str(error):
                raise
            time.sleep(GRACE)
            began = time.monotonic()


def _train(model: torch.nn.Module, optimizer: Any, orders: Path, log: Callable[..., None]) -> None:
    site = optimizer.run.context.elastic
    log("joined", rounds=site.position.round)
    while True:
        time.sleep(0.1)
        optimizer.zero_grad()
        (model(inputs := torch.randn(8, 8)) - inputs[:, :1]).square().mean().backward()
        first, kind = site.position.round, _order_in(orders)
        optimizer.param_groups[0]["lr"] = _RATE * (100 if kind == _SICKNESSES[0] else 1)
        if kind in _SICKNESSES:
            orders.unlink()
            log("struck", key="")
        if kind == _SICKNESSES[1]:
            next(model.parameters()).data.fill_(1e6)
        with contextlib.suppress(hsgd.RunEnded):  # Each step looks whether the run is reopened.
            optimizer.step()
        # A site that has missed a round keeps its work, sick or not, for the next.
        if kind in _SICKNESSES:
            log("mended", rounds=[*range(first, site.position.round + 2)])
        items, record = list(site.shared.items()), site.last
        log(
            "round",
            round=record.round,
            sites="".join(record.lateness),
            checksum=functools.reduce(lambda crc, e: checksum_of(e.values, crc), items, 0),
            largest=max(each.values.abs().max().item() for each in items),
            is_drafted=record.is_drafted,
            is_combined=any(each.holder == COMBINER for each in record.slices),
            out_of_line=[other for other, why in record.refused.items() if "out of line" in why],
        )


def _order_in(file: Path) -> str:
    try:
        return file.read_text()
    except FileNotFoundError:
        return ""


def _obey(folder: Path, name: str, log: Callable[..., None]) -> None:
    # This tiny model is to be sliced and drafted as a large one on a slow link would be.
    vars(slicing)["_LEAST_FETCHED"], vars(drafts)["_LEAST_SLICE_BYTES"] = 1, 0
    vars(transfer)["_CHEAP_BYTES"] = vars(uplink)["TOO_QUICK_TO_TIME"] = 0
    vars(uplink).update(_ROUND_TRIPS_IN_A_FILE=0, _LEAST_FILE_BYTES=1)

    def wrapped(request: str) -> Callable[..., Any]:
        real = getattr(ObjectBucket, request)

        def call(bucket: ObjectBucket, key: str, *arguments: Any) -> Any:
            if (folder / "away").exists():
                raise Unreachable("the link is down")
            kind = _order_in(folder / name)
            wanted, part, goes_through = _AT_A_REQUEST.get(kind, ("", "", True))
            if request != wanted or part not in key:
                return real(bucket, key, *arguments)
            try:
                (folder / name).unlink()
            except FileNotFoundError:  # Another of this site's requests has taken the fault.
                return real(bucket, key, *arguments)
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
