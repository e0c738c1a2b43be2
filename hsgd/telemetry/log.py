"""The run log: one JSON object a line, the first of which names the format and its version."""

from __future__ import annotations

import json
import math
import time
from pathlib import Path
from typing import Any

FORMAT, VERSION = "hsgd-run", 1


class RunLog:
    """Writes each record at once, so that a killed run keeps all but perhaps its last line."""

    def __init__(self, path: Path, **run: Any) -> None:
        self._file = path.open("x", encoding="utf-8")
        self._started = time.monotonic()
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


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
