"""`hsgd status`: where a run across sites stands."""

from __future__ import annotations

import time
from argparse import Namespace

from hsgd.cli.flags import UsageError
from hsgd.cli.store_access import address_from
from hsgd.sites.settings import Address, require_extra

_COLUMNS = (
    "site",
    "state",
    "last round",
    "missed",
    "weight",
    "workers",
    "period",
    "steps/s",
    "late, s",
    "steps",
)


def print_status(flags: Namespace) -> None:
    try:
        require_extra()
        print(_status(address_from(flags, flags.store), flags.watch))
    except (ImportError, ValueError) as error:
        raise UsageError(str(error)) from None


def _status(address: Address, watch: float | None) -> str:
    from hsgd.comm.store.documents import next_round, turns_after
    from hsgd.comm.store.history import History
    from hsgd.comm.store.presence import PeerTable
    from hsgd.sites.reading import open_run

    store, run = open_run(address, 30.0)
    peers, began = PeerTable(store, run.id), time.monotonic()
    peers.look()
    first = peers.heartbeats(peers.authors)
    # Clocks may differ, so the only way to know that a site is alive is to see it beat.
    silent = {site for site, heartbeat in first.items() if heartbeat.state != "left"}
    limit = (
        2 * max((first[site].beat_seconds for site in silent), default=0)
        if watch is None
        else watch
    )
    while silent and time.monotonic() - began < limit:
        time.sleep(min(limit / 8, 0.5))
        peers.look()
        silent = {
            site for site, heartbeat in peers.heartbeats(silent).items() if heartbeat == first[site]
        }
    last = History(store, run).follow(None, False, lambda _: None, lambda _: None)
    # A record of format 1 has no totals.
    rows, totals = [_COLUMNS], last.totals if last else None
    for site, heartbeat in sorted(peers.heartbeats(peers.authors).items()):
        late = last.lateness.get(site) if last else None
        contributed = last.round if last and late is not None else heartbeat.contributed
        figures = heartbeat.missed, f"{heartbeat.weight:g}", heartbeat.workers, heartbeat.period
        rows.append(
            (
                site,
                "silent" if site in silent and limit else heartbeat.state,
                "-" if contributed is None else str(contributed),
                *map(str, figures),
                f"{1 / heartbeat.step_seconds:.3g}" if heartbeat.step_seconds else "-",
                "-" if late is None else f"{late:.2f}",
                f"{totals.sites[site].steps:,}" if totals and site in totals.sites else "-",
            )  # type: ignore[arg-type]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    ended = ", and the sites have finished" if last and last.kind == "model" else ""
    done = f"{turns_after(last):,} rounds are done{ended}"
    samples = f", on {totals.samples:,} samples" if totals and totals.samples else ""
    taken = f" The run has taken {totals.steps:,} steps{samples}." if totals else ""
    refused = (last.refused if last else {}).items()
    return "\n".join(
        [
            f"{done}. The next is round {next_round(last)}.{taken}\n",
            *lines,
            *(f"The last round left out {site!r}: {fault!r}" for site, fault in refused),
        ]
    )
