"""`hsgd status`: where a run across sites stands."""

from __future__ import annotations

import json
import time
from argparse import Namespace
from dataclasses import asdict
from datetime import timedelta

from hsgd.cli.steering import order_line
from hsgd.cli.store_access import run_from
from hsgd.run.facts import PastOrder, SiteStatus, Status

#: The exit status for a run that has stalled. Errors have 1 and 2.
STALLED = 3
_COLUMNS = "site|state|last round|missed|weight|workers|period|steps/s|late, s|steps"
_SHOWN_ORDERS, _SHOWN_FIGURES = 5, 4


def print_status(flags: Namespace) -> int:
    """With ``--follow``, print each change until the run has ended or stalled."""
    run, shown = run_from(flags, flags.store), None
    watch: timedelta | None = timedelta(seconds=60 if flags.watch is None else flags.watch)
    while True:
        status = run.status(watch)
        states = {name: site.state == "silent" for name, site in status.sites.items()}
        if (news := (status.round, status.state, status.pending, states)) != shown:
            figures, orders = run.latest_metrics(), run.history()
            text = _as_json if flags.json else _as_text
            print(text(status, figures, orders), flush=True)
        if not flags.follow or status.stalled or status.state in ("finished", "stopped"):
            return STALLED if status.stalled else 0
        shown, watch = news, None
        time.sleep(flags.every)


def _as_json(status: Status, figures: dict[str, float], orders: list[PastOrder]) -> str:
    history = [asdict(order) | {"time": order.time.isoformat()} for order in orders]
    logged = {"loss": figures.get("loss"), "metrics": figures}
    return json.dumps(asdict(status) | logged | {"history": history})


def _as_text(status: Status, figures: dict[str, float], orders: list[PastOrder]) -> str:
    ended = ", and the sites have finished" if status.state == "finished" else ""
    samples = f", on {status.samples:,} samples" if status.samples else ""
    taken = f" The run has taken {status.steps:,} steps{samples}." if status.steps else ""
    state = [f"It has stalled: {status.stalled}" if status.stalled else f"It is {status.state}"]
    if status.progress is not None:
        state.append(f"{status.progress:.1%} done")
    if status.seconds_left is not None:
        state.append(f"about {timedelta(seconds=round(status.seconds_left))} left")
    # The losses come first, and a value that is not finite has been stored as None.
    for name in sorted(figures, key=lambda name: "loss" not in name)[:_SHOWN_FIGURES]:
        value = "not finite" if figures[name] is None else f"{figures[name]:.4g}"
        state.append(f"{_printable(name)} {value}")
    rows = [_COLUMNS.split("|")]
    rows += [[name, *_row(site)] for name, site in status.sites.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    faults = ((name, site.fault) for name, site in status.sites.items() if site.fault)
    return "\n".join(
        [
            f"{status.round:,} rounds are done{ended}.{taken}",
            "; ".join(state) + ".",
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
            *(f"The last round left out {name!r}: {fault!r}" for name, fault in faults),
            *map(order_line, orders[-_SHOWN_ORDERS:]),
        ]
    )


def _row(site: SiteStatus) -> list[str]:
    return [
        site.state,
        "-" if site.contributed is None else str(site.contributed),
        *map(str, (site.missed, f"{site.weight:g}", site.workers, site.period)),
        f"{1 / site.step_seconds:.3g}" if site.step_seconds else "-",
        "-" if site.lateness is None else f"{site.lateness:.2f}",
        "-" if site.steps is None else f"{site.steps:,}",
    ]


def _printable(text: str) -> str:
    """A name from the store must not steer the terminal."""
    return text if text.isprintable() else repr(text)
