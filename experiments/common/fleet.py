"""Sites as real processes, which can be killed, frozen and started again."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hsgd.launch import exit_with_parent, forking_context

Event = dict[str, Any]
#: Takes the site's name, and a function that logs an event.
Job = Callable[[str, Callable[..., None]], None]
#: The fork server imports these once, so that a site's time to join includes no imports.
_PRELOADED = (
    *(f"experiments.benchmarks.churn.{each}" for each in ("timing", "site_faults")),
    *(f"experiments.common.{each}" for each in ("plots", "scenarios", "tasks")),
    *(
        f"hsgd.{each}"
        for each in ("cli.main", "planning.across", "sites.joining", "sampling.site_supply")
    ),
)


class Fleet:
    """Each job logs to a file of its own, so that what it said outlives it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._context = folder, forking_context(*_PRELOADED)
        self.processes: dict[str, Any] = {}
        self._events: list[Event] = []
        self._read: dict[Path, int] = {}

    def start(self, name: str, job: Job) -> None:
        log = self._folder / f"{len(self._read)}.{name}.jsonl"
        log.write_text("")
        self._read[log] = 0
        self.processes[name] = self._context.Process(
            target=_run, args=(job, name, log), daemon=True
        )
        self.processes[name].start()

    def signal(self, name: str, number: signal.Signals) -> None:
        if self.processes[name].is_alive():
            with contextlib.suppress(ProcessLookupError):  # some faults have it kill itself
                os.kill(self.processes[name].pid, number)

    def kill(self, name: str) -> None:
        self.signal(name, signal.SIGKILL)
        self.processes[name].join(30)

    def events(self, kind: str, site: str | None = None, after: float = 0.0) -> list[Event]:
        for log, position in self._read.items():
            if log.stat().st_size > position:
                with log.open("rb") as file:
                    file.seek(position)
                    whole = (text := file.read())[: text.rfind(b"\n") + 1]
                self._read[log] += len(whole)
                self._events += map(json.loads, whole.splitlines())
        chosen = (e for e in self._events if e["kind"] == kind and e["time"] >= after)
        return sorted((e for e in chosen if site in (None, e["site"])), key=lambda e: e["time"])

    def wait(self, condition: Callable[[], Any], seconds: float = 90) -> Any:
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            if errors := self.events("error"):
                raise RuntimeError(f"site {errors[0]['site']} failed: {errors[0]['error']}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"nothing came of it in {seconds:g} s")
            time.sleep(0.05)
        return found

    def close(self) -> None:
        for name in self.processes:
            self.kill(name)


@contextlib.contextmanager
def fleet_in(folder: Path) -> Iterator[Fleet]:
    with contextlib.closing(Fleet(folder)) as fleet:
        yield fleet


def _run(job: Job, name: str, path: Path) -> None:
    exit_with_parent()
    gc.freeze()
    with path.open("a", buffering=1) as file:

        def log(kind: str, **fields: Any) -> None:
            event = {"kind": kind, "site": name, "job": path.stem, "time": time.monotonic()}
            file.write(json.dumps(event | fields) + "\n")

        try:
            job(name, log)
        except Exception as error:
            log("error", error=repr(error))
            raise
