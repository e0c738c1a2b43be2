"""Reading what a run's sites have logged, and adding to it from outside."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec

from hsgd.comm.store import naming
from hsgd.comm.store.bucket import Damaged
from hsgd.comm.store.documents import RunSpec
from hsgd.comm.store.history import History, read_record
from hsgd.comm.store.store import Store
from hsgd.errors import SyncError, require_int
from hsgd.run.facts import PastOrder
from hsgd.run.steering import past_orders
from hsgd.telemetry import stored
from hsgd.telemetry.curve import Point, Rewind, curve_of, divergence_in, values_of
from hsgd.telemetry.logged import one_number
from hsgd.telemetry.rounds import LONGEST_NAME, MOST_NAMES, storable, stretch_of
from hsgd.telemetry.sites_run import SitesRun
from hsgd.telemetry.stored import Evaluations

#: ``latest`` looks so far back for a round that all of its sites have published.
_RECENT_POINTS = 64


def metrics(store: Store, run: RunSpec) -> list[dict[str, Any]]:
    """Return what sites have logged, by round: each site's, and the mean by samples.

    docs/monitoring.md describes the entries. They are oldest first, and hold only JSON's values.
    """
    return [_entry(point) for point in whole_run(store, run).points]


def latest(
    store: Store,
    run: RunSpec,
    *,
    sites: Collection[str] | None = None,
    orders: Sequence[PastOrder] | None = None,
) -> dict[str, dict[str, dict[str, Any]]]:
    """Return the newest ``round`` and ``value`` of each name, under "mean" and "evaluated".

    It makes one listing, and one request for each site, or for each of these ``sites``. It needs
    the run's ``orders`` to leave out abandoned rounds, and reads them unless they are given.
    """
    whole = whole_run(store, run, sites=sites, orders=orders)
    points = [point for point in whole.points if not point.is_abandoned]
    # Sites publish at their own times, and the mean of only some would jump.
    complete = [point for point in points[-_RECENT_POINTS:] if point.is_complete]
    found: dict[str, dict[str, dict[str, Any]]] = {"mean": {}, "evaluated": {}}
    for kind, ordered in (("mean", points + complete), ("evaluated", points)):
        for point in ordered:
            for name, value in getattr(point, kind).items():
                found[kind][name] = {"round": point.round, "value": value}
    return found


def log(store: Store, run: RunSpec, round_: int, /, **values: Any) -> None:
    """Add figures of a round's model, such as a held-out loss. Several processes may do so at once.

    A second value for the same name and round replaces the first.
    """
    round_ = require_int("round", round_, 0, 2**53)
    numbers = {storable(name): float(one_number(name, value)) for name, value in values.items()}
    if long := [name for name in numbers if len(name) > LONGEST_NAME]:
        raise ValueError(f"a name may have {LONGEST_NAME} characters, got {long[0][:200]!r}")
    if not _is_reached(store, run, round_):
        raise ValueError(f"the run has not reached round {round_}. Is that a count of steps?")
    folder, began = stored.evaluations_folder(run.id), store.clock.now()
    # A put may win a number that has been used and removed. So only reading back ends the loop.
    while (waited := store.clock.now() - began) < store.timeout:
        taken = stored.numbers_in(store, folder)
        if (before := _newest_evaluations(store, folder, taken)) is not None:
            if (after := _with_values(before, round_, numbers)) == before:
                store.delete([stored.key_in(folder, number) for number in taken[:-1]])
                return
            key = stored.key_in(folder, max(taken, default=-1) + 1)
            if store.create(key, msgspec.json.encode(after)):
                continue
        store.pause(waited, 1.0)
    raise SyncError(f"the store has not kept these figures after {store.timeout:g} s of trying")


def whole_run(
    store: Store,
    run: RunSpec,
    name: str = "",
    *,
    sites: Collection[str] | None = None,
    orders: Sequence[PastOrder] | None = None,
) -> SitesRun:
    """Read all that was published, as a report or a plan needs it."""
    published, evaluations = stored.read_all(store, run.id, sites)
    if orders is None:
        history = History(store, run)
        orders = past_orders(history, history.newest()) if store.keys(naming.ORDERS) else []
    rewinds = [Rewind(e.round, e.to or 0) for e in orders if e.verb == "rewind" and e.round]
    rows = {site: each.rows for site, each in published.items()}
    about = {site: each.about for site, each in published.items()}
    return SitesRun(name, curve_of(rows, evaluations.values, rewinds), about, orders=orders)


def _entry(point: Point) -> dict[str, Any]:
    work = {
        site: {
            "rounds": row.rounds,
            "steps": row.steps,
            "samples": row.samples,
            "share": row.share / row.rounds,
            "bytes": row.sent,
            "seconds": row.seconds,
            "left_out": row.left_out,
        }
        for site, row in point.sites.items()
    }
    return {
        "round": point.round,
        "first_round": point.first_round,
        "steps": point.steps,
        "samples": point.samples,
        "time": point.time,
        "abandoned": point.is_abandoned,
        "mean": point.mean,
        "sites": {site: values_of(row) for site, row in point.sites.items()},
        "evaluated": point.evaluated,
        "divergence": divergence_in(point),
        "work": work,
    }


def _is_reached(store: Store, run: RunSpec, round_: int) -> bool:
    """A record that has been removed lies before some snapshot."""
    if round_ == 0 or read_record(store, round_ - 1, run.id) is not None:
        return True
    return any((naming.round_of(key) or 0) >= round_ for key in store.keys(naming.SNAPSHOTS))


def _newest_evaluations(store: Store, folder: str, taken: list[int]) -> Evaluations | None:
    """Return ``None`` if another process has replaced the newest since it was listed."""
    if not taken:
        return Evaluations(stored.VERSION, {})
    try:
        return stored.read(store, stored.key_in(folder, taken[-1]), Evaluations)
    except Damaged as error:
        raise SyncError(f"{error}. Remove it to log figures again") from None


def _with_values(before: Evaluations, round_: int, numbers: Mapping[str, float]) -> Evaluations:
    """Of each stretch of old rounds, only the last value stays."""
    values = dict(before.values)
    for name, number in numbers.items():
        by_round = dict(values.get(name, ())) | {round_: number if math.isfinite(number) else None}
        newest = max(by_round)
        kept = {stretch_of(at, newest): (at, by_round[at]) for at in sorted(by_round)}
        values[name] = list(kept.values())
    if len(values) > MOST_NAMES:
        raise ValueError(f"evaluators may log {MOST_NAMES} names, and these make {len(values)}")
    return Evaluations(stored.VERSION, values)
