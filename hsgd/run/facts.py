"""What ``Run`` tells of a run, as plain values."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

State = Literal["training", "waiting", "paused", "stopped", "finished"]


@dataclass(frozen=True, kw_only=True)
class SiteStatus:
    """One site, as its heartbeat and the newest record show it.

    Attributes:
        state: "joining", "training", "uploading", "paused", "stuck", "silent", "left" or "evicted".
        contributed: the number of the last record that had its part.
        missed: how many rounds have closed without it.
        lateness: the seconds after the first part at which its last one came.
        steps: how many of its steps are in the model.
        fault: why the newest record has left it out, if it has.
    """

    state: str
    contributed: int | None
    missed: int
    weight: float
    workers: int
    period: int
    step_seconds: float
    lateness: float | None
    steps: int | None
    fault: str | None


@dataclass(frozen=True, kw_only=True)
class Status:
    """Where a run stands.

    Attributes:
        round: how many rounds lie behind the newest model.
        steps: the run's count, and ``samples`` those that ``SharedBatches`` has given to it.
        state: it is "waiting" while too few sites are training, and "paused" once all sites are.
        stalled: if it is waiting and needs its owner's help, why.
        progress: from 0 to 1, if ``SharedBatches`` or a trainer has said where the run ends.
        seconds_left: at the pace of the latest rounds.
        pending: the orders that no round has taken yet.
    """

    round: int
    steps: int
    samples: int
    sites: dict[str, SiteStatus]
    state: State
    stalled: str | None
    progress: float | None
    seconds_left: float | None
    pending: list[str]


@dataclass(frozen=True, kw_only=True)
class PastOrder:
    """One of the owner's orders, such as "pause".

    Attributes:
        time: when it was given, in UTC.
        round: the first round that was under it. ``None`` while it is pending, and 0 for all but
            the latest 100.
        site: the one that it is about, if any.
        to: the round of a rewind, or the new quorum.
    """

    verb: str
    time: datetime
    round: int | None
    site: str | None
    to: int | None
