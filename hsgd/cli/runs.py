"""Reading the runs that `hsgd report` and `hsgd plan` are given: logs, or stores."""

from __future__ import annotations

import os
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from hsgd.cli.flags import UsageError
from hsgd.cli.store_access import address_from
from hsgd.sites.settings import is_store, require_extra
from hsgd.telemetry.run import RunLog, read_run
from hsgd.telemetry.sites_run import SitesRun, from_logs

_SECONDS = 60.0


def read_runs(flags: Namespace, places: Sequence[str]) -> list[RunLog | SitesRun]:
    """Read each place, but make one run of the logs of all sites that were in the same."""
    runs = [
        _from_store(flags, place) if is_store(place) else read_run(Path(place).expanduser())
        for place in places
    ]
    names = Counter(run.name for run in runs)
    groups: defaultdict[object, list[tuple[str, RunLog]]] = defaultdict(list)
    for run, place in zip(runs, places, strict=True):
        run.name = place if names[run.name] > 1 else run.name
        if isinstance(run, RunLog) and run.events("round"):
            groups[str(run.about.get("run"))].append((place, run))
    for group in (group for group in groups.values() if len(group) > 1):
        logs = [log for _, log in group]
        common = os.path.commonpath([Path(place).expanduser().resolve() for place, _ in group])
        name = f"{Path(common).name or 'run'} ({len({str(e.about['site']) for e in logs})} sites)"
        joined, ids = from_logs(name, logs), {id(log) for log in logs[1:]}
        runs = [joined if run is logs[0] else run for run in runs if id(run) not in ids]
    return runs


def _from_store(flags: Namespace, place: str) -> SitesRun:
    try:
        require_extra()
    except ImportError as error:
        raise UsageError(str(error)) from None
    from hsgd.run.metrics import whole_run
    from hsgd.sites.reading import open_run

    name = place.rstrip("/").rpartition("/")[2] if "://" in place else Path(place).resolve().name
    return whole_run(*open_run(address_from(flags, place), _SECONDS), name)
