"""The run log: one JSON object a line, the first of which names the format and its version."""

from __future__ import annotations

import json
import math
import os
import time
from pathlib import Path
from typing import Any

FORMAT, VERSION = "hsgd-run", 1


class RunLog:
    """Writes each record at once, so that a killed run keeps all but perhaps its last line."""

    def __init__(self, path: Path, *, resume_at: int | None = None, **run: Any) -> None:
        """With ``resume_at``, a step, an existing log is carried on."""
        self._started = time.monotonic()
        whole_lines = 0
        if resume_at is not None and path.exists():
            if whole_lines := path.read_bytes().rfind(b"\n") + 1:
                self._started -= read_log(path)[-1]["seconds"]
            os.truncate(path, whole_lines)
        self._file = path.open("x" if resume_at is None else "a", encoding="utf-8")
        if whole_lines:
            self.write("resume", step=resume_at, **run)
        else:
            self.write("run", format=FORMAT, version=VERSION, **run)

    def write(self, event: str, **fields: Any) -> None:
        record = {"event": event, "seconds": round(time.monotonic() - self._started, 3), **fields}
        print(json.dumps(_strict(record)), file=self._file, flush=True)

    def close(self) -> None:
        self._file.close()


def read_log(path: Path) -> list[dict[str, Any]]:
    """The records of a finished, live or killed run."""
    *lines, _unfinished = path.read_bytes().split(b"\n")
    records = []
    for number, line in enumerate(lines, 1):
        try:
            records.append(json.loads(line))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}, is not JSON: {error}") from None
    if not records or not isinstance(records[0], dict) or records[0].get("format") != FORMAT:
        raise ValueError(f"{path} is not an hsgd run log")
    if records[0].get("version") != VERSION:
        raise ValueError(
            f"{path} has version {records[0].get('version')!r}, but this hsgd reads version "
            f"{VERSION}: upgrade hsgd"
        )
    return records


def surviving(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without the records of steps that were lost, and taken again after a resume."""
    kept: list[dict[str, Any]] = []
    for record in records:
        if record["event"] == "resume":
            # Divergence is measured during the step that follows its own.
            kept = [
                r for r in kept if r.get("step", 0) + (r["event"] == "divergence") <= record["step"]
            ]
        kept.append(record)
    return kept


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
