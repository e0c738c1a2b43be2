"""A run's logs, read into arrays and totals."""

from __future__ import annotations

import contextlib
import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hsgd.telemetry.log import Record, read_chunks, surviving
from hsgd.telemetry.steps import PHASES

Table = NDArray[np.float64]

_STEP_FIELDS = itemgetter("step", "seconds", *PHASES)
_LOG_NAME = re.compile(r"log(?:-(\d+))?\.jsonl")


@dataclass
class RankLog:
    """One rank's log.

    Attributes:
        starts: the first record, and those of restarts.
        steps: rows of step, seconds and the phases.
        curves: rows of step, seconds and value, by the curve's name.
        events: all other records, by event. "usage" includes that of steps that were lost, since it
            was spent.
    """

    starts: list[Record]
    steps: Table
    curves: dict[str, Table]
    events: dict[str, list[Record]]

    @property
    def about(self) -> Record:
        return self.starts[-1]


@dataclass
class RunLog:
    name: str
    ranks: list[RankLog] = field(repr=False)

    @property
    def about(self) -> Record:
        return self.ranks[0].about

    @property
    def workers(self) -> dict[int, RankLog]:
        """Those that have timed steps. A sharded one is seen through its first rank."""
        timed = (each for each in reversed(self.ranks) if len(each.steps))
        return dict(sorted({int(each.about.get("worker", 0)): each for each in timed}.items()))

    def events(self, name: str) -> list[Record]:
        return self.ranks[0].events.get(name, [])

    def curve(self, name: str) -> Table:
        """All ranks' rows."""
        return np.concatenate([each.curves.get(name, np.zeros((0, 3))) for each in self.ranks])

    def usage(self) -> Iterator[Record]:
        return (record for each in self.ranks for record in each.events.get("usage", []))


def read_run(path: Path) -> RunLog:
    """From a run's folder, or from one log."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    files = [path]
    if path.is_dir():
        found = (_LOG_NAME.fullmatch(each.name) for each in path.iterdir())
        files = [path / e[0] for e in sorted(filter(None, found), key=lambda e: int(e[1] or 0))]
        files = [each for each in files if _has_a_line(each)]  # a rank may be starting
        if not files:
            raise ValueError(f"{path} holds no log.jsonl with a whole line")
    whole = path.resolve()
    name = whole.parent.name if _LOG_NAME.fullmatch(whole.name) else whole.name
    first, *others = map(_read_rank, files)
    with reading(name):  # an earlier run in this folder may have had more workers
        most = max(each.get("workers", math.inf) for each in first.starts)
        ranks = dict(zip(files[1:], others, strict=True))
        ranks = {file: each for file, each in ranks.items() if each.about.get("worker", 0) < most}
        if foreign := [file.name for file, each in ranks.items() if _differ(first, each)]:
            raise ValueError(
                f"{path} holds logs of different runs: {foreign[0]} is not of {files[0].name}'s. "
                "Give each run a folder of its own, or name one log"
            )
        return RunLog(name, [first, *ranks.values()])


def _differ(one: RankLog, other: RankLog) -> bool:
    """Logs of earlier releases name no job, but may still disagree on the workers."""
    for key in ("job", "workers"):
        said = [{start.get(key) for start in each.starts} - {None} for each in (one, other)]
        if all(said) and not said[0] & said[1]:
            return True
    return False


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Records come from a file, and may hold anything."""
    try:
        yield
    except (KeyError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise ValueError(f"{what} has a record that lacks or mistypes a field: {error!r}") from None


def _has_a_line(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline().endswith(b"\n")


def _read_rank(path: Path) -> RankLog:
    steps, others = array("d"), []
    curves: defaultdict[str, Any] = defaultdict(lambda: array("d"))
    with reading(path):
        for record in (record for chunk in read_chunks(path) for record in chunk):
            event = record["event"]
            if event == "step":
                steps.extend(_STEP_FIELDS(record))
            elif event in ("values", "training", "evaluation"):
                for name, value in _values_of(record).items():
                    number = np.nan if value is None else value
                    curves[name].extend((record["step"], record["seconds"], number))
                if "scores" in record:
                    others.append(record | {"event": "scores"})
            elif event == "resume" and not record["step"]:  # a new run in the same folder
                steps, others = array("d"), [record]
                curves.clear()
            else:
                others.append(record)
                if event == "resume":
                    _cut(steps, 2 + len(PHASES), record["step"])
                    for each in curves.values():
                        _cut(each, 3, record["step"])
        events: dict[str, list[Record]] = defaultdict(list)
        for record in surviving(others):
            events[record["event"]].append(record)
        events["usage"] = [each for each in others if each["event"] == "usage"]
    starts = [each for each in others if each["event"] in ("run", "resume")]
    tables = {name: np.array(each).reshape(-1, 3) for name, each in curves.items()}
    return RankLog(starts, np.array(steps).reshape(-1, 2 + len(PHASES)), tables, events)


def _values_of(record: Record) -> Record:
    if record["event"] == "values":
        return record["values"]
    return {"loss": record["loss"]} if "loss" in record else {"held out": record["value"]}


def _cut(rows: array[float], width: int, step: int) -> None:
    while rows and rows[-width] > step:
        del rows[-width:]
